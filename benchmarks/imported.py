"""A DoRA, and a LoRA that also adapts `lm_head`, against a plain LoRA. Each is imported, on the Llama2-7B shape."""

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import harness
import torch
from harness import DEVICE, LINEARS, base_model, our_ms_per_token
from safetensors.torch import save_file

from peft_adafuse import from_loras

RANK, TOKENS = 16, 100
KINDS = {"plain": {}, "DoRA": {"use_dora": True}, "lm_head": {"target_modules": [*LINEARS, "lm_head"]}}


def save_lora(base: Any, folder: Path, **options: Any) -> None:
    """Random weights in PEFT's files. Building the LoRA with PEFT would take longer than all the timing."""
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": LINEARS, **options}
    tensors = {}
    for name, layer in base.named_modules():
        if name.rpartition(".")[2] in config["target_modules"]:
            key, (outputs, inputs) = f"base_model.model.{name}.lora", layer.weight.shape
            tensors[f"{key}_A.weight"] = torch.randn(RANK, inputs, device=DEVICE) / 100
            tensors[f"{key}_B.weight"] = torch.randn(outputs, RANK, device=DEVICE) / 100
            if config.get("use_dora"):
                tensors[f"{key}_magnitude_vector"] = 1.02 * layer.weight.norm(dim=1)
    save_file({key: t.detach().bfloat16().cpu() for key, t in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))


def kinds() -> dict[str, Any]:
    """Milliseconds per token at batch 1, on the fused step, with rank 16 on every linear layer of the blocks."""
    base, times = base_model(), {}
    for kind, options in KINDS.items():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            save_lora(base, Path(folder), **options)
            model = from_loras(base, {kind: folder}).eval()
        times[kind] = our_ms_per_token(model, long=TOKENS, repeats=3)
        model.unload()
    return times


if __name__ == "__main__":
    harness.run_sections(__doc__, {"kinds": kinds}, "imported.json")
