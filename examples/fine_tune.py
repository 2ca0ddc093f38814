"""Fine-tune AdaFuse experts with Transformers' `Trainer`."""

import argparse

from peft import get_peft_model
from quickstart import load_tasks
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from peft_adafuse import AdaFuseConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", nargs="+", help="as in quickstart.py; three generated tasks by default")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--output", default="my-adapter")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
base = AutoModelForCausalLM.from_pretrained(options.model)


def encode(row: dict[str, str]) -> dict[str, list[int]]:
    """The loss is taken on the completion alone."""
    prompt = tokenizer.encode(row["prompt"])
    answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


model = get_peft_model(base, AdaFuseConfig(num_experts=8, top_k=2, r=8, task_type="CAUSAL_LM"))
data = [encode(row) for rows in load_tasks(options.data).values() for row in rows]
settings = TrainingArguments(options.output, max_steps=options.steps, learning_rate=5e-4, logging_steps=10)
trainer = Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), data)
trainer.train()
trainer.save_model()
