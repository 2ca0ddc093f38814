"""LoRAs that are more than factors on the blocks' linear layers, against stock PEFT."""

import copy
import functools
import json
import warnings

import pytest
import torch
from loras import edit_config, edit_weights, logits, save_trained, stock
from paths import generate, logits_of
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, VOCAB, base_model, batch, distance, fingerprint, seeing_base, with_images

from peft_adafuse import (
    ExpertPool,
    adapter_drop,
    add_expert,
    export_lora,
    fit_router,
    forward_each,
    from_loras,
    last_decode,
    prune_experts,
    quantize_experts,
    record_routing,
    remove_expert,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(save_embedding_layers|tie_word_embeddings|before the router|fan_in_fan_out|lora_bias|no longer tied)"
)
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ENDS = ["embed_tokens", "lm_head"]
ADDED_ROWS = {"trainable_token_indices": {end: [VOCAB, VOCAB + 1, VOCAB + 2] for end in ENDS}}


def biased(family="llama", **overrides):
    """New models have biases of zero, which would hide a scale that is wrongly applied to them."""
    model = base_model(family, **overrides)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.1)
    return model


LLAMA, TIED = base_model, functools.partial(base_model, tie_word_embeddings=True)
QWEN, GPT2, MIXTRAL = (functools.partial(biased, family) for family in ("qwen2", "gpt2", "mixtral"))
OPT, GEMMA = functools.partial(biased, "opt", word_embed_proj_dim=32), functools.partial(base_model, "gemma3_text")
ON_STEPS = {
    "DoRA": (QWEN, {"use_dora": True, "target_modules": "all-linear"}),
    "DoRA on Conv1D": (GPT2, {"use_dora": True, "target_modules": ["c_attn", "c_fc"]}),
    "lora_bias": (QWEN, {"lora_bias": True}),
    "biases": (QWEN, {"bias": "all", "target_modules": ["q_proj", "up_proj"]}),
    "head": (LLAMA, {"target_modules": ["v_proj", "lm_head"]}),
    "tied head, DoRA": (TIED, {"target_modules": ["lm_head"], "use_dora": True}),
}
EDITING = {
    "embedding, DoRA": (GEMMA, {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "projections": (OPT, {"target_modules": ["project_in", "project_out"]}),
    "biases of norms": (GPT2, {"bias": "all", "target_modules": ["c_attn"]}),
    "whole ends": (TIED, {"modules_to_save": ENDS}),
    "whole tied ends": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole norms and MLP": (GEMMA, {"modules_to_save": ["q_norm", "norm", "mlp"]}),
    "token rows": (TIED, {"trainable_token_indices": list(range(3, 60, 2))}),
    "rows of the head": (LLAMA, {"trainable_token_indices": {"lm_head": [4, 9], "embed_tokens": [*range(50)]}}),
    "fused experts": (MIXTRAL, {"target_modules": [], "target_parameters": FUSED, "rank_pattern": {"down_proj": 2}}),
    "a mixture's all-linear": (MIXTRAL, {"target_modules": "all-linear"}),
}
KINDS = ON_STEPS | EDITING


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """For a kind: what builds its base, and its LoRA beside a plain one."""

    @functools.cache
    def make(kind):
        (build, options), folder = KINDS[kind], tmp_path_factory.mktemp("kind")
        plain = ["c_proj" if build is GPT2 else "k_proj"]
        other = save_trained(folder / "plain", build(), 1, target_modules=plain)
        return build, {"plain": other, "x": save_trained(folder / "x", build(), **options)}

    return make


def assert_rows_are_pefts(model, build, sources):
    inputs = batch(rows=3)
    expected = [
        logits(one, inputs) for one in (stock(sources["x"], build()), stock(sources["plain"], build()), build())
    ]
    assert distance(expected[0], expected[2]) > 0.01
    assert distance(logits(model, inputs, experts="x"), expected[0]) < 1e-5
    by_row = torch.stack([whole[row] for row, whole in enumerate(expected)])
    assert distance(logits(model, inputs, experts=["x", "plain", {}]), by_row) < 1e-5


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("kind", KINDS)
def test_added_to_a_live_adapter_and_removed_again(case, kind, tmp_path):
    build, sources = case(kind)
    model = from_loras(build(), {"first": sources["plain"]}).eval()
    for name, source in (("twin", sources["x"]), ("x", sources["x"]), ("plain", sources["plain"])):
        add_expert(model, name, source)
    remove_expert(model, "twin")
    assert_rows_are_pefts(model, build, sources)
    model.save_pretrained(tmp_path)
    assert_rows_are_pefts(model := PeftModel.from_pretrained(build(), tmp_path), build, sources)

    remove_expert(model, "x")
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 1
    for one in (model, PeftModel.from_pretrained(build(), tmp_path)):
        assert distance(logits(one, experts="plain"), logits(stock(sources["plain"], build()))) < 1e-5
        assert not any("forward" in vars(module) for module in one.modules())


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("kind", KINDS)
def test_pinned_in_a_mixed_batch_and_after_saving(case, kind, tmp_path):
    build, sources = case(kind)
    assert_rows_are_pefts(model := from_loras(build(), sources).eval(), build, sources)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 2
    assert_rows_are_pefts(loaded := PeftModel.from_pretrained(build(), tmp_path), build, sources)
    with loaded.disable_adapter():
        assert torch.equal(logits(loaded), logits(build()))
    base = loaded.unload()
    assert torch.equal(logits(base), logits(build())) and not any("forward" in vars(m) for m in base.modules())


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("kind", KINDS)
def test_in_a_pool_whose_slot_is_reused(case, kind):
    build, sources = case(kind)
    pool = ExpertPool(build(), sources | {"again": sources["plain"]}, max_resident=2)
    before = logits_of(generate(pool, batch(), 3, experts="plain"))
    assert_rows_are_pefts(pool, build, sources)
    ours = generate(pool, batch(), 3, experts="x")
    assert distance(logits_of(ours), logits_of(generate(stock(sources["x"], build()), batch(), 3))) < 1e-4
    report = last_decode(pool)
    on_steps = kind in ON_STEPS or kind in ("whole ends", "whole tied ends", "token rows", "rows of the head")
    assert report.strategy == "gather" if on_steps else "an imported LoRA changes" in report.reason
    for experts in ("plain", ["plain", "again"]):  # beside it, and in its slot
        assert distance(logits_of(generate(pool, batch(), 3, experts=experts)), before) < 1e-5
        assert last_decode(pool).strategy == "gather"


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("kind", KINDS)
def test_merged_or_refused_by_name(case, kind, tmp_path):
    build, sources = case(kind)
    model, expected = from_loras(build(), sources).eval(), logits(stock(sources["x"], build()))
    export_lora(model, "plain", tmp_path / "plain")
    assert distance(logits(stock(tmp_path / "plain", build())), logits(model, experts="plain")) < 1e-5
    if kind == "head":
        export_lora(model, "x", tmp_path / "x")
        assert distance(logits(stock(tmp_path / "x", build())), expected) < 1e-5
    else:
        with pytest.raises(ValueError, match="`export_lora` can't carry"):
            export_lora(model, "x", tmp_path / "x")
    merged = model.merge_and_unload(experts="x")
    merged.save_pretrained(tmp_path / "merged")
    assert distance(logits(merged), expected) < 1e-5
    assert distance(logits(type(merged).from_pretrained(tmp_path / "merged")), expected) < 1e-5


def test_a_bias_that_the_base_has_no_place_for_isnt_merged(tmp_path):
    model = from_loras(base_model(), {"x": save_trained(tmp_path, base_model(), lora_bias=True)})
    before = fingerprint(model)
    with pytest.raises(ValueError, match="`lora_bias` on a layer without a bias"):
        model.merge_and_unload()
    assert fingerprint(model) == before


@pytest.mark.parametrize("kind", ["DoRA", "biases", "embedding, DoRA", "biases of norms", "a mixture's all-linear"])
def test_a_mix_is_the_weighted_sum_of_the_changes_to_the_weights(case, kind):
    (build, sources), mix = case(kind), {"x": 0.6, "plain": -0.3}
    expected, original = build(), build().state_dict()
    with warnings.catch_warnings(action="ignore"):
        expected.get_input_embeddings().weight = copy.deepcopy(expected.get_input_embeddings().weight)
    for name, weight in mix.items():
        base = build()
        base.get_input_embeddings().weight = copy.deepcopy(base.get_input_embeddings().weight)
        for key, value in stock(sources[name], base).merge_and_unload().state_dict().items():
            expected.state_dict()[key].add_(value - original[key], alpha=weight)
    model = from_loras(build(), sources).eval()
    assert distance(logits(model, experts=mix), logits(expected)) < 1e-5
    assert distance(logits(model.merge_and_unload(experts=mix)), logits(expected)) < 1e-5


def routed(build, sources, **options):
    model = from_loras(build(), sources, **options).eval()
    fit_router(model, {name: batch(seed=seed) for seed, name in enumerate(sources)})
    return model


@pytest.mark.parametrize("target", ["lm_head", "project_out"])
def test_layers_after_the_blocks_follow_each_tokens_route(tmp_path, target):
    sources = {
        name: save_trained(tmp_path / name, OPT(), seed, target_modules=[target]) for seed, name in enumerate("ab")
    }
    model, alone = routed(OPT, sources), torch.stack([logits(stock(one, OPT())) for one in sources.values()], -2)
    with record_routing(model) as record:
        ours = logits(model)
    expected = (alone * torch.zeros(2, 7, 2).scatter(-1, record.ids, record.weights)[..., None]).sum(-2)
    assert distance(ours, expected) < 1e-5
    for keep, positions in ((2, [5, 6]), (torch.tensor([4, 0]), [4, 0])):
        assert distance(logits(model, logits_to_keep=keep), expected[:, positions]) < 1e-5


def test_routed_and_mixed_rows_get_the_bases_modules_with_one_warning(case, tmp_path):
    build, sources = case("whole ends")
    save_trained(tmp_path, build(), modules_to_save=ENDS)
    edit_config(tmp_path, modules_to_save=None)
    edit_weights(tmp_path, lambda saved: {key: tensor for key, tensor in saved.items() if "lora_" in key})
    model, without = routed(build, sources | {"x": tmp_path}), from_loras(build(), sources).eval()
    routers = {key: value for key, value in model.state_dict().items() if "router" in key}
    without.load_state_dict(routers, strict=False)
    with pytest.warns(UserWarning, match="where their LoRA alone is pinned") as caught:
        for experts in ({"x": 0.5}, {"x": 1, "plain": 1}, None):
            assert distance(logits(without, experts=experts), logits(model, experts=experts)) < 1e-6
    assert len(caught) == 1


@pytest.mark.parametrize("options", [{"modules_to_save": ENDS}, {"target_modules": ENDS}, ADDED_ROWS])
def test_a_larger_vocabulary(tmp_path, options):
    def resized(seed):
        base = base_model()
        torch.manual_seed(seed)
        base.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
        return base

    source, inputs = save_trained(tmp_path, resized(1), **options), {"input_ids": torch.tensor([[5, VOCAB + 1, 7]])}
    with pytest.raises(ValueError, match=rf"resize_token_embeddings\({VOCAB + 3}\)"):
        from_loras(base_model(), {"x": source})
    model = from_loras(resized(2), {"x": source}).eval()
    assert distance(logits(model, inputs), logits(stock(source, resized(3)), inputs)) < 1e-5
    model.save_pretrained(tmp_path / "mixture")
    with pytest.raises(ValueError, match=r"resize_token_embeddings|vocabulary"):
        PeftModel.from_pretrained(base_model(), tmp_path / "mixture")


@pytest.mark.parametrize("kind", ["DoRA", "token rows", "fused experts"])
def test_a_bf16_base_and_transformers_own_loader(case, kind, tmp_path):
    build, sources = case(kind)
    from_loras(build(), sources).to(torch.bfloat16).save_pretrained(tmp_path)
    (model := build().to(torch.bfloat16)).load_adapter(str(tmp_path))
    expected = logits(stock(sources["x"], build()))
    theirs = distance(logits(stock(sources["x"], build().to(torch.bfloat16))), expected)
    assert distance(logits(model.eval(), experts="x"), expected) < 2 * theirs < distance(logits(build()), expected)
    model.delete_adapter("default")
    assert torch.equal(logits(model), logits(build().to(torch.bfloat16)))


def test_a_vision_tower_takes_one_mix_for_the_batch(tmp_path):
    source = save_trained(tmp_path, seeing_base(), target_modules=["q_proj", "fc1", "embed_tokens", "patch_embedding"])
    model = from_loras(seeing_base(), {"x": source}).eval()
    assert distance(logits(model, with_images()), logits(stock(source, seeing_base()), with_images())) < 1e-5
    by_row = torch.stack([logits(stock(source, seeing_base()))[0], logits(seeing_base())[1]])
    assert distance(logits(model, experts=["x", {}]), by_row) < 1e-5
    with pytest.raises(ValueError, match=r"vision_tower.*a batch of their own"):
        logits(model, with_images(), experts=["x", {}])


@pytest.mark.parametrize(
    ("family", "block", "names"),
    [("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]), ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"])],
)
def test_a_lora_from_before_a_mixtures_experts_were_fused(tmp_path, monkeypatch, family, block, names):
    monkeypatch.setitem(
        FAMILIES, "qwen3_moe", FAMILIES["mixtral"] | {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
    )
    width, tensors = base_model(family).model.layers[0].mlp.experts.down_proj.shape[-1], {}
    shapes = dict(zip(names, [(64, width), (64, width), (width, 64)], strict=True))
    for layer in range(2):
        modules = {f"{block}.experts.{n}.{name}": shape for n in range(4) for name, shape in shapes.items()}
        for module, (inputs, outputs) in modules.items():
            key = f"base_model.model.model.layers.{layer}.{module}"
            tensors |= {f"{key}.lora_A.weight": torch.randn(2, inputs), f"{key}.lora_B.weight": torch.randn(outputs, 2)}
    save_file({key: tensor / 8 for key, tensor in tensors.items()}, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": names}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with warnings.catch_warnings(action="ignore"):
        expected, pool = (
            logits(stock(tmp_path, base_model(family))),
            ExpertPool(base_model(family), {"x": tmp_path}, max_resident=1),
        )
        assert (
            distance(logits(pool, experts="x"), expected) < 1e-5 < 0.01 < distance(logits(base_model(family)), expected)
        )


@pytest.mark.parametrize(
    ("family", "sizes", "targets"),
    [
        ("llama4_text", {"intermediate_size_mlp": 96}, ["experts.gate_up_proj", "router.weight"]),
        ("gpt_oss", {}, ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
def test_fused_experts_that_are_laid_out_otherwise(tmp_path, monkeypatch, family, sizes, targets):
    """Both store `[experts, in, out]`, and Llama 4 gives each expert a copy of the whole batch."""
    monkeypatch.setitem(FAMILIES, family, FAMILIES["mixtral"] | {"head_dim": 16, "num_experts_per_tok": 2, **sizes})
    build = functools.partial(base_model, family)
    sources = {
        "x": save_trained(tmp_path / "x", build(), target_parameters=targets),
        "plain": save_trained(tmp_path / "plain", build(), 1),
    }
    assert_rows_are_pefts(from_loras(build(), sources).eval(), build, sources)


@pytest.mark.parametrize("kind", ["DoRA", "tied embedding"])
def test_mlx(case, kind, tmp_path):
    build, sources = case(kind)
    endings = {"_A.weight": "_a", "_B.weight": "_b", "_embedding_A": "_a", "_embedding_B": "_b"}
    tensors = {}
    for key, tensor in load_file(f"{sources['x']}/adapter_model.safetensors").items():
        module, found, ending = key.removeprefix("base_model.model.").partition(".lora")
        if found and module != "lm_head":
            tensors[module + (f".lora{endings[ending]}" if ending in endings else ".m")] = tensor.t().contiguous()
    save_file(tensors, tmp_path / "adapters.safetensors")
    config = {"fine_tune_type": "dora" if kind == "DoRA" else "lora", "lora_parameters": {"rank": 4, "scale": 2.0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"iters": 100}))
    assert distance(logits(from_loras(build(), {"x": tmp_path}).eval()), logits(stock(sources["x"], build()))) < 1e-5
    edit_config(tmp_path, fine_tune_type="full")
    with pytest.raises(ValueError, match="MLX's, with `fine_tune_type='full'`"):
        from_loras(build(), {"x": tmp_path})


def test_dora_on_a_4_bit_base(case):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    build, sources = case("DoRA")
    quantized, twin = build(), build()
    for name, layer in build().model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bitsandbytes.nn.Linear4bit(*layer.weight.shape[::-1], layer.bias is not None, quant_type="nf4")
            packed.load_state_dict(layer.state_dict())
            packed.support_avx512bf16_for_cpu = False  # that path takes only widths that are multiples of 64
            quantized.model.set_submodule(name, packed.to("cpu"))
            values = bitsandbytes.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
            twin.model.get_submodule(name).weight.data = values
    expected, pool = logits(stock(sources["x"], twin)), ExpertPool(copy.deepcopy(quantized), sources, max_resident=1)
    assert distance(logits(from_loras(quantized, sources), experts="x"), expected) < 1e-4
    assert distance(logits(pool, experts="x"), expected) < 1e-4


@pytest.mark.parametrize("kind", ["embedding, DoRA", "whole norms and MLP", "head"])
def test_shrinking_keeps_what_an_expert_has_beside_its_factors(case, kind, tmp_path, monkeypatch):
    build, sources = case(kind)
    model = from_loras(build(), {"unused": sources["x"], **sources}).eval()
    expected = logits(model, experts="x")
    assert torch.equal(forward_each(model, batch(), ["plain", "x"])[1].logits, expected)
    monkeypatch.setattr("peft_adafuse.experts.compression._picked", lambda *args: [1, 2])
    prune_experts(model, unused_on=[batch()])
    assert distance(logits(model, experts="x"), expected) < 1e-6
    quantize_experts(model, 8)
    model.save_pretrained(tmp_path)
    assert distance(logits(PeftModel.from_pretrained(build(), tmp_path), experts="x"), expected) < 0.01


def test_dropped_blocks_and_deleted_adapters_lose_their_edits(case):
    build, sources = case("fused experts")
    model = from_loras(build(), {"x": sources["x"]}).eval()
    adapter_drop(model, [0, 1])
    assert torch.equal(logits(model), logits(build()))
    model.delete_adapter("default")
    assert not any("forward" in vars(module) for module in model.modules())
    assert not any("adafuse" in key for key in model.state_dict())


def test_the_router_trains_through_vectors_the_head_and_checkpoints(tmp_path):
    options = {"target_modules": ["up_proj", "lm_head"], "use_dora": True}
    sources = {name: save_trained(tmp_path / name, QWEN(), seed, **options) for seed, name in enumerate("ab")}
    gradients = []
    for reentrant in (None, False, True):
        model = routed(QWEN, sources).train()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        model(**batch(), labels=batch()["input_ids"]).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert gradients[0].any() and all(distance(other, gradients[0]) < 1e-4 for other in gradients[1:])


def test_an_adapter_cant_train_a_module_that_an_expert_changes(case):
    build, sources = case("whole ends")
    before = fingerprint(base := build())
    with pytest.raises(ValueError, match="An imported LoRA needs `lm_head`"):
        from_loras(base, sources, modules_to_save=["lm_head"])
    assert fingerprint(base) == before
