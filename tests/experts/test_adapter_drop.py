import pytest
import torch
from loras import logits, stock
from paths import assert_as_exact_as_stock, assert_equals_stock, ran
from peft import PeftModel, get_peft_model_state_dict
from tiny import adapt, base_model, batch, distance, labelled

from peft_adafuse import adapter_drop, export_lora


def deep(**options):
    return adapt(base_model(num_hidden_layers=4, **options))


def scale_blocks(model, factors):
    for key, bank in get_peft_model_state_dict(model).items():
        if "adafuse_B" in key:
            bank *= factors.get(int(key.split(".")[4]), 1)
    return model


@pytest.mark.parametrize("blocks", [[0], [3, 1], [0, 1, 2, 3]])
def test_dropping_equals_zero_experts_is_saved_and_can_be_undone(tmp_path, blocks):
    model, whole = deep(), logits(deep())
    expected = logits(scale_blocks(deep(), dict.fromkeys(blocks, 0)))
    adapter_drop(model, [2])
    assert adapter_drop(model, blocks) == sorted(blocks)
    model.save_pretrained(tmp_path)
    for dropped in (model, PeftModel.from_pretrained(base_model(num_hidden_layers=4), tmp_path)):
        assert distance(logits(dropped), expected) < 1e-6 < 0.05 < distance(expected, whole)
        assert adapter_drop(dropped, []) == []
        assert torch.equal(logits(dropped), whole)


@pytest.mark.parametrize("strategy", ["auto", "merge", "merge_inplace"])
def test_decoding_follows_each_change(graph_device, strategy):
    model = deep(device=graph_device)
    for blocks in ([], [0, 2], [0, 1, 2, 3], []):
        adapter_drop(model, blocks)
        assert_equals_stock(model, batch(rows=1, device=graph_device), new=4, adafuse_strategy=strategy)
        assert ran(model)[2]


@pytest.mark.slow
def test_the_fused_step_routes_in_a_dropped_block(device):
    model = adapt(base_model(dtype=torch.bfloat16, device=device))
    adapter_drop(model, [0])
    assert_as_exact_as_stock(model, batch(rows=1, device=device), ("gather", True, True, True), new=3, flips=0.25)


def test_export_and_merge_leave_dropped_blocks_out(tmp_path):
    adapter_drop(model := deep(), [1, 2])
    expected = logits(model, experts="1")
    export_lora(model, "1", tmp_path)
    assert distance(logits(stock(tmp_path, base_model(num_hidden_layers=4))), expected) < 1e-5
    assert distance(logits(model.merge_and_unload(experts="1")), expected) < 1e-5


def test_calibration_drops_all_that_the_budget_allows(capsys):
    model = scale_blocks(deep(), {0: 3, 1: 1e-4, 2: 3, 3: 1e-4})
    own = model.generate(**batch(rows=4), max_new_tokens=12)  # text that the adapter is good at
    inputs = labelled({"input_ids": own, "attention_mask": torch.ones_like(own)})
    assert adapter_drop(model, batches=iter([inputs]), max_loss_increase=0.01) == [1, 3]
    assert "Measuring blocks" in capsys.readouterr().err
    assert distance(logits(model), logits(scale_blocks(deep(), {0: 3, 1: 0, 2: 3, 3: 0}))) < 1e-6
    assert adapter_drop(model, batches=inputs, max_loss_increase=100) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either"),
        ({"layers": [4]}, "blocks 0 to 3"),
        ({"layers": ["1"]}, "block '1'"),
        ({"batches": [batch()]}, "either"),
        ({"batches": [batch()], "max_loss_increase": -1}, "0 or more"),
        ({"batches": [], "max_loss_increase": 1}, "no token"),
    ],
)
def test_a_refusal_keeps_the_dropped_blocks(arguments, message):
    adapter_drop(model := deep(), [2])
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        adapter_drop(model, **arguments)
    assert model.peft_config["default"].dropped_layers == [2] and torch.equal(logits(model), before)
