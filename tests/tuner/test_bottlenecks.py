import pytest
import torch
from bottlenecks import KINDS, LAYOUTS, Bottlenecks
from loras import logits
from paths import assert_as_exact_as_stock, assert_equals_stock, ran
from peft import PeftModel
from tiny import adapt, base_model, batch, distance, labelled, trainable

from peft_adafuse import Stack, adapter_drop, export_lora, prune_experts, quantize_experts, record_routing


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_reference_is_saved_and_decodes_on_a_graph(tmp_path, graph_device, kind, family):
    model = adapt(base_model(family), expert_type=kind)
    assert distance(logits(model), Bottlenecks(family, model, kind)(**batch()).logits) < 1e-5
    assert distance(logits(model), logits(base_model(family))) > 0.02
    model.save_pretrained(tmp_path)
    again = PeftModel.from_pretrained(base_model(family), tmp_path)
    assert torch.equal(logits(again), logits(model))
    assert_equals_stock(again.to(graph_device), batch(padded=True, device=graph_device), new=3)
    assert ran(again) == ("gather", False, True, False)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match_the_reference(kind, reentrant):
    model, inputs = adapt(base_model(), expert_type=kind, router_aux_loss_coef=0).train(), labelled(batch())
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**inputs).loss.backward()
    (reference := Bottlenecks("llama", model, kind))(**inputs).loss.backward()
    assert distance(trainable(model, "grad"), reference.gradients(model)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_adapter_starts_as_the_base(kind):
    assert torch.equal(logits(adapt(base_model(), expert_type=kind, init_weights=True)), logits(base_model()))


@pytest.mark.parametrize("kind", KINDS)
def test_one_launch_for_each_bottleneck(device, kind, sgmm, monkeypatch):
    model, inputs = (
        adapt(base_model(dtype=torch.bfloat16, device=device), expert_type=kind),
        batch(rows=1, device=device),
    )
    launch, seen = sgmm.driver.launch, []
    monkeypatch.setattr(
        sgmm.driver,
        "launch",
        lambda kernel, *args, **more: seen.append(dict(kernel.macros)) or launch(kernel, *args, **more),
    )
    assert_as_exact_as_stock(model, inputs, ("gather", True, True, False), new=3, flips=0.25)
    last_route = max(index for index, macros in enumerate(seen) if "ABSTAINS" in macros)
    products = [macros["GELU"] for macros in seen[last_route:] if "GELU" in macros]
    assert products == [True] * (4 if kind == "houlsby" else 2)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_stack_feeds_each_expert_the_output_of_the_last(graph_device, kind):
    model, experts = adapt(base_model(), expert_type=kind), [Stack("2", "0", "2"), None]
    expected = Bottlenecks("llama", model, kind, stacks=([0, 2], []))(pinned=[{2: 1}, None], **batch()).logits
    assert distance(logits(model, experts=experts), expected) < 1e-5
    assert distance(logits(model, experts=Stack("0", "1")), logits(model, experts=Stack("1", "0"))) > 0.01
    assert torch.equal(logits(model, experts=Stack("1")), logits(model, experts="1"))
    model.to(graph_device)
    for choice in (experts, Stack("1", "3", "0"), "1"):
        assert_equals_stock(model, batch(device=graph_device), experts=choice)
        assert ran(model)[2]
    with record_routing(model) as record:
        model.generate(**batch(device=graph_device), max_new_tokens=3, experts=Stack("3", "1"))
    assert {tuple(e for e in ids if e >= 0) for ids in record.ids.flatten(0, 1).tolist()} == {(3, 1)}


@pytest.mark.parametrize("kind", KINDS)
def test_they_can_be_pruned_quantized_and_dropped(tmp_path, kind):
    model = adapt(base_model(), expert_type=kind, r=8)
    for name, weight in model.named_parameters():
        if "adafuse_B" in name:
            weight.data[:, ::2] = 0
    before = logits(model)
    prune_experts(model, rank_fraction=0.5)
    assert distance(logits(model), before) < 1e-6
    quantize_experts(model, 8)
    assert 0 < distance(logits(model), before) < 0.01
    adapter_drop(model, [0])
    model.save_pretrained(tmp_path)
    assert_equals_stock(again := PeftModel.from_pretrained(base_model(), tmp_path), batch(rows=1))
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("kind", KINDS)
def test_what_needs_a_change_to_the_weights_is_refused(tmp_path, kind):
    model = adapt(base_model(), expert_type=kind)
    before = logits(model)
    for call in (
        lambda: model.merge_and_unload(experts="0"),
        lambda: export_lora(model, "0", tmp_path),
        lambda: model.generate(**batch(rows=1), adafuse_strategy="merge"),
    ):
        with pytest.raises(ValueError, match=f"{kind}.*non-linearity"):
            call()
    assert torch.equal(logits(model), before) and not list(tmp_path.iterdir())


def test_other_refusals():
    with pytest.raises(ValueError, match="takes no `target_modules`"):
        adapt(base_model(), expert_type="pfeiffer", target_modules=["down_proj"])
    with pytest.raises(ValueError, match="one dense MLP"):
        adapt(base_model("mixtral"), expert_type="pfeiffer")
    for kind in ("lora", "parallel"):
        with pytest.raises(ValueError, match="needs serial experts"):
            logits(adapt(base_model(), expert_type=kind), experts=Stack("0", "1"))
    with pytest.raises(TypeError, match="tuple"):
        logits(adapt(base_model(), expert_type="pfeiffer"), experts=("0", "1"))
