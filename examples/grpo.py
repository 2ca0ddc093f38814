"""Teach a model to answer in about ten words with GRPO, in one process, and export the result as a plain LoRA."""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from peft_adafuse import AdaFuseConfig, export_lora

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="my-lora")
options = parser.parse_args()

things = ["rain", "a bridge", "a violin", "honey", "a comet", "chess", "a library", "salt", "a glacier", "a tram"]
questions = [form.format(thing) for form in ("What is {}?", "Describe {}.", "Tell me about {}.") for thing in things]
data = Dataset.from_dict({"prompt": [[{"role": "user", "content": question}] for question in questions]})


def ten_words(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """1 for ten words, and a tenth less for each word more or fewer."""
    return [1 - abs(len(answer[0]["content"].split()) - 10) / 10 for answer in completions]


on_gpu = torch.cuda.is_available()
settings = GRPOConfig(
    f"{options.output}-run",
    max_steps=options.steps,
    learning_rate=1e-3,
    per_device_train_batch_size=16,
    max_completion_length=32,
    logging_steps=5,
    save_strategy="no",
    use_cpu=not on_gpu,
    bf16=on_gpu,
)
config = AdaFuseConfig(num_experts=1, top_k=1, r=8, expert_names=["brief"], task_type="CAUSAL_LM")
trainer = GRPOTrainer(options.model, ten_words, settings, data, peft_config=config)
trainer.train()
print("Rewards:", *(f"{entry['reward']:.2f}" for entry in trainer.state.log_history if "reward" in entry))
export_lora(trainer.model, "brief", options.output)
