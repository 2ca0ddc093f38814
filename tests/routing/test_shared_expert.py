"""`shared_expert=True`: the first expert takes one place of every routed token."""

import json

import pytest
import torch
from paths import assert_as_exact_as_stock, assert_equals_stock
from peft import PeftModel
from per_token import PerToken
from tiny import adapt, base_model, batch, distance, labelled, trainable

from peft_adafuse import AdaFuseConfig, record_routing, remove_expert
from peft_adafuse.tuner.state import find_state
from peft_adafuse.vllm.adapter import Adapter


def share_with_first(model):
    with record_routing(model) as record:
        model(**batch(4))
    return (record.ids == 0).any(-1).float().mean().item()


@pytest.mark.parametrize("top_k", [2, 3])
def test_training_matches_the_reference(top_k):
    model, inputs = adapt(base_model(), shared_expert=True, top_k=top_k, router_aux_loss_coef=0.5), labelled(batch(4))
    reference = PerToken(base_model(), model, top_k=top_k)
    expected = reference(**inputs)
    (expected.loss + 0.5 * reference.balance_loss(inputs["attention_mask"])).backward()
    (output := model.train()(**inputs)).loss.backward()
    assert any(0 not in favourites for favourites in reference.favourites.values())
    assert distance(output.logits, expected.logits) < 1e-5
    assert distance(trainable(model, "grad"), reference.gradients(model)) < 1e-4
    with find_state(model).balance.collect() as loads:
        model(**inputs)
    assert loads[0].choices[0].item() == pytest.approx(inputs["input_ids"].numel() / top_k)


def test_decoding_equals_the_stock_loop(graph_device):
    model = adapt(base_model(device=graph_device), shared_expert=True)
    for rows, strategy in ((4, "auto"), (1, "auto"), (1, "merge")):
        assert_equals_stock(model, batch(rows, device=graph_device), adafuse_strategy=strategy)


def test_the_kernels_keep_it(device):
    model = adapt(base_model(dtype=torch.bfloat16, device=device), shared_expert=True)
    assert_as_exact_as_stock(model, batch(2, device=device), ("gather", True, True, True), new=3)


def test_it_is_saved_as_format_2_and_pins_leave_it_out(tmp_path):
    (model := adapt(base_model(), shared_expert=True)).save_pretrained(tmp_path)
    loaded, plain = PeftModel.from_pretrained(base_model(), tmp_path), adapt(base_model())
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 2
    assert torch.equal(loaded(**batch()).logits, model(**batch()).logits)
    assert share_with_first(loaded) == 1 > share_with_first(plain)
    assert torch.equal(loaded(**batch(), experts="2").logits, plain(**batch(), experts="2").logits)
    assert Adapter.read(str(tmp_path)).router.shared


@pytest.mark.parametrize(("removed", "stays"), [("2", True), ("0", False), ("123", False)])
def test_it_ends_with_its_expert_or_with_the_last_of_the_others(removed, stays, tmp_path):
    model = adapt(base_model(), shared_expert=True)
    for name in removed:
        remove_expert(model, name)
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(base_model(), tmp_path)
    assert loaded.active_peft_config.shared_expert == stays
    assert torch.equal(loaded(**batch()).logits, model(**batch()).logits)


def test_it_needs_a_second_place():
    with pytest.raises(ValueError, match="`top_k` must be at least 2"):
        AdaFuseConfig(shared_expert=True, top_k=1)
