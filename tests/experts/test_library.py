"""Adding, replacing, removing and renaming the experts of a loaded adapter."""

import copy
import json
import shutil

import pytest
import torch
from loras import VARIED, edit_weights, logits, save_lora, save_varied, stock
from paths import assert_as_exact_as_stock, assert_equals_stock
from peft import PeftModel
from safetensors.torch import load_file
from tasks import NAMES, batches, chat_tokenizer, shortfall, task, texts
from tiny import adapt, base_model, batch, distance, fingerprint, labelled, word_tokenizer

from peft_adafuse import (
    add_expert,
    choose_experts,
    fit_router,
    from_loras,
    quantize_experts,
    remove_expert,
    rename_expert,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(run before the router|can't tell|Without `tokenizer=`)")
SUMMARIES = "router_summaries.safetensors"


@pytest.fixture
def sources(task_loras):
    return task_loras


def fitted(sources, names, **config):
    model = from_loras(base_model(), {name: sources[name] for name in names}, **config).eval()
    fit_router(model, {name: batches(name) for name in names})
    return model


def reloaded(model, folder):
    model.save_pretrained(folder)
    return PeftModel.from_pretrained(base_model(), folder)


def router_of(model):
    return model.get_base_model().model.layers[0].self_attn.o_proj.adafuse_router["default"]


@pytest.mark.slow
@pytest.mark.parametrize("order", [list(VARIED), list(VARIED)[::-1]])
def test_experts_of_any_rank_and_targets_join_and_leave_the_others_bit_for_bit(order, tmp_path):
    sources = save_varied(tmp_path)
    model, outputs = from_loras(base_model(), {order[0]: sources[order[0]]}).eval(), {}
    for name in order:
        if outputs:
            add_expert(model := reloaded(model, tmp_path / "mixture"), name, sources[name])
        assert all(torch.equal(logits(model, experts=other), own) for other, own in outputs.items())
        outputs[name] = logits(model, experts=name)
        assert distance(outputs[name], logits(stock(sources[name]))) < 1e-5
    at_once = from_loras(base_model(), {name: sources[name] for name in order}).eval()
    for one in (model, at_once):
        fit_router(one, {name: batch(4, seed=seed) for seed, name in enumerate(order)})
    assert distance(logits(model), logits(at_once)) < 1e-5

    for name in order[:-1]:
        remove_expert(model, name)
        del outputs[name]
        for one in (model, reloaded(model, tmp_path / "mixture")):
            assert all(torch.equal(logits(one, experts=other), own) for other, own in outputs.items())
    assert torch.equal(logits(model), outputs[order[-1]])
    with pytest.raises(ValueError, match="only expert"):
        remove_expert(model, order[-1])


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("top_k", [1, 2])
def test_the_router_learns_of_an_expert_without_the_others_folders_or_examples(sources, tmp_path, top_k, recwarn):
    old = {name: shutil.copytree(sources[name], tmp_path / name) for name in "abd"}
    model = reloaded(fitted(old, "abd", top_k=top_k), tmp_path / "mixture")
    for folder in (*old.values(), tmp_path / "mixture"):
        shutil.rmtree(folder)
    rows = router_of(model).weight.clone()
    report = add_expert(model, "c", sources["c"], examples=batches("c"))
    assert torch.equal(router_of(model).weight[:3], rows) and not any("summary" in str(w.message) for w in recwarn)
    assert shortfall(model) < shortfall(fitted(sources, NAMES, top_k=top_k)) + 0.05
    assert report.accuracy["c"] > 0.7
    assert [choose_experts(model, **task(name, 1, seed=99)) for name in NAMES] == [[{name: 1}] for name in NAMES]
    assert torch.equal(logits(reloaded(model, tmp_path / "mixture")), logits(model))


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("tokenizer", [None, chat_tokenizer()])
def test_an_expert_without_examples_writes_its_own(sources, tokenizer):
    model, random = fitted(sources, "abc"), torch.get_rng_state()
    add_expert(model, "d", sources["d"], tokenizer=tokenizer)
    assert shortfall(model) < 0.25
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.slow(oldest=True)
def test_without_summaries_the_others_write_their_own_examples(sources, tmp_path):
    fitted(sources, "abc").save_pretrained(tmp_path)
    (tmp_path / SUMMARIES).write_bytes(b"version https://git-lfs")
    with pytest.warns(UserWarning, match=f"{SUMMARIES}.*can't be read"):
        model = PeftModel.from_pretrained(base_model(), tmp_path)
    with pytest.warns(UserWarning, match="no summary of the examples of 3"):
        add_expert(model, "d", sources["d"], examples=texts("d"), tokenizer=word_tokenizer())
    assert shortfall(model) < 0.25


def test_a_newer_version_takes_the_place_of_an_expert(sources, tmp_path):
    model = fitted(sources | {"b": save_lora(tmp_path, r=20)}, NAMES)
    before, rows = logits(model, experts="a"), router_of(model).weight.clone()
    add_expert(model, "b", sources["b"], replace=True)
    assert model.active_peft_config.expert_names == NAMES and torch.equal(router_of(model).weight, rows)
    assert torch.equal(logits(model, experts="a"), before)
    assert distance(logits(model), logits(fitted(sources, NAMES))) < 1e-5
    assert model.active_peft_config.expert_ranks == fitted(sources, NAMES).active_peft_config.expert_ranks

    remove_expert(model, "d")
    add_expert(model, "b", sources["d"], examples=batches("d"), replace=True)  # it now does another task
    assert next(iter(choose_experts(model, input_ids=task("d", 1)["input_ids"])[0])) == "b"


def test_a_renamed_expert_keeps_its_output_and_its_summary(sources, tmp_path, recwarn):
    model = fitted(sources, "abc")
    before = logits(model), logits(model, experts="a")
    rename_expert(model, "a", "数学/x")
    model = reloaded(model, tmp_path)
    assert all(map(torch.equal, before, (logits(model), logits(model, experts="数学/x"))))
    with pytest.raises(ValueError, match="Unknown expert 'a'"):
        logits(model, experts="a")
    add_expert(model, "d", sources["d"], examples=batches("d"))
    assert not any("summary" in str(warning.message) for warning in recwarn)


def test_a_saved_mixture_holds_no_tokens(sources, tmp_path):
    model = from_loras(base_model(), sources)
    fit_router(model, {name: texts(name) for name in NAMES}, tokenizer=chat_tokenizer())
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 3
    assert not any(texts("a")[0][:11].encode() in file.read_bytes() for file in tmp_path.iterdir())
    shapes = {(tensor.dtype, *tensor.shape) for tensor in load_file(tmp_path / SUMMARIES).values()}
    assert shapes == {(torch.float32, 64), (torch.float32, 64, 64)}

    from_loras(base_model(), sources).save_pretrained(tmp_path)
    assert not any(tmp_path.glob("*router*"))


def test_summaries_come_back_through_transformers_and_under_another_name(sources, tmp_path):
    (model := fitted(sources, "abc")).save_pretrained(tmp_path / "first")
    (base := base_model()).load_adapter(str(tmp_path / "first"))
    base.save_pretrained(tmp_path / "second")
    PeftModel.from_pretrained(base_model(), tmp_path / "second", "named").save_pretrained(tmp_path / "third")
    last = PeftModel.from_pretrained(base_model(), tmp_path / "third", subfolder="named")
    for one in (model, base, last):
        add_expert(one, "d", sources["d"], examples=batches("d"))
    assert distance(logits(base), logits(model)) < 1e-6 > distance(logits(last), logits(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no summary")
def test_a_lora_joins_a_trained_adapter_beside_another_adapter(tmp_path):
    model = adapt(base_model(), target_modules=["up_proj"], lora_dropout=0.1, modules_to_save=["norm"])
    model.add_adapter("other", copy.deepcopy(model.active_peft_config))
    model.set_adapter("other")
    other = logits(model.eval())
    model.set_adapter("default")
    pinned, source = logits(model, experts="1"), save_lora(tmp_path / "lora", r=7)
    add_expert(model, "new", source, examples=batch(6))
    assert torch.equal(logits(model, experts="1"), pinned)
    assert distance(logits(model, experts="new"), logits(stock(source))) < 1e-5
    assert torch.equal(logits(reloaded(model, tmp_path / "saved")), logits(model))
    model.train()(**labelled(batch()), experts=["new", None]).loss.backward()
    assert all((p.grad is not None) == (".default." in name) for name, p in model.named_parameters())
    model.set_adapter("other")
    assert torch.equal(logits(model.eval()), other)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_adapter_quantizes_the_new_expert(bits, tmp_path):
    sources = save_varied(tmp_path)
    whole, model = (
        from_loras(base_model(), sources).eval(),
        from_loras(base_model(), {"upper": sources["upper"]}).eval(),
    )
    for one in (whole, model):
        quantize_experts(one, bits)
    with pytest.warns(UserWarning, match="quantized"):
        add_expert(model, "sql", sources["sql"])
    for name in ("sql", "upper"):
        assert distance(logits(reloaded(model, tmp_path / "saved"), experts=name), logits(whole, experts=name)) < 1e-5


@pytest.mark.slow(oldest=True)
def test_decoding_follows_every_change(sources, graph_device, tmp_path):
    model, inputs = fitted(sources, "abc").to(graph_device), batch(device=graph_device)
    assert_equals_stock(model, inputs)
    add_expert(model, "new", save_lora(tmp_path), tokenizer=chat_tokenizer())
    assert_equals_stock(model, inputs, experts=["new", None])
    remove_expert(model, "a")
    assert_equals_stock(model, inputs, experts=["new", None])


@pytest.mark.slow
def test_a_changed_mixture_decodes_on_the_fused_step(sources, device):
    model = from_loras(base_model(dtype=torch.bfloat16, device=device), {name: sources[name] for name in "ab"}).eval()
    add_expert(model, "c", sources["c"], examples=batches("c"))
    model.active_peft_config.route_by = "token"
    assert_as_exact_as_stock(model, batch(1, device=device), ("gather", True, True, True), new=3, flips=0.3)


def fail(*args, **kwargs):
    raise KeyboardInterrupt


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, lora: add_expert(model, "a", lora), "replace=True"),
        (lambda model, lora: add_expert(model, "x", lora, replace=True), "Unknown expert 'x'"),
        (lambda model, lora: add_expert(model, "a", lora, replace="no"), "True or False"),
        (lambda model, lora: add_expert(model, "", lora), "needs a name"),
        (lambda model, lora: add_expert(model, "x", lora + "/nowhere"), "isn't a folder"),
        (lambda model, lora: add_expert(model, "x", lora, examples=["w5"]), "tokenizer="),
        (lambda model, lora: add_expert(model, "x", lora, examples=[]), "no tokens"),
        (lambda model, lora: add_expert(model, "x", lora, examples={"input_ids": torch.tensor([[999]])}), "index"),
        (lambda model, lora: remove_expert(model, "x"), "Unknown expert 'x'"),
        (lambda model, lora: rename_expert(model, "a", "b"), "already"),
        (lambda model, lora: rename_expert(model, "a", None), "must be text"),
    ],
)
def test_a_refused_change_leaves_the_model_as_it_was(sources, tmp_path, change, message):
    model = fitted(sources, "abc")
    before = fingerprint(model), copy.deepcopy(model.active_peft_config), logits(model)
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        change(model, save_lora(tmp_path, target_modules=["q_proj", "lm_head", "embed_tokens"]))
    assert (fingerprint(model), model.active_peft_config) == before[:2] and torch.equal(logits(model), before[2])


def test_an_interrupted_or_broken_import_leaves_the_model_as_it_was(sources, tmp_path, monkeypatch):
    model, lora = fitted(sources, "abc"), save_lora(tmp_path)
    before = fingerprint(model), copy.deepcopy(model.active_peft_config)
    monkeypatch.setattr("peft_adafuse.experts.fitting.tokens.with_new_row", fail)
    with pytest.raises(KeyboardInterrupt):
        add_expert(model, "a", lora, examples=batch(), replace=True)
    edit_weights(tmp_path, lambda weights: {key: tensor * torch.nan for key, tensor in weights.items()})
    with pytest.raises(ValueError, match="aren't finite"):
        add_expert(model, "x", lora)
    assert (fingerprint(model), model.active_peft_config) == before
