"""What the vLLM plug-in's layers cost over the bare linears, in a CUDA graph. It needs no vLLM.

The layers are those of Llama2-7B's blocks, joined as vLLM joins them, with 8 experts of rank 16 on each part and Top-2.
The router runs once for all the blocks here, so it weighs more than in a model of 32.
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from harness import DEVICE, TINY, run_sections, seconds
from torch import Tensor
from torch.nn import functional

from peft_adafuse.routing.router import Router
from peft_adafuse.vllm.layer import Banks, JoinedExperts, Routing, why_no_kernels

HIDDEN, INNER, BLOCKS = (64, 128, 1) if TINY else (4096, 11008, 8)
JOINED = [(HIDDEN, [HIDDEN] * 3), (HIDDEN, [HIDDEN]), (HIDDEN, [INNER] * 2), (INNER, [HIDDEN])]
TOKENS, RANK, REPLAYS = (1, 32) if TINY else (1, 32, 256, 2048), 16, 4
random = functools.partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)


def forward(x: dict[int, Tensor], weights: list[Tensor], experts: Any, routing: Any, own_product: bool) -> None:
    if routing is not None and routing.router is not None:
        routing.decide(x[HIDDEN])
    for index, weight in enumerate(weights):
        inputs = x[weight.shape[1]]
        if routing is None:
            functional.linear(inputs, weight)
        elif own_product:
            experts[index].add(inputs, functional.linear(inputs, weight), routing)
        else:
            experts[index].linear(inputs, weight, None, routing)


def captured(work: Callable[[], None]) -> Callable[[], None]:
    work()
    if TINY:
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


@torch.no_grad()
def measure(count: int, own_product: bool = False, kernels: bool = True) -> dict[str, Any]:
    """`count` is the number of experts; one stands for a pinned mix. Bare and adapted runs take turns."""
    if kernels and not TINY and (reason := why_no_kernels(DEVICE, torch.bfloat16)):
        raise RuntimeError(f"The kernels can't run: {reason}")
    torch.manual_seed(0)
    routing = Routing(Router(HIDDEN, count, 2) if count > 1 else None, DEVICE, torch.bfloat16, kernels and not TINY)
    weights, experts = [], []
    for inputs, sizes in JOINED * BLOCKS:
        weights.append(random(sum(sizes), inputs) * 0.02)
        parts = [Banks(random(count, RANK, inputs), random(count, RANK, size), [RANK] * count) for size in sizes]
        experts.append(JoinedExperts("layer", parts, routing))
    figures = {}
    for tokens in TOKENS:
        x = {size: random(tokens, size) for size in (HIDDEN, INNER)}
        runs = [captured(functools.partial(forward, x, weights, experts, one, own_product)) for one in (None, routing)]
        times = [[seconds(lambda run=run: [run() for _ in range(REPLAYS)]) for run in runs] for _ in range(5)]
        bare, adapted = (1e6 * statistics.median(column) / REPLAYS / BLOCKS for column in zip(*times, strict=True))
        figures[f"{tokens} tokens"] = {"bare us a block": bare, "adapted us a block": adapted, "ratio": adapted / bare}
    return figures


SECTIONS = {
    "routed": lambda: measure(8),
    "pinned": lambda: measure(1),
    "own_product": lambda: measure(8, own_product=True),  # the form for a quantized base, here on a bf16 one
    "pytorch": lambda: measure(8, kernels=False),
}

if __name__ == "__main__":
    run_sections(__doc__, SECTIONS, "vllm_layer.json")
