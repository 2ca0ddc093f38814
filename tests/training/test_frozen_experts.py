"""Training some experts of a bank while others stay."""

import copy
import json
import os

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from tiny import adapt, base_model, batch, distance, labelled, one_sgd_step, trainable
from transformers import Trainer, TrainerCallback, TrainingArguments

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


def trainer_of(model, folder, kind=Trainer, after_step_1=None):
    class Midway(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 1 and after_step_1:
                after_step_1(model)

    settings = {"max_steps": 3, "optim": "adamw_torch", "learning_rate": 0.01, "weight_decay": 0.5}
    arguments = TrainingArguments(folder, **one_sgd_step(**settings, save_strategy="steps", save_steps=1))
    rows = [{key: value[row] for key, value in INPUTS.items()} for row in range(8)]
    return kind(model, arguments, train_dataset=rows, callbacks=[Midway()])


class WeightsAlone(Trainer):
    """Saves and reads no configuration, as with FSDP's sharded checkpoints."""

    def _save(self, output_dir, state_dict=None):
        os.makedirs(output_dir, exist_ok=True)
        torch.save(get_peft_model_state_dict(self.model), f"{output_dir}/weights.pt")

    def _load_from_checkpoint(self, checkpoint):
        set_peft_model_state_dict(self.model, torch.load(f"{checkpoint}/weights.pt"))


@pytest.mark.parametrize("kind", [Trainer, WeightsAlone])
def test_a_run_that_froze_all_experts_midway_resumes(tmp_path, kind):
    whole, resumed = adapt(base_model()), adapt(base_model(), seed=5)
    at_freezing = []

    def freeze(model):
        freeze_experts(model)
        at_freezing.append(experts(model))

    trainer_of(whole, tmp_path, kind, freeze).train()
    trainer_of(resumed, tmp_path, kind).train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(experts(whole), *at_freezing) and not torch.equal(experts(whole), experts(adapt(base_model())))
    assert torch.equal(trainable(resumed), trainable(whole))


def test_a_trainers_second_run_with_frozen_experts_resumes(tmp_path):
    whole, resumed = adapt(base_model()), adapt(base_model(), seed=5, experts_frozen=True)
    (trainer := trainer_of(whole, tmp_path)).train()
    freeze_experts(whole)
    before = experts(whole)
    trainer.train()
    trainer_of(resumed, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(experts(whole), before) and torch.equal(trainable(resumed), trainable(whole))


def test_thawing_midway_trains_the_expert_or_is_refused(tmp_path):
    def thaw(model):
        freeze_experts(model, False, names=["1"])

    with pytest.raises(ValueError, match="optimizer can't train any"):
        trainer_of(adapt(base_model(), experts_frozen=True), tmp_path, after_step_1=thaw).train()
    freeze_experts(model := adapt(base_model()), names=list("0123"))
    before = experts(model)
    trainer_of(model, tmp_path, after_step_1=thaw).train()
    assert (experts(model) != before).any(1).tolist() == [False, True, False, False]


def test_a_gradient_from_before_the_freezing_moves_nothing():
    model = adapt(base_model()).train()
    optimizer, before = torch.optim.AdamW(model.parameters()), experts(model)
    model(**INPUTS).loss.backward()
    freeze_experts(model)
    optimizer.step()
    assert torch.equal(experts(model), before)


@pytest.mark.parametrize("flat", [False, True])
def test_decay_of_an_optimizers_own_copies_is_refused(flat):
    """DeepSpeed's optimizers get one flat tensor for each group, or in 16 bits without ZeRO, a copy of each weight."""
    freeze_experts(model := adapt(base_model()).train(), names=["1"])
    copies = [trainable(model)] if flat else [p.detach().clone() for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(copies, weight_decay=0)
    model(**INPUTS).loss.backward()
    for unrelated in (torch.nn.Linear(999, 99).parameters(), [torch.zeros(3)]):
        torch.optim.AdamW(unrelated).step()
    optimizer.step()
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="would move the frozen experts"):
        optimizer.step()


@pytest.mark.slow
def test_a_compiled_pass_with_frozen_experts_is_one_graph():
    freeze_experts(model := adapt(base_model()).train(), names=["1"])
    torch.compile(model, backend="eager", fullgraph=True)(**INPUTS).loss.backward()
    assert experts(model, "grad").any(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize(("names", "message"), [("0", "list"), (["x"], "Unknown expert"), ([0], "Unknown expert")])
def test_bad_names_freeze_nothing(names, message):
    with pytest.raises((TypeError, ValueError), match=message):
        freeze_experts(model := adapt(base_model()), names=names)
    assert moved(model) == [True] * 4
