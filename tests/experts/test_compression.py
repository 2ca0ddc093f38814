import copy
import json

import pytest
import torch
from loras import edit_weights, logits, save_varied, stock
from paths import assert_as_exact_as_stock, assert_equals_stock, ran
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from tiny import adapt, base_model, batch, distance, fingerprint, labelled

from peft_adafuse import export_lora, freeze_experts, from_loras, prune_experts, quantize_experts, record_routing

UP = "base_model.model.model.layers.1.mlp.up_proj"


def banks(model):
    return {key: value for key, value in get_peft_model_state_dict(model).items() if "router" not in key}


def reloaded(model, folder, base=None, **options):
    model.save_pretrained(folder)
    return PeftModel.from_pretrained(base or base_model(), folder, **options)


def decoded(saved, key, features):
    """A bank's values from a saved file, as docs/format.md lays them out."""
    codes = saved[key].long()
    if saved[key].dtype == torch.uint8:
        codes = (torch.stack([codes % 16, codes // 16], -1).flatten(-2)[..., :features] + 8) % 16 - 8
    return codes * saved[key.replace(".weight", ".scales")].float()[..., torch.arange(features) // 64]


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_experts_are_the_nearest_codes_and_compute_with_them(tmp_path, bits):
    model = adapt(base_model(intermediate_size=131))
    rounded = copy.deepcopy(model)
    quantize_experts(model, bits)
    again = reloaded(model, tmp_path, base_model(intermediate_size=131))
    saved = load_file(tmp_path / "adapter_model.safetensors")
    for key, bank in banks(rounded).items():
        values = decoded(saved, key, bank.shape[-1])
        for ours, theirs in zip(values.split(64, -1), bank.split(64, -1), strict=True):
            step = theirs.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
            assert ((ours - theirs).abs() <= 0.51 * step).all()
        bank.copy_(values)
    for experts in (None, "2", {"0": 0.5, "3": -1}):
        assert distance(logits(model, experts=experts), logits(rounded, experts=experts)) < 1e-5
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize(("bits", "least"), [(8, 3.7), (4, 7.0)])
def test_quantized_experts_are_smaller_in_memory_and_on_disk(tmp_path, bits, least):
    def sizes(model):
        model.save_pretrained(tmp_path)
        return sum(bank.nbytes for bank in banks(model).values()), (
            tmp_path / "adapter_model.safetensors"
        ).stat().st_size

    model = adapt(base_model(hidden_size=256, intermediate_size=512), r=16, num_experts=8)
    before = sizes(model)
    quantize_experts(model, bits)
    assert all(old / new >= least for old, new in zip(before, sizes(model), strict=True))


@pytest.mark.parametrize("way", ["low_cpu_mem_usage", "transformers", "trainable"])
def test_every_loader_keeps_the_codes(tmp_path, way):
    quantize_experts(model := adapt(base_model(dtype=torch.bfloat16)), 4)
    options = {"low_cpu_mem_usage": way == "low_cpu_mem_usage", "is_trainable": way == "trainable"}
    again = reloaded(model, tmp_path, base_model(dtype=torch.bfloat16), **options).eval()
    if way == "transformers":
        (again := base_model(dtype=torch.bfloat16)).load_adapter(tmp_path)
    assert {tensor.dtype for key, tensor in again.state_dict().items() if "adafuse_A" in key} == {
        torch.uint8,
        torch.bfloat16,
    }
    assert torch.equal(logits(again, experts="1"), logits(model, experts="1"))


def test_casting_the_model_leaves_codes_and_scales():
    quantize_experts(model := adapt(base_model()), 8)
    before = banks(model)
    after = banks(model.half())
    assert all(after[key].dtype == tensor.dtype and torch.equal(after[key], tensor) for key, tensor in before.items())


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.slow
def test_the_kernel_reads_the_codes(device, bits, sgmm, monkeypatch):
    quantize_experts(model := adapt(base_model(dtype=torch.bfloat16, device=device)), bits)
    launch, seen = sgmm.driver.launch, set()

    def note_bits(kernel, *args, **options):
        seen.add(dict(kernel.macros).get("BITS"))
        return launch(kernel, *args, **options)

    monkeypatch.setattr(sgmm.driver, "launch", note_bits)
    assert_as_exact_as_stock(model, batch(rows=1, device=device), ("gather", True, True, True), new=3, flips=0.25)
    assert bits in seen


@pytest.mark.parametrize("strategy", ["auto", "merge", "merge_inplace"])
def test_every_strategy_follows_a_change_to_the_banks(graph_device, strategy):
    model, inputs = adapt(base_model(device=graph_device)), batch(rows=1, device=graph_device)
    for change in (lambda: None, lambda: quantize_experts(model, 8), lambda: prune_experts(model, rank_fraction=0.5)):
        change()
        assert_equals_stock(model, inputs, adafuse_strategy=strategy)
        assert ran(model)[2]


def test_the_router_of_quantized_experts_still_trains_and_they_export(tmp_path):
    quantize_experts(model := adapt(base_model()), 8)
    model(**labelled(batch())).loss.backward()
    assert {"router" in name for name, p in model.named_parameters() if p.grad is not None} == {True}
    export_lora(model, "1", tmp_path)
    assert distance(logits(stock(tmp_path)), logits(model, experts="1")) < 1e-5
    with pytest.raises(ValueError, match="can't be trained"):
        freeze_experts(model, False)


def test_codes_of_the_wrong_width_are_refused(tmp_path):
    quantize_experts(model := adapt(base_model()), 8)
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda saved: saved | {f"{UP}.adafuse_A.weight": saved[f"{UP}.adafuse_A.weight"].float()})
    with pytest.raises(ValueError, match=r"up_proj.*expert_bits"):
        PeftModel.from_pretrained(base_model(), tmp_path)


def test_pruned_ranks_are_the_best_approximation_of_each_expert(tmp_path):
    model = adapt(base_model(), r=6)
    before = copy.deepcopy(banks(model))
    prune_experts(model, rank_fraction=0.4)
    after = banks(again := reloaded(model, tmp_path))
    assert {tensor.shape[:2] for tensor in after.values()} == {(4, 3)}
    whole, cut = (part[f"{UP}.adafuse_B.weight"].mT @ part[f"{UP}.adafuse_A.weight"] for part in (before, after))
    u, s, vh = torch.linalg.svd(whole.double())
    assert distance(cut, u[..., :3] * s[:, None, :3] @ vh[:, :3]) < 1e-5
    assert torch.equal(logits(again), logits(model))
    assert all(weight.requires_grad for name, weight in model.named_parameters() if "adafuse" in name)


def test_pruning_a_rank_that_holds_nothing_changes_nothing():
    model = adapt(base_model(), r=6, use_rslora=True)
    for key, bank in banks(model).items():
        if "adafuse_B" in key:
            bank[:, 3:] = bank[:, :3]
    before = logits(model)
    prune_experts(model, rank_fraction=0.5)
    assert distance(logits(model), before) < 1e-5


@pytest.mark.parametrize(("top_k", "silenced", "kept"), [(2, [0, 2], "bde"), (2, [0, 1, 3], "ce"), (4, [], "abcde")])
def test_unused_experts_go_and_the_others_keep_their_names(tmp_path, top_k, silenced, kept):
    model = adapt(base_model(), num_experts=5, top_k=top_k, expert_names=list("abcde"))
    get_peft_model_state_dict(model)["base_model.model.model.layers.0.self_attn.o_proj.adafuse_router.bias"][
        silenced
    ] = -99
    inputs = batch(rows=6, padded=True)
    routed, pinned = logits(model, inputs), logits(model, experts="e")
    prune_experts(model, unused_on=iter([inputs]))
    for pruned in (model, reloaded(model, tmp_path)):
        assert pruned.peft_config["default"].expert_names == list(kept)
        assert {len(tensor) for tensor in banks(pruned).values()} == {len(kept)}
        real = inputs["attention_mask"].bool()
        assert distance(logits(pruned, inputs)[real], routed[real]) < 1e-5
        assert distance(logits(pruned, experts="e"), pinned) < 1e-5


@pytest.mark.filterwarnings("ignore:.*run before the router")
def test_one_imported_expert_left_equals_its_source(tmp_path):
    sources = save_varied(tmp_path)
    model = from_loras(base_model(), sources, top_k=1)
    get_peft_model_state_dict(model)["base_model.model.model.layers.0.self_attn.o_proj.adafuse_router.bias"][1] = 99
    get_peft_model_state_dict(model)["base_model.model.model.layers.0.self_attn.o_proj.adafuse_router.weight"][1] = 0.1
    with pytest.warns(UserWarning, match="top_k=1"):
        prune_experts(model, unused_on=batch())
    for pruned in (model, reloaded(model, tmp_path / "pruned")):
        with record_routing(pruned) as record:
            assert distance(logits(pruned), logits(stock(sources["bash (v2.1)"]))) < 1e-5
        assert not record.ids.any()
        assert_equals_stock(pruned, batch())
    modules = json.loads((tmp_path / "pruned/adapter_config.json").read_text())["expert_ranks"]
    assert {name.rpartition(".")[2] for name in modules} == {"q_proj", "v_proj"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: quantize_experts(model, 16), "8 or 4"),
        (lambda model: quantize_experts(model, 8), "up_proj.*NaN"),
        (lambda model: prune_experts(model), "needs"),
        (lambda model: prune_experts(model, rank_fraction=0), "above 0"),
        (lambda model: prune_experts(model, rank_fraction=50), "at most 1"),
        (lambda model: prune_experts(model, unused_on=[]), "no tokens"),
    ],
)
def test_a_refusal_changes_nothing(call, message):
    model = adapt(base_model())
    banks(model)[f"{UP}.adafuse_B.weight"][0, 0, 0] = torch.inf
    before = fingerprint(model), copy.deepcopy(model.peft_config)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert (fingerprint(model), model.peft_config) == before
