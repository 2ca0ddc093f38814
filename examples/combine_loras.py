"""Make one routed adapter from several LoRAs."""

import argparse

from peft import LoraConfig, get_peft_model
from quickstart import generated_tasks
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from peft_adafuse import choose_experts, export_lora, fit_router, from_loras

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20, help="for each of the LoRAs that stand in for yours")
parser.add_argument("--output", default="my-mixture")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
tasks = generated_tasks()
texts = {name: [row["prompt"] + row["completion"] for row in rows] for name, rows in tasks.items()}


def train_lora(name: str) -> str:
    """A plain PEFT LoRA. Yours may be in a folder, or on the Hub as `org/repo@revision`."""
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    lora = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), config)
    settings = TrainingArguments(folder := f"{options.output}/{name}", max_steps=options.steps, learning_rate=2e-3)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    Trainer(lora, settings, collator, [tokenizer(text) for text in texts[name]]).train()
    lora.save_pretrained(folder)
    return folder


# Import the LoRAs, and show the router a few dozen examples of each.
loras = {name: train_lora(name) for name in tasks}
model = from_loras(AutoModelForCausalLM.from_pretrained(options.model, device_map="auto"), loras)
print(fit_router(model, {name: rows[::3] for name, rows in tasks.items()}, tokenizer=tokenizer))
model.save_pretrained(options.output)

# The router picks one for each prompt, and that LoRA answers.
prompts = tokenizer([rows[1]["prompt"] for rows in tasks.values()], padding=True, return_tensors="pt").to(model.device)
print("Chosen:", [next(iter(mix), None) for mix in choose_experts(model, **prompts)])
print(tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=8, do_sample=False), skip_special_tokens=True))

# Any mix can leave as a plain LoRA.
error = export_lora(model, {"swap": 0.5, "json": 0.5}, f"{options.output}/blend", rank=8)
print(f"The blend, cut to rank 8, is off by {error:.0%}.")
