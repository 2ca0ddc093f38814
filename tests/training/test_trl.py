"""TRL's trainers."""

import math

import pytest
import torch
from per_token import PerToken
from tiny import VOCAB, adapt, base_model, batch, distance, one_sgd_step, trainable, word_tokenizer

from peft_adafuse import AdaFuseConfig, AdaFuseTrainerMixin

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset

COEF = 0.7
TOKENS = batch(4, 6)["input_ids"]
TEXTS = [" ".join(f"w{token}" for token in row) for row in TOKENS.clamp(max=VOCAB - 2).tolist()]


class MixedSFT(AdaFuseTrainerMixin, trl.SFTTrainer):
    pass


def config(**extra):
    options = {"num_experts": 4, "r": 4, "lora_alpha": 6, "init_weights": False, "router_aux_loss_coef": COEF}
    return AdaFuseConfig(task_type="CAUSAL_LM", **{**options, **extra})


def step_of(trainer):
    before = trainable(trainer.model)
    trainer.train()
    return before - trainable(trainer.model)


def balance_gradient(model, micro_batches):
    reference = PerToken(base_model(), model)
    for ids in micro_batches:
        reference(input_ids=ids).logits.sum().mul(0).add(
            COEF * reference.balance_loss(torch.ones_like(ids)) / len(micro_batches)
        ).backward()
    return reference.gradients(model)


def sft(trainer_class, model, folder, data=None, peft_config=None, tokenizer=None, **settings):
    data = Dataset.from_dict(data or {"input_ids": TOKENS.tolist()})
    arguments = trl.SFTConfig(str(folder), **one_sgd_step(**settings))
    tokenizer = tokenizer or word_tokenizer()
    return trainer_class(model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=peft_config)


@pytest.mark.parametrize(("packing", "kind"), [(False, trl.SFTTrainer), (True, trl.SFTTrainer), (False, MixedSFT)])
@pytest.mark.slow
def test_sft_step_with_accumulation(packing, kind, tmp_path):
    settings = {"per_device_train_batch_size": 1 if packing else 2, "gradient_accumulation_steps": 2}
    trainer = sft(kind, base_model(), tmp_path, None, config(), packing=packing, max_length=12, **settings)
    reference = PerToken(base_model(), trainer.model)
    for ids in torch.tensor(trainer.train_dataset["input_ids"][:]).view(2, 2, 6):
        loss = reference(input_ids=ids, labels=ids).loss + COEF * reference.balance_loss(torch.ones_like(ids))
        (loss / 2).backward()
    assert trainer.args.gradient_checkpointing
    assert distance(step_of(trainer), reference.gradients(trainer.model)) < 1e-4


@pytest.mark.slow
def test_sft_in_bf16_resumes(tmp_path):
    settings = {"bf16": True, "max_steps": 3, "optim": "adamw_torch", "learning_rate": 1e-2}
    unbroken, resumed = (adapt(base_model(dtype=torch.bfloat16), seed=seed) for seed in (1, 2))
    step = step_of(sft(trl.SFTTrainer, unbroken, tmp_path, save_strategy="steps", save_steps=2, **settings))
    sft(trl.SFTTrainer, resumed, tmp_path, **settings).train(str(tmp_path / "checkpoint-2"))
    assert step.abs().mean() > 1e-3
    assert torch.equal(trainable(resumed), trainable(unbroken))
    assert "import peft_adafuse" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
def test_sft_with_a_chat_template_that_adds_tokens(tmp_path):
    source = word_tokenizer()
    source.add_special_tokens({"additional_special_tokens": ["<turn>"], "eos_token": "<end>"})
    source.chat_template = "{% for m in messages %}<turn> {{ m.content }} <end> {% endfor %}"
    source.save_pretrained(tmp_path / "template")
    base_model().save_pretrained(tmp_path / "base")
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "w5"}] for text in TEXTS]
    trainer = sft(
        trl.SFTTrainer,
        str(tmp_path / "base"),
        tmp_path / "out",
        {"messages": chats},
        config(),
        chat_template_path=str(tmp_path / "template"),
    )
    inputs = {"input_ids": torch.tensor([[VOCAB, 5, VOCAB + 1]])}
    embedded = trainer.model.get_input_embeddings()(inputs["input_ids"]).detach()
    trainer.train()
    trainer.save_model()
    changed = (trainer.model.get_input_embeddings()(inputs["input_ids"]) != embedded).any(-1)
    assert changed.tolist() == [[True, False, True]]
    card = {}
    exec((tmp_path / "out" / "README.md").read_text().split("```python\n")[1].split("```")[0], card)
    assert torch.equal(card["model"](**inputs).logits, trainer.model.eval()(**inputs).logits)


def dpo(model, folder, peft_config=None):
    data = Dataset.from_dict({"prompt": TEXTS, "chosen": [" w4 w5"] * 4, "rejected": [" w6 w7"] * 4})
    settings = one_sgd_step(per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1)
    arguments = trl.DPOConfig(str(folder), **settings)
    return trl.DPOTrainer(
        model, args=arguments, train_dataset=data, processing_class=word_tokenizer(), peft_config=peft_config
    )


@pytest.mark.slow
def test_dpo_copies_the_adapter_as_its_reference_and_keeps_the_balance_loss(tmp_path):
    without, kept = (dpo(adapt(base_model(), router_aux_loss_coef=coef), tmp_path) for coef in (0, COEF))
    expected = balance_gradient(adapt(base_model()), [inputs["input_ids"] for inputs in kept.get_train_dataloader()])
    assert distance(step_of(kept) - step_of(without), expected) < 1e-3
    assert without.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    kept.model.set_adapter("ref")
    assert torch.equal(kept.model.eval()(TOKENS).logits, adapt(base_model())(TOKENS).logits)


@pytest.mark.slow
def test_dpo_from_a_config_learns_the_preference(tmp_path):
    trainer = dpo(base_model(), tmp_path, config(init_weights=True, router_aux_loss_coef=0))
    trainer.args.max_steps = 3
    trainer.train()
    first, _, last = (entry["loss"] for entry in trainer.state.log_history[:3])
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert last < first - 0.05


def grpo(
    trainer_class, folder, peft_config, reward=lambda completions, **_: [float(len(c)) for c in completions], **extra
):
    settings = one_sgd_step(per_device_train_batch_size=2, gradient_accumulation_steps=2, **extra)
    arguments = trl.GRPOConfig(str(folder), num_generations=2, max_completion_length=4, **settings)
    data = Dataset.from_dict({"prompt": TEXTS})
    return trainer_class(
        base_model(), reward, arguments, data, processing_class=word_tokenizer(), peft_config=peft_config
    )


@pytest.mark.slow
def test_grpo_rollout_and_training_log_probabilities_agree(tmp_path):
    trainer = grpo(trl.GRPOTrainer, tmp_path, config(), beta=0.1)
    generate, rolled_out, trained = trainer.model.generate, {}, {}

    def watch_rollout(**arguments):
        result = generate(**arguments, output_logits=True, return_dict_in_generate=True)
        chosen = torch.stack(result.logits, 1).log_softmax(-1).gather(-1, result.sequences[:, 6:, None])
        rolled_out.update(zip(map(tuple, result.sequences.tolist()), chosen.squeeze(-1), strict=True))
        return result.sequences

    def watch_training(model, args, kwargs, output):
        if torch.is_grad_enabled():
            trained.update(zip(map(tuple, kwargs["input_ids"].tolist()), output.log_probs[:, -4:], strict=True))

    trainer.model.generate = watch_rollout
    trainer.model.register_forward_hook(watch_training, with_kwargs=True)
    assert step_of(trainer).abs().max() > 0
    assert len(trained) == 4
    for sequence, log_probabilities in trained.items():
        real = log_probabilities != 0
        assert distance(log_probabilities[real], rolled_out[sequence][real]) < 1e-5


@pytest.mark.slow
def test_grpo_keeps_the_balance_loss(tmp_path):
    trainer = grpo(trl.GRPOTrainer, tmp_path, config(), reward=lambda completions, **_: [0.0] * len(completions))
    reference, micro_batches = PerToken(base_model(), trainer.model), []
    trainer.model.register_forward_pre_hook(
        lambda _, args, kwargs: micro_batches.append(kwargs) if torch.is_grad_enabled() else None, with_kwargs=True
    )
    step = step_of(trainer)
    for inputs in micro_batches:
        logits = reference(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        (0 * logits.sum() + COEF * reference.balance_loss(inputs["attention_mask"]) / 2).backward()
    assert distance(step, reference.gradients(trainer.model)) < 1e-3


@pytest.mark.slow
def test_grpo_with_vllm_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"vLLM.*LoRA adapters"):
        grpo(trl.GRPOTrainer, tmp_path, config(), use_vllm=True, vllm_mode="colocate")
