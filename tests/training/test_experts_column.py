"""A data set's `experts` column, against the same routes passed by hand."""

import pytest
import torch
from tiny import adapt, base_model, batch, distance, labelled, one_sgd_step, trainable, word_tokenizer
from transformers import Trainer, TrainingArguments

datasets = pytest.importorskip("datasets")
INPUTS = labelled(batch(4))
NAMES = ["1", None, "3", "1"]
MIXES = [{"0": 0.5, "2": -0.25}, None, {}, {"1": 1.0}]
ANY = ["1", None, {}, {"0": 0.5, "2": -0.25}]


def new_model(**config):
    return adapt(base_model(), router_aux_loss_coef=0, **config)


def rows(experts):
    return [{**{k: v[row].tolist() for k, v in INPUTS.items()}, "experts": entry} for row, entry in enumerate(experts)]


def after_one_step(experts):
    model = new_model().train()
    model(**INPUTS, experts=experts).loss.backward()
    return trainable(model, "grad")


@pytest.mark.parametrize(
    ("experts", "make"),
    [
        (ANY, list),
        (NAMES, datasets.Dataset.from_list),
        (MIXES, datasets.Dataset.from_list),
        (NAMES, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()),
    ],
)
def test_training_and_evaluation_follow_the_column(tmp_path, experts, make):
    model, data = new_model(), make(rows(experts))
    trainer = Trainer(model, TrainingArguments(tmp_path, **one_sgd_step()), train_dataset=data)
    expected = model(**INPUTS, experts=experts)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    assert distance(torch.tensor(trainer.predict(data).predictions), expected.logits) < 1e-5
    before = trainable(model)
    trainer.train()
    assert distance(before - trainable(model), after_one_step(experts)) < 1e-3
    assert distance(after_one_step(None), after_one_step(experts)) > 0.5


def test_an_unknown_name_is_refused(tmp_path):
    trainer = Trainer(new_model(), TrainingArguments(tmp_path, **one_sgd_step()), train_dataset=rows(["x"] * 4))
    with pytest.raises(ValueError, match="Unknown expert 'x'"):
        trainer.train()


def test_a_batch_that_can_train_nothing_warns(tmp_path):
    arguments = TrainingArguments(tmp_path, **one_sgd_step())
    with pytest.warns(UserWarning, match="trained nothing"):
        Trainer(new_model(experts_frozen=True), arguments, train_dataset=rows(["1"] * 4)).train()


def sft(model, tmp_path, **options):
    trl = pytest.importorskip("trl")
    arguments = trl.SFTConfig(tmp_path, **one_sgd_step(**options))
    data = datasets.Dataset.from_list(rows(MIXES))
    return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=word_tokenizer())


def test_sft_follows_the_column(tmp_path):
    before = trainable(model := new_model())
    sft(model, tmp_path).train()
    assert distance(before - trainable(model), after_one_step(MIXES)) < 1e-3


@pytest.mark.parametrize("options", [{"packing": True}, {"padding_free": True, "max_length": None}])
def test_packing_is_refused(tmp_path, options):
    with pytest.raises(ValueError, match="one row of the batch for each example"):
        sft(new_model(), tmp_path, **options).train()


def test_dpo_is_refused(tmp_path):
    trl = pytest.importorskip("trl")
    data = datasets.Dataset.from_list([{"prompt": "w4 w5", "chosen": " w6", "rejected": " w7", "experts": "1"}] * 4)
    arguments = trl.DPOConfig(tmp_path, **one_sgd_step())
    with pytest.raises(ValueError, match="one row of the batch for each example"):
        trl.DPOTrainer(new_model(), args=arguments, train_dataset=data, processing_class=word_tokenizer()).train()
