"""Whole training steps, in ms: forward, backward and fused AdamW under bf16 autocast, with adapters in fp32.

`steps` needs `liger-kernel`, `nf4` needs `bitsandbytes`, and `sft` and `grpo` need `trl`.
"""

import contextlib
import functools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import baselines
import harness
import numpy
import processes
import quantized
import torch
from harness import DEVICE, TINY, adapted, base_model, median_ms
from transformers import TrainerCallback

from peft_adafuse import AdaFuseConfig, last_training_pass, set_fused_training


class Work(NamedTuple):
    """A batch of random tokens, all with labels."""

    rows: int
    length: int
    checkpoints: bool

    def __str__(self) -> str:
        return f"{self.rows} × {self.length:,}{', checkpoints' * self.checkpoints}"


LONG, LONE, SHORT = (
    Work(rows, length // (64 if TINY else 1), rows < 8) for rows, length in ((4, 2048), (1, 2048), (8, 256))
)
WORKS = {"Qwen3-8B": (LONG, LONE, SHORT), "Qwen3-0.6B": (LONG, SHORT)}
QUIET: dict[str, Any] = {"report_to": "none", "disable_tqdm": True, "use_cpu": TINY, "save_strategy": "no"}


class Clock(TrainerCallback):
    """Notes when each of a trainer's steps ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        harness.synchronize()
        self.ends.append(time.perf_counter())


def steps() -> dict[str, Any]:
    """Against the floor, and against PEFT's LoRA of rank 32, which is as many ranks as a token uses."""
    figures: dict[str, Any] = {}
    for shape, works in WORKS.items():
        base = base_model(shape)
        rows = {work: figures.setdefault(f"{shape}, {work}", {"floor": floor_ms(base, work)}) for work in works}
        with adapted(base) as model:
            for work, row in rows.items():
                row["AdaFuse"] = measure(model, work)
                row["kernels"] = profile(stepper(model, work))
            set_fused_training(model, False)
            for work, row in rows.items():
                row["plain"] = measure(model, work, fused=False, repeats=1)
        del model
        with _with_liger(base), adapted(base, baselines.lora_config(32)) as model:
            for work, row in rows.items():
                row["LoRA + Liger"] = measure(model, work, fused=False, repeats=3)
        del base, model
    return figures


def many_experts() -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for shape in ("Qwen3-1.7B", "Qwen3-8B"):
        base = base_model(shape)
        for count in (8, 64):
            with adapted(base, num_experts=count) as model:
                figures.setdefault(shape, {})[count] = measure(model, LONG, repeats=3)
            del model
        figures[shape]["64 over 8"] = figures[shape][64]["ms"] / figures[shape][8]["ms"]
    return figures


def nf4() -> dict[str, Any]:
    base, figures = base_model("Qwen3-8B"), {}
    for kind in ("bf16", "NF4"):
        with adapted(base if kind == "bf16" else quantized.quantize_blocks(base, quantized.in_nf4)) as model:
            figures[kind] = {str(work): measure(model, work, repeats=3) for work in WORKS["Qwen3-8B"]}
        del model
    ratios = {work: own["ms"] / figures["bf16"][work]["ms"] for work, own in figures["NF4"].items()}
    return figures | {"over bf16": ratios}


def first_step() -> dict[str, Any]:
    """Seconds, on the Qwen3-8B shape, in a new process with no compiled kernels on disk."""
    with processes.no_compiled_kernels():
        return processes.run_in_turns({"seconds": (_first_step,)})


def sft(dtypes: Sequence[torch.dtype] = (torch.bfloat16, torch.float32)) -> dict[str, Any]:
    """`SFTTrainer` with its default settings on the Qwen3-1.7B shape, over rows of 32 to 1,024 tokens, mostly short."""
    from datasets import Dataset
    from peft import LoraConfig
    from serve import word_tokenizer
    from trl import SFTConfig, SFTTrainer

    draw, figures, tokenizer = random.Random(0), {}, word_tokenizer(500)
    lengths = [round(32 * 32 ** draw.random()) // (16 if TINY else 1) for _ in range(8 * (7 if TINY else 30))]
    data = Dataset.from_dict({"input_ids": [draw.choices(range(5, 490), k=length) for length in lengths]})
    for dtype in dtypes:
        for name, kind in (("AdaFuse", AdaFuseConfig), ("LoRA", LoraConfig)):
            ends = (clock := Clock()).ends
            with tempfile.TemporaryDirectory() as folder:
                settings = SFTConfig(folder, num_train_epochs=1, **QUIET)
                config = kind(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
                options = {"processing_class": tokenizer, "peft_config": config, "callbacks": [clock]}
                (
                    trainer := SFTTrainer(base_model("Qwen3-1.7B").to(dtype), settings, train_dataset=data, **options)
                ).train()
            _require_fused(trainer.model, name == "AdaFuse")
            times = 1e3 * numpy.diff(ends[4:])
            figures.setdefault(str(dtype), {})[name] = {"mean": times.mean(), "median": numpy.median(times)}
    return figures


def grpo() -> dict[str, Any]:
    """Seconds for a step of `GRPOTrainer` on the Qwen3-1.7B shape: 8 prompts of 128 tokens, 8 answers of 256 each."""
    from datasets import Dataset
    from serve import word_tokenizer, words
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(ids[0] % 2) for ids in completion_ids]

    def timed(**arguments: Any) -> Any:
        rollouts.append(harness.seconds(lambda: outputs.append(generate(**arguments))))
        return outputs.pop()

    rows, prompt, new, count = (4, 4, 4, 3) if TINY else (64, 128, 256, 6)
    data = Dataset.from_dict({"prompt": [" ".join(words(prompt)) for _ in range(64)]})
    base, clock, rollouts, outputs = base_model("Qwen3-1.7B"), Clock(), list[float](), list[Any]()
    tokenizer = word_tokenizer(base.config.vocab_size)
    tokenizer.pad_token = tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": rows, "num_generations": min(8, rows), "max_completion_length": new}
        settings = GRPOConfig(folder, max_steps=count, logging_steps=count, **sizes, **QUIET)
        options = {"processing_class": tokenizer, "callbacks": [clock]}
        config = AdaFuseConfig(r=16, init_weights=False, task_type="CAUSAL_LM")
        trainer = GRPOTrainer(base, reward, settings, data, peft_config=config, **options)
        generate, trainer.model.generate = trainer.model.generate, timed
        trainer.train()
    _require_fused(trainer.model, True)
    harness.require(trainer.model, "graph")
    figures = {"step": statistics.median(numpy.diff(clock.ends)[1:]), "rollout": statistics.median(rollouts[2:])}
    return figures | {"routes that would have flipped": trainer.state.log_history[0]["route_flips"]}


def stepper(model: Any, work: Work) -> Callable[[], None]:
    model.train()
    model.gradient_checkpointing_enable() if work.checkpoints else model.gradient_checkpointing_disable()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)
    ids = torch.randint(5, model.config.vocab_size, work[:2], device=DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(model: Any, work: Work, fused: bool = True, repeats: int = 5) -> dict[str, float]:
    harness.free_memory()
    (step := stepper(model, work))()
    if not TINY:
        torch.cuda.reset_peak_memory_stats()
    figures = {"ms": median_ms(step, repeats), "peak GB": torch.cuda.max_memory_allocated() / 1e9}
    _require_fused(model, fused)
    return figures


def profile(step: Callable[[], None]) -> dict[str, float]:
    return harness.kernel_ms(lambda start: (start(), step()))


@torch.no_grad()
def floor_ms(base: Any, work: Work) -> float:
    """The base's products alone: forward, for the input's gradient, and with checkpoints the blocks' forward again."""
    weights = [module.weight for module in base.modules() if isinstance(module, torch.nn.Linear)]
    random_rows = functools.cache(
        lambda size: torch.randn(work.rows * work.length, size, device=DEVICE, dtype=base.dtype)
    )

    def products() -> None:
        for weight in [*weights, *weights[:-1] * work.checkpoints]:
            random_rows(weight.shape[1]) @ weight.T
        for weight in weights:
            random_rows(len(weight)) @ weight

    return median_ms(products, 3)


@contextlib.contextmanager
def _with_liger(base: Any) -> Iterator[Any]:
    if not TINY:
        from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

        with mock.patch.dict(vars(sys.modules[type(base).__module__])):  # it also replaces the classes for later models
            _apply_liger_kernel_to_instance(base)
            yield base
    else:
        yield base


@contextlib.contextmanager
def _first_step() -> processes.Measure:
    with adapted(base_model("Qwen3-8B")) as model:
        yield functools.partial(harness.seconds, stepper(model, LONG))


def _require_fused(model: Any, fused: bool) -> None:
    if fused and not TINY and not ((report := last_training_pass(model)) and report.blocks):
        raise RuntimeError(f"The wrong path ran: {report}")


if __name__ == "__main__":
    sections = (steps, many_experts, nf4, first_step, sft, grpo)
    harness.run_sections(__doc__, {section.__name__: section for section in sections}, "train.json")
