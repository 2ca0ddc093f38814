"""Train AdaFuse experts on a 4-bit base with TRL, in one process or in one for each GPU."""

import argparse

import torch
from accelerate import PartialState
from datasets import Dataset
from quickstart import load_tasks
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from peft_adafuse import AdaFuseConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", nargs="+", help="as in quickstart.py; three generated tasks by default")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--output", default="my-adapter")
options = parser.parse_args()

on_gpu = torch.cuda.is_available()
settings = SFTConfig(
    options.output,
    max_steps=options.steps,
    learning_rate=5e-4,
    use_cpu=not on_gpu,
    bf16=on_gpu,
    ddp_find_unused_parameters=False,  # every expert is part of every step
)
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
own_device = PartialState().local_process_index if on_gpu else "cpu"
base = AutoModelForCausalLM.from_pretrained(options.model, quantization_config=four_bits, device_map={"": own_device})

data = Dataset.from_list([row for rows in load_tasks(options.data).values() for row in rows])
config = AdaFuseConfig(num_experts=8, top_k=2, r=8, task_type="CAUSAL_LM")
trainer = SFTTrainer(base, settings, train_dataset=data, peft_config=config)
trainer.train()
trainer.save_model()
