"""Training some experts of a bank while others stay."""

import copy
import json

import pytest
import torch
from peft import PeftModel
from tiny import adapt, base_model, batch, distance, labelled, one_sgd_step, trainable
from transformers import Trainer, TrainingArguments

from peft_adafuse import freeze_experts, prune_experts, remove_expert

INPUTS = labelled(batch(8))


def experts(model, part="data"):
    """`[experts, values]`."""
    banks = [getattr(p, part) for name, p in model.named_parameters() if "adafuse_A" in name or "adafuse_B" in name]
    return torch.cat([bank.flatten(1) for bank in banks], 1).clone()


def moved(model, optimizer=None):
    """For each expert: whether two steps change any bit of it."""
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.5)
    before = experts(model)
    for _ in range(2):
        optimizer.zero_grad()
        model.train()(**INPUTS).loss.backward()
        optimizer.step()
    return (experts(model) != before).any(1).tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.AdamW(weights, weight_decay=0.5, fused=True),
        lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, weight_decay=0.5),
        lambda weights: torch.optim.Adafactor(weights, weight_decay=0.5),
    ],
)
def test_frozen_experts_stay_under_weight_decay_and_momentum(make):
    model = adapt(base_model())
    optimizer = make([p for p in model.parameters() if p.requires_grad])
    assert moved(model, optimizer) == [True] * 4
    freeze_experts(model, names=["0", "2"])
    assert moved(model, optimizer) == [False, True, False, True]
    freeze_experts(model, False, names=["2"])
    assert moved(model, optimizer) == [False, True, True, True]


def test_the_other_gradients_are_unchanged_and_clipping_sees_no_frozen_one():
    free, model = adapt(base_model()), adapt(base_model())
    freeze_experts(model, names=["1"])
    for one in (free, model):
        one.train()(**INPUTS).loss.backward()
    assert not experts(model, "grad")[1].any()
    assert distance(experts(model, "grad")[[0, 2, 3]], experts(free, "grad")[[0, 2, 3]]) < 1e-6


def test_the_choice_survives_saving_copying_and_reshaping(tmp_path):
    model = adapt(base_model(), experts_frozen=True)
    freeze_experts(model, False, names=["3"])
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 1
    for one in (copy.deepcopy(model), PeftModel.from_pretrained(base_model(), tmp_path, is_trainable=True)):
        assert moved(one) == [False, False, False, True]
    remove_expert(model, "1")
    prune_experts(model, rank_fraction=0.5)
    assert moved(model) == [False, False, True]
    freeze_experts(model, False)
    assert moved(model) == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("repeated", [True, False], ids=["by the same script", "from the checkpoint alone"])
@pytest.mark.parametrize(
    ("at_first", "options"),
    [(True, {"frozen": False, "names": ["1"]}), (False, {"names": ["1"]}), (True, {"frozen": False}), (False, {})],
)
def test_a_run_resumes_with_the_same_experts_frozen(tmp_path, at_first, options, repeated):
    def run(checkpoint=None):
        model = adapt(base_model(), experts_frozen=at_first)
        if repeated or checkpoint is None:
            freeze_experts(model, **options)
        settings = {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 0.01, "weight_decay": 0.5}
        arguments = TrainingArguments(tmp_path, **one_sgd_step(**settings, save_strategy="steps", save_steps=1))
        rows = [{key: value[row] for key, value in INPUTS.items()} for row in range(8)]
        Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return model

    whole, resumed = run(), run(str(tmp_path / "checkpoint-1"))
    assert torch.equal(trainable(resumed), trainable(whole)) and torch.equal(experts(resumed), experts(whole))


@pytest.mark.parametrize(("names", "message"), [("0", "list"), (["x"], "Unknown expert"), ([0], "Unknown expert")])
def test_bad_names_freeze_nothing(names, message):
    with pytest.raises((TypeError, ValueError), match=message):
        freeze_experts(model := adapt(base_model()), names=names)
    assert moved(model) == [True] * 4
