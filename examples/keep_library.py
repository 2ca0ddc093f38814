"""Follow a mixture through its life. Each stage starts from the saved folder, and needs only its own expert's files."""

import argparse

from peft import PeftModel
from quickstart import generated_tasks
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_adafuse import add_expert, evaluate_experts, fit_router, from_loras, remove_expert

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stages", nargs="+", choices=["combine", "add", "replace", "withdraw"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--loras", default="my-mixture", help="where combine_loras.py left its LoRAs")
parser.add_argument("--output", default="my-library")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
examples = {name: rows[::3] for name, rows in generated_tasks().items()}
held_out = {name: rows[1::15] for name, rows in generated_tasks().items()}

for stage in options.stages:
    base = AutoModelForCausalLM.from_pretrained(options.model, device_map="auto")
    if stage == "combine":
        model = from_loras(base, {name: f"{options.loras}/{name}" for name in ("swap", "json")})
        print(fit_router(model, {name: examples[name] for name in ("swap", "json")}, tokenizer=tokenizer))
    else:
        model = PeftModel.from_pretrained(base, options.output)

    if stage == "add":
        print(add_expert(model, "range", f"{options.loras}/range", examples=examples["range"], tokenizer=tokenizer))
    elif stage == "replace":  # the blend stands in for a newer version of this LoRA
        add_expert(model, "json", f"{options.loras}/blend", replace=True)
    elif stage == "withdraw":
        remove_expert(model, "swap")

    model.save_pretrained(options.output)
    print(f"After {stage}:", evaluate_experts(model, held_out, tokenizer=tokenizer), sep="\n", end="\n\n")
