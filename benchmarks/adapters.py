"""Pools, quantized and bottleneck experts, and `forward_each`, on the Llama2-7B shape."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import baselines
import harness
import torch
from harness import DEVICE, LONG, TINY, adapted, base_model, generator, median_ms, our_ms_per_token

from peft_adafuse import ExpertPool, forward_each, quantize_experts
from peft_adafuse.tuner.state import State, find_state

ROWS, PREFILL = (4, 16) if TINY else (32, 2048)
NAMES = [f"lora{row}" for row in range(ROWS)]


def make_resident(state: State, name: str) -> None:
    with state.lease(state.select(name)):
        pass


@contextlib.contextmanager
def pooled(base: Any, slots: int, **options: Any) -> Iterator[tuple[ExpertPool, str]]:
    """A full pool, and its LoRAs' folder. Equal values in different slots take as long as different ones."""
    with baselines.saved_loras(base, 1) as (folder,):
        pool = ExpertPool(base, {f"lora{slot}": folder for slot in range(slots)}, max_resident=slots, **options)
        state = find_state(pool)
        catalogue = state.residency.catalogue
        with mock.patch.object(catalogue, "fetch", return_value=catalogue.fetch(catalogue.entries()["lora0"])):
            for name in pool.versions:  # with one read for all
                make_resident(state, name)
        yield pool, folder


def pool() -> dict[str, Any]:
    """Tokens per second of whole calls, prompt included, with one row for each resident LoRA."""

    def speed(model: Any, repeats: int = 3, **options: Any) -> float:
        return 1e3 * ROWS * LONG / median_ms(functools.partial(generator(model, ROWS, **options), LONG), repeats)

    with pooled(base_model(), ROWS) as (model, folder):
        figures = {"one adapter": speed(model, experts=NAMES[0]), "one in each row": speed(model, experts=NAMES)}
        harness.require(model, "fused")
        generate = generator(baselines.under_many_names(folder, NAMES), ROWS, adapter_names=NAMES)
    four_tokens, one_token = median_ms(lambda: generate(4), 1), 1e3 * harness.seconds(lambda: generate(1))
    call_ms = one_token + (LONG - 1) * (four_tokens - one_token) / 3  # a whole call would take minutes
    return figures | {"PEFT's adapter_names, from 3 steps": 1e3 * ROWS * LONG / call_ms}


def prefill() -> dict[str, Any]:
    """Milliseconds, with 256 slots of rank 16 and one in use."""
    base = base_model()
    figures = {"base": median_ms(functools.partial(generator(base, prompt=PREFILL), 1))}
    with pooled(base, 8 * ROWS, max_rank=16) as (model, _):
        return figures | {"pool": median_ms(functools.partial(generator(model, prompt=PREFILL, experts=NAMES[3]), 1))}


def swap() -> dict[str, Any]:
    """Milliseconds to bring a LoRA from the host cache into the only slot, against one copy of as many bytes."""
    with pooled(base_model(), 1) as (model, folder):
        model.register(NAMES[1], folder)
        state = find_state(model)
        figures = {"swap": median_ms(lambda: [make_resident(state, name) for name in (NAMES[1], NAMES[0])], 9) / 2}
    size = sum(2 * 16 * (layer.in_features + layer.out_features) for layer in state.layers)
    host, target = (
        torch.empty(size, dtype=torch.uint8, pin_memory=not TINY),
        torch.empty(size, dtype=torch.uint8, device=DEVICE),
    )
    return figures | {"pinned copy": median_ms(lambda: target.copy_(host, non_blocking=True), 9), "MB": size / 1e6}


def quantized() -> dict[str, Any]:
    """Milliseconds per token at batch 1, and the banks' megabytes."""
    figures = {}
    with adapted(base_model()) as model:
        for bits in (32, 8, 4):
            if bits < 32:
                quantize_experts(model, bits)
            size = sum(tensor.nbytes for name, tensor in model.state_dict().items() if ".adafuse_" in name)
            figures[f"{bits} bits"] = {"ms/token": our_ms_per_token(model), "MB": size / 1e6}
    return figures


def bottlenecks() -> dict[str, Any]:
    """Milliseconds per token at batch 1, with 8 experts of width 64."""
    base = base_model()
    with harness.bare_in_our_loop(base) as model, baselines.generic_graph(model):
        figures = {"base, generic graph": our_ms_per_token(model, fused=False, repeats=3)}
    for kind in ("houlsby", "pfeiffer", "parallel"):
        with adapted(base, expert_type=kind, r=64) as model:
            figures[kind] = our_ms_per_token(model, fused=False, repeats=3)
    return figures


def each() -> dict[str, Any]:
    """Milliseconds for one row under five experts, with the upper half of the blocks adapted."""
    base, routes = base_model(), list("01234")
    depth, inputs = base.config.num_hidden_layers, {"input_ids": torch.randint(5, 500, (1, PREFILL), device=DEVICE)}
    with adapted(base, layers_to_transform=range(depth // 2, depth)) as model, torch.no_grad():
        ways = {
            "five calls": lambda: [model(**inputs, experts=route, use_cache=False) for route in routes],
            "forward_each": lambda: forward_each(model, inputs, routes),
        }
        equal = all(torch.equal(a.logits, b.logits) for a, b in zip(*(way() for way in ways.values()), strict=True))
        return {name: median_ms(way) for name, way in ways.items()} | {"equal": equal}


if __name__ == "__main__":
    sections = (pool, prefill, swap, quantized, bottlenecks, each)
    harness.run_sections(__doc__, {section.__name__: section for section in sections}, "adapters.json")
