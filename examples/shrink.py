"""Shrink a trained adapter step by step, and see what each step costs."""

import argparse
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from quickstart import load_tasks
from transformers import AutoTokenizer

from peft_adafuse import adapter_drop, prune_experts, quantize_experts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--adapter", default="my-adapter")
parser.add_argument("--data", nargs="+", help="as in quickstart.py; three generated tasks by default")
parser.add_argument("--output", type=Path, default=Path("my-small-adapter"))
options = parser.parse_args()

model = AutoPeftModelForCausalLM.from_pretrained(options.adapter, device_map="auto")
tokenizer = AutoTokenizer.from_pretrained(model.peft_config["default"].base_model_name_or_path, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

# A few rows of each task stand in for a calibration set, which should cover all that the adapter will meet.
rows = [row for rows in load_tasks(options.data).values() for row in rows[:4]]
batch = tokenizer([row["prompt"] + row["completion"] for row in rows], padding=True, return_tensors="pt")
batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
for labels, row in zip(batch["labels"], rows, strict=True):
    labels[: len(tokenizer.encode(row["prompt"]))] = -100


@torch.no_grad()
def report(step: str) -> None:
    model.save_pretrained(options.output)
    size = (options.output / "adapter_model.safetensors").stat().st_size
    print(f"{step}: loss {model(**batch.to(model.device)).loss:.3f}, {size / 1000:.0f} kB")


report("As trained")
prune_experts(model, rank_fraction=0.5, unused_on=batch)
report("Pruned")
dropped = adapter_drop(model, batches=batch, max_loss_increase=0.02)
report(f"{len(dropped)} blocks dropped")
quantize_experts(model, bits=4)
report("In 4 bits")
