"""Prefill and a training step on the Llama2-7B shape, against PEFT LoRA. Adapters are fp32, as PEFT leaves them."""

import functools
from collections.abc import Callable
from typing import Any

import baselines
import harness
import torch
from harness import DEVICE, TINY

TOKENS = 16 if TINY else 2048


def compare(measure: Callable[[Any], Callable[[], Any]]) -> dict[str, Any]:
    """Rank 32 has AdaFuse's active rank, and rank 128 as many parameters."""
    base, figures = harness.base_model(), {}
    for name, config in {"AdaFuse": None, **{f"LoRA, rank {r}": baselines.lora_config(r) for r in (32, 128)}}.items():
        with harness.adapted(base, config) as model:
            work = measure(model)
            work()
            if not TINY:
                torch.cuda.reset_peak_memory_stats()
            figures[name] = {"ms": harness.median_ms(work, 3), "peak GB": torch.cuda.max_memory_allocated() / 1e9}
            del work
        del model
    return figures


def prefill(model: Any) -> Callable[[], Any]:
    return functools.partial(harness.generator(model, prompt=TOKENS), 1)


def training_step(model: Any, rows: int) -> Callable[[], Any]:
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    ids = torch.randint(5, 500, (rows, TOKENS), device=DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


if __name__ == "__main__":
    sections = {
        "prefill": functools.partial(compare, prefill),
        "step": functools.partial(compare, functools.partial(training_step, rows=1)),
        "step_4_rows": functools.partial(compare, functools.partial(training_step, rows=4)),  # enough to fill the GPU
    }
    harness.run_sections(__doc__, sections, "train.json")
