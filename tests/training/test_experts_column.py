"""A data set's `experts` column, against the same routes passed by hand."""

import pytest
import torch
from loras import save_trained
from tiny import adapt, base_model, batch, distance, labelled, one_sgd_step, trainable, word_tokenizer
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

from peft_adafuse import freeze_experts, from_loras, record_routing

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


def sft(model, tmp_path, experts=MIXES, **options):
    trl = pytest.importorskip("trl")
    arguments = trl.SFTConfig(tmp_path, **one_sgd_step(**options))
    data = datasets.Dataset.from_list(rows(experts))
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


def kto(model, tmp_path, **options):
    trl = pytest.importorskip("trl")
    examples = [{"prompt": f"w4 w{5 + row}", "completion": " w9", "label": row < 2} for row in range(4)]
    data = datasets.Dataset.from_list(examples).add_column("experts", ["1"] * 4)
    arguments = trl.KTOConfig(tmp_path, **one_sgd_step(logging_steps=1, **options))
    return trl.KTOTrainer(model, args=arguments, train_dataset=data, processing_class=word_tokenizer())


def test_kto_pins_the_policy_and_its_reference(tmp_path):
    trainer = kto(model := new_model(), tmp_path)
    with record_routing(model) as record:
        trainer.train()
    assert set(record.ids.unique().tolist()) - {-1} == {1}
    assert trainer.state.log_history[0]["loss"] == pytest.approx(0.5, abs=1e-5)
    with pytest.raises(ValueError, match="precompute_ref_log_probs"):
        kto(new_model(), tmp_path, precompute_ref_log_probs=True)


def test_packing_a_later_evaluation_is_refused(tmp_path):
    trl, data = pytest.importorskip("trl"), datasets.Dataset.from_list(rows(NAMES))
    arguments = trl.SFTConfig(tmp_path, **one_sgd_step(packing=True))
    trainer = trl.SFTTrainer(new_model(), arguments, None, data.remove_columns("experts"), None, word_tokenizer())
    with pytest.raises(ValueError, match="one row of the batch for each example"):
        trainer.evaluate(data)


def test_trl_is_refused_an_expert_whose_head_it_would_skip(tmp_path):
    sources = {name: save_trained(tmp_path / name, base_model()) for name in "012"}
    sources["3"] = save_trained(tmp_path / "3", base_model(), modules_to_save=["lm_head"])
    freeze_experts(model := from_loras(base_model(), sources), False)
    sft(model, tmp_path, ["0", "1", "2", "1"]).train()
    with pytest.raises(ValueError, match="changes `lm_head`"):
        sft(model, tmp_path, ["0", "1", "2", "3"]).train()


def test_seq2seq_generates_with_the_columns_experts(tmp_path):
    arguments = Seq2SeqTrainingArguments(tmp_path, **one_sgd_step(predict_with_generate=True))
    tokens = Seq2SeqTrainer(model := new_model(), arguments).predict(rows(NAMES), max_length=12).predictions
    assert tokens[:, :12].tolist() == model.generate(**batch(4), max_length=12, experts=NAMES).tolist()
    assert tokens[:, :12].tolist() != model.generate(**batch(4), max_length=12).tolist()


def test_a_collator_may_pass_names_itself(tmp_path):
    before = trainable(model := new_model())
    arguments = TrainingArguments(tmp_path, **one_sgd_step())
    Trainer(model, arguments, lambda rows: INPUTS | {"experts": [row["experts"] for row in rows]}, rows(NAMES)).train()
    assert distance(before - trainable(model), after_one_step(NAMES)) < 1e-3
