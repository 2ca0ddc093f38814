"""Long prompts, crowded mixtures and small models, each against what bounds it. Random bf16 weights of real shapes."""

import functools
from typing import Any

import families
import harness
from engine import SAMPLED
from harness import LONG, PROMPT, TINY, adapted, base_model, generator, median_ms, ms_per_token, our_ms_per_token

PROMPTS = {"Qwen3-8B": (8192, 32768), "Qwen3.5-9B": (8192,), "Qwen3-30B-A3B": (8192,)}
ROWS = (2, 3) if TINY else (8, 32, 128)


def long_prompts() -> dict[str, Any]:
    """Milliseconds to the first token."""
    figures = {}
    for shape, lengths in PROMPTS.items():
        base = families.build(shape)
        figures |= {f"{shape}, {length:,}": first_token(base, length // (256 if TINY else 1)) for length in lengths}
        del base
        harness.free_memory()
    return figures


def crowded() -> dict[str, Any]:
    """Milliseconds for a step of the Qwen3-30B-A3B shape, by its rows."""
    with adapted(base := families.build("Qwen3-30B-A3B")) as model, harness.keeping_every_cache():
        times = {rows: our_ms_per_token(model, rows=rows, long=56, repeats=1) for rows in ROWS}
        floor = families.weight_bytes(base) / harness.copy_bandwidth()
    return {"ms": times, "floor": floor}


def sampled() -> dict[str, Any]:
    """Milliseconds for a step through `generate`. A lone row also has a repetition penalty when it is sampled."""
    figures = {}
    for shape, rows in (("Qwen3-0.6B", 1), ("Qwen3-8B", 32)):
        with adapted(base_model(shape)) as model:
            figures[shape] = greedy_and_sampled(model, rows)
    return figures


def first_token(base: Any, length: int) -> dict[str, Any]:
    figures = {"base": median_ms(functools.partial(generator(base, prompt=length), 1), 2)}
    with adapted(base) as model, harness.keeping_every_cache():
        work = functools.partial(generator(model, prompt=length), 1)
        figures |= {"AdaFuse": median_ms(work, 2), "kernels": harness.kernel_ms(lambda start: (start(), work()))}
        harness.require(model, "fused")
    return figures


def greedy_and_sampled(model: Any, rows: int) -> dict[str, float]:
    settings = SAMPLED | ({"repetition_penalty": 1.1} if rows == 1 else {})
    return {
        "greedy": our_ms_per_token(model, rows=rows, repeats=3),
        "sampled": ms_per_token(generator(model, rows, PROMPT, **settings), LONG, 3),
    }


if __name__ == "__main__":
    sections = (long_prompts, crowded, sampled)
    harness.run_sections(__doc__, {section.__name__: section for section in sections}, "floors.json")
