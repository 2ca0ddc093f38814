"""Transformers' `Trainer`, with and without the mixin."""

import inspect
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from per_token import PerToken
from tiny import adapt, base_model, batch, distance, labelled, one_sgd_step, trainable
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback, TrainingArguments

from peft_adafuse import AdaFuseConfig, AdaFuseTrainerMixin, record_routing
from peft_adafuse.tuner.state import find_state

COEF = 0.7


class Mixed(AdaFuseTrainerMixin, Trainer):
    pass


def rows(count=4, padded=True):
    inputs = labelled(batch(count, padded=padded))
    return [{key: value[row] for key, value in inputs.items()} for row in range(count)]


def train(trainer_class, model, folder, data=None, trainer_options=None, resume=None, **settings):
    arguments = Seq2SeqTrainingArguments(folder, **one_sgd_step(**settings))
    trainer = trainer_class(model, arguments, train_dataset=data or rows(), **(trainer_options or {}))
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def step_of(trainer_class, folder, coef=COEF, **options):
    """The gradient of one step."""
    model = adapt(base_model(), router_aux_loss_coef=coef)
    before = trainable(model)
    train(trainer_class, model, folder, **options)
    return before - trainable(model)


def reference_gradient(micro_batches, language_weight=1):
    """Each micro-batch counts by its share of the labels."""
    model = adapt(base_model())
    reference, inputs = PerToken(base_model(), model), labelled(batch(4, padded=True))
    for chosen in torch.arange(4).chunk(micro_batches):
        part = {key: value[chosen] for key, value in inputs.items()}
        share = (part["labels"][:, 1:] != -100).sum() / (inputs["labels"][:, 1:] != -100).sum()
        loss = language_weight * reference(**part).loss + COEF * reference.balance_loss(part["attention_mask"])
        (share * loss).backward()
    return reference.gradients(model)


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("trainer_class", [Trainer, Mixed])
@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_counts_the_balance_loss_once(trainer_class, micro_batches, checkpointing, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "AdaFuse")
        step = step_of(
            trainer_class,
            tmp_path,
            per_device_train_batch_size=4 // micro_batches,
            gradient_accumulation_steps=micro_batches,
            gradient_checkpointing=checkpointing,
        )
    assert distance(step, reference_gradient(micro_batches)) < 1e-4


def no_language_loss(outputs, labels, num_items_in_batch):
    return 0 * outputs.logits.sum()


DROPPERS = {
    "compute_loss_func": {"trainer_options": {"compute_loss_func": no_language_loss}},
    "label_smoothing": {"label_smoothing_factor": 0.1},
}


@pytest.mark.slow
@pytest.mark.parametrize("trainer_class", [Trainer, Seq2SeqTrainer, Mixed])
@pytest.mark.parametrize("dropper", DROPPERS)
def test_a_loss_made_from_the_logits_gets_the_balance_loss(trainer_class, dropper, tmp_path):
    options = {**DROPPERS[dropper], "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    balance = step_of(trainer_class, tmp_path, **options) - step_of(trainer_class, tmp_path, coef=0, **options)
    assert distance(balance, reference_gradient(4, language_weight=0)) < 1e-3


class OwnLoss(Trainer):
    def compute_loss(self, model, batch, return_outputs=False, num_items_in_batch=None):
        return 0 * model(batch["input_ids"], batch["attention_mask"]).logits.sum()


class OwnLossAfterTheMixin(AdaFuseTrainerMixin, Trainer):
    compute_loss = OwnLoss.compute_loss


class InAnotherThread(torch.nn.DataParallel):
    """Runs the model as a replica on a GPU is run."""

    def forward(self, *args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.module, *args, **kwargs).result()


class Replicated(OwnLoss):
    def training_step(self, model, *args):
        return super().training_step(InAnotherThread(model), *args)


@pytest.mark.parametrize("trainer_class", [OwnLoss, OwnLossAfterTheMixin, Replicated])
def test_a_subclass_with_its_own_loss_gets_the_balance_loss(trainer_class, tmp_path):
    step = step_of(trainer_class, tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert distance(step, reference_gradient(2, language_weight=0)) < 1e-3


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loop_that_drops_the_balance_loss_warns_once(checkpointing):
    model = adapt(base_model()).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    with pytest.warns(UserWarning, match="balance loss") as caught:
        for _ in range(2):
            model(**batch()).logits.sum().backward()
    assert sum("balance loss" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("way", ["model", "model_init", "adapted later"])
def test_a_run_is_marked_until_it_ends_or_fails(way, tmp_path):
    seen = []

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, model, **others):
            seen.append(find_state(model).in_training_run)
            raise KeyboardInterrupt

    given = {"model": adapt(base_model()) if way == "model" else base_model()}
    if way == "model_init":
        given = {"model_init": lambda: adapt(base_model())}
    arguments = TrainingArguments(tmp_path, **one_sgd_step())
    trainer = Trainer(args=arguments, train_dataset=rows(), callbacks=[Stop()], **given)
    if way == "adapted later":
        trainer.model.add_adapter(AdaFuseConfig())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert seen == [True] and not find_state(trainer.model).in_training_run


def test_logged_metrics_and_eval_loss(tmp_path):
    model = adapt(base_model(), expert_names=list("abcd"), router_aux_loss_coef=COEF)
    reference, inputs = PerToken(base_model(), model), labelled(batch(4, padded=True))
    loss, mask = reference(**inputs).loss.item(), inputs["attention_mask"]
    real = [place for place in reference.probabilities if mask[place]]
    picks = [expert for row, token in real for expert in reference.routes[row][token]]
    loads = {f"expert_load/{name}": picks.count(index) / len(picks) for index, name in enumerate("abcd")}
    expected = {
        **loads,
        **{
            f"expert_weight/{name}": sum(float(reference.routes[r][t].get(index, 0)) for r, t in real) / len(real)
            for index, name in enumerate("abcd")
        },
        "expert_load_min": min(loads.values()),
        "expert_load_max": max(loads.values()),
        "router_entropy": sum(-(p * p.log()).sum().item() for p in map(reference.probabilities.get, real)) / len(real),
        "router_balance_loss": reference.balance_loss(mask).item(),
        "loss": loss + COEF * reference.balance_loss(mask).item(),
    }
    trainer = train(Trainer, model, tmp_path, learning_rate=0.0, logging_steps=1, max_steps=2)
    for logged in trainer.state.log_history[:2]:
        assert {key: logged[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert trainer.evaluate(rows())["eval_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("extra", [{}, {"modules_to_save": ["lm_head"], "experts_frozen": True}])
def test_resuming_equals_an_unbroken_run(extra, tmp_path):
    settings = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 1e-2, "per_device_train_batch_size": 2}
    unbroken = adapt(base_model(), **extra)
    train(Trainer, unbroken, tmp_path, save_strategy="steps", save_steps=2, **settings)
    resumed = adapt(base_model(), seed=9, **extra)
    train(Trainer, resumed, tmp_path, resume=str(tmp_path / "checkpoint-2"), **settings)
    assert torch.equal(trainable(resumed), trainable(unbroken))


def test_bf16_with_checkpointing_learns_and_reloads(tmp_path):
    model = adapt(base_model(dtype=torch.bfloat16), init_weights=True)
    inputs = labelled(batch(4, padded=True))
    before = model(**inputs).loss
    settings = {"max_steps": 10, "optim": "adamw_torch", "learning_rate": 1e-2}
    trainer = train(Trainer, model, tmp_path, bf16=True, gradient_checkpointing=True, **settings)
    trainer.save_model()
    loaded = PeftModel.from_pretrained(base_model(dtype=torch.bfloat16), tmp_path, is_trainable=True).eval()
    assert trainable(loaded).dtype == torch.float32
    assert torch.equal(trainable(loaded), trainable(model))
    assert loaded(**inputs).loss < before - 1


def test_packed_rows_equal_separate_rows():
    model, separate = adapt(base_model(), router_aux_loss_coef=COEF).train(), labelled(batch(3, 5))
    positions = torch.arange(5).repeat(3)[None]
    ids = separate["input_ids"].view(1, -1)
    packed = model(input_ids=ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100), use_cache=False)
    assert distance(packed.loss, model(**separate).loss) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("top_k", [1, 2])
def test_the_router_does_not_collapse_on_a_mix_of_tasks(top_k, tmp_path):
    """Each task counts upwards in its own stride, within its own quarter of the vocabulary."""
    ids = torch.stack(
        [4 + 23 * task + (start + (task + 1) * torch.arange(8)) % 23 for task in range(4) for start in range(23)]
    )
    model = get_peft_model(base_model(), AdaFuseConfig(num_experts=4, top_k=top_k, r=4))
    before = model(input_ids=ids, labels=ids).loss
    settings = {"max_steps": 60, "optim": "adamw_torch", "learning_rate": 2e-3, "per_device_train_batch_size": 16}
    data = [{"input_ids": row, "labels": row} for row in ids]
    train(Trainer, model, tmp_path, data, train_sampling_strategy="random", **settings)
    with record_routing(model) as record:
        after = model.eval()(input_ids=ids, labels=ids).loss
    assert after < before / 2
    assert (record.ids.flatten().bincount(minlength=4) / record.ids.numel()).min() > 0.1


def test_the_trainer_of_a_lora_is_left_alone(tmp_path):
    trainer = train(Trainer, get_peft_model(base_model(), LoraConfig(task_type="CAUSAL_LM")), tmp_path, logging_steps=1)
    assert not [name for name in vars(trainer) if "adafuse" in name or callable(getattr(Trainer, name, None))]
    assert trainer.state.log_history[0].keys() == {"loss", "grad_norm", "learning_rate", "epoch", "step"}
    assert list(inspect.signature(Trainer).parameters)[:2] == ["model", "args"]


@pytest.mark.slow(oldest=True)
def test_importing_us_imports_no_trainer_and_hooks_one_that_comes_later():
    """`test_upgrades` has the other order."""
    script = """
import sys, peft_adafuse
assert not {"transformers.trainer", "trl"} & sys.modules.keys()
from transformers import Trainer
assert hasattr(Trainer.__init__, "_adafuse_original")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
