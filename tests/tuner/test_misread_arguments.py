"""Arguments and edits that could be taken for something else are refused."""

import copy

import pytest
import torch
from peft import PeftModel
from tiny import adapt, base_model, batch, fingerprint

from peft_adafuse import AdaFuseConfig, adapter_drop, choose_experts, freeze_experts, from_loras, prune_experts


@pytest.mark.parametrize(
    "option",
    [
        *({name: "false"} for name in ("use_rslora", "ensure_weight_tying", "inference_mode", "router_ready")),
        {"experts_frozen": ["sql"]},
        {"lora_dropout": True},
        {"lora_alpha": True},
        {"layers_to_transform": True},
        {"layers_to_transform": [0, "1"]},
        {"target_modules": ["up_proj", 1]},
        {"rank_pattern": {0: 4}},
    ],
    ids=str,
)
def test_a_field_of_the_wrong_kind(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        AdaFuseConfig(**option)


def test_a_block_that_does_not_exist():
    with pytest.warns(UserWarning, match="has -1, which is ignored"):
        adapt(base_model(), layers_to_transform=[0, -1])


@pytest.mark.parametrize(
    ("call", "name"),
    [
        *((lambda model, v=value: freeze_experts(model, v), "frozen") for value in (["0"], [], "0", None)),
        (lambda model: prune_experts(model, rank_fraction=True), "rank_fraction"),
        (lambda model: adapter_drop(model, {0: False, 1: True}), "layers"),
        (lambda model: adapter_drop(model, batches=batch(), max_loss_increase=True), "max_loss_increase"),
        (lambda model: choose_experts(model, **batch() | {"attention_mask": [[0] * 6 + [1]] * 2}), "attention_mask"),
        (lambda model: from_loras(base_model(), {"sql": None}), "folder"),
    ],
)
def test_an_argument_of_the_wrong_kind(call, name):
    before = fingerprint(model := adapt(base_model()))
    with pytest.raises((TypeError, ValueError), match=name):
        call(model)
    assert fingerprint(model) == before


@pytest.mark.parametrize("edit", [("top_k", 1), ("lora_alpha", 1), ("lora_dropout", 0.5), ("experts_frozen", True)])
def test_a_live_configuration_refuses_an_edit_without_effect(edit, tmp_path):
    (new := adapt(base_model())).save_pretrained(tmp_path)
    (by_transformers := base_model()).load_adapter(str(tmp_path))
    for model in (new, PeftModel.from_pretrained(base_model(), tmp_path), by_transformers):
        with pytest.raises(ValueError, match=f"`{edit[0]}` can't be edited"):
            setattr(model.peft_config["default"], *edit)
        setattr(copy.deepcopy(model.peft_config["default"]), *edit)


@pytest.mark.parametrize(
    "edit",
    [
        lambda config: setattr(config, "top_k", 1),
        lambda config: config.alpha_pattern.update(up_proj=1),
        lambda config: config.dropped_layers.append(1),
        lambda config: setattr(config, "expert_names", ["too", "few"]),
    ],
)
def test_an_edit_that_slips_through_is_not_saved(edit, tmp_path):
    (model := copy.deepcopy(adapt(base_model()))).save_pretrained(tmp_path)
    expected = model(**batch()).logits
    edit(model.peft_config["default"])
    with pytest.raises(ValueError, match=r"was edited|expert_names"):
        model.save_pretrained(tmp_path)
    assert torch.equal(PeftModel.from_pretrained(base_model(), tmp_path)(**batch()).logits, expected)


def test_the_callers_configuration_stays_theirs_to_edit(tmp_path):
    adapt(base_model()).save_pretrained(tmp_path)
    config = AdaFuseConfig.from_pretrained(tmp_path)
    for config.top_k in (1, 3):
        model = PeftModel.from_pretrained(base_model(), tmp_path, config=config)
        assert torch.equal(model(**batch()).logits, adapt(base_model(), top_k=config.top_k)(**batch()).logits)
