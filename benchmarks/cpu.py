"""Decoding SmolLM2-135M on the CPU, in fp32, against unmerged PEFT LoRA of the same active rank."""

import statistics
from typing import Any

import baselines
import harness
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from peft_adafuse import AdaFuseConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm() -> dict[str, Any]:
    """The models take turns, so that a change in the machine's load reaches all of them."""
    configs = {"base": None, "AdaFuse": AdaFuseConfig(r=16, init_weights=False), "PEFT LoRA": baselines.lora_config(32)}
    models = {}
    for name, config in configs.items():
        base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        models[name] = base if config is None else get_peft_model(base, config).eval()
    ids = torch.randint(5, 30000, (1, 32))

    def call(name: str, new: int) -> float:
        return harness.seconds(lambda: models[name].generate(input_ids=ids, max_new_tokens=new, min_new_tokens=new))

    rounds = [{name: (call(name, 40) - call(name, 8)) / 32 * 1e3 for name in models} for _ in range(6)][1:]
    figures = {name: statistics.median(times[name] for times in rounds) for name in models}
    return figures | {"threads": torch.get_num_threads()}


if __name__ == "__main__":
    harness.run_sections(__doc__, {"smollm": smollm}, "cpu.json")
