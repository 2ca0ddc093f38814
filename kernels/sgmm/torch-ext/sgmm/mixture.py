"""Launches the kernels for a base model's own mixture of experts: csrc/mixture_*.cu."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import driver
from .operands import COUNTERS, address, aligned, ceil_div, is_bf16, structure

_Args = structure(
    "x gain logits gate_up down shared hidden y normed outputs weights lists counts", "tokens", "eps offset"
)
_ROWS = 4
_FIRST_COUNTER = 2  # sgmm_linear uses those before
TILINGS = {16: (64, 2, 4), 32: (128, 4, 4), 64: (128, 4, 3)}
"""By the tokens of a tile: the weight's rows that a block takes, its warps, and its stages."""


def mixture(
    x: Tensor,
    logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    counters: Tensor,
    *,
    norm: tuple[Tensor, float, int],
    top_k: int,
    normalised: bool,
    shared: Tensor | None = None,
    chained: bool = False,
) -> Tensor:
    """`x` plus a base model's own mixture of SiLU-gated MLPs.

    Few tokens each read their own experts. Where they would meet, they are grouped by expert.

    Args:
        x: `[tokens, hidden]`, before the norm.
        logits: `[tokens, experts]`. With `shared` there is one more column, whose sigmoid is that one's weight.
        gate_up: `[experts, 2 * inner, hidden]`; both sizes are multiples of 8.
        down: `[experts, hidden, inner]`.
        norm: Its gain, its epsilon, and what is added to the gain.
        top_k: At most 32.
        normalised: Whether the chosen experts' probabilities are scaled to add up to 1.
        shared: The output of an expert that every token uses.
    """
    tokens, (experts, hidden, inner) = len(x), down.shape
    if (
        not aligned([x, gate_up, down, norm[0]])
        or not 1 <= top_k <= min(32, experts)
        or experts > COUNTERS - _FIRST_COUNTER
    ):
        raise ValueError(f"Can't mix {top_k} of {experts} experts of the sizes {hidden} and {inner}.")
    between, y = x.new_empty(tokens, top_k, inner), x.new_empty(tokens, hidden)
    args = _Args(
        address(x, x, [tokens, hidden]),
        address(norm[0], x, [hidden]),
        address(logits, x, [tokens, experts + (shared is not None)]),
        address(gate_up, x, [experts, 2 * inner, hidden]),
        address(down, x, down.shape),
        address(shared, x, x.shape),
        *(between.data_ptr(), y.data_ptr()),
        tokens=tokens,
        eps=norm[1],
        offset=norm[2],
    )
    macros = {"IS_BF16": is_bf16(x), "HIDDEN": hidden, "INNER": inner, "EXPERTS": experts, "TOP_K": top_k}
    macros |= {"NORMALISED": normalised, "SHARED": shared is not None, "ROWS": _ROWS}
    if tokens > 2 and 4 * tokens * top_k > experts:
        _grouped(x, args, macros, counters, chained)
        return y
    resident = 3 * driver.limits(x.device).multiprocessors
    turns = ceil_div(ceil_div(inner, 8) * top_k, resident)  # a token's blocks all start at once, and end together
    up, second = (driver.Kernel.of(name, name, 256, 0, **macros) for name in ("mixture_up", "mixture_down"))
    driver.launch(up, (ceil_div(inner, 8 * turns), top_k, tokens), args, x.device, chained)
    driver.launch(second, (hidden // _ROWS, tokens, 1), args, x.device, True)
    return y


def _grouped(x: Tensor, args: Any, macros: dict[str, Any], counters: Tensor, chained: bool) -> None:
    (tokens, hidden), experts, pairs = x.shape, macros["EXPERTS"], len(x) * macros["TOP_K"]
    normed, outputs = torch.empty_like(x), x.new_empty(pairs, hidden)
    weights, lists = x.new_empty(pairs, dtype=torch.float32), x.new_empty(experts, tokens, dtype=torch.int32)
    args.normed, args.outputs, args.weights, args.lists = map(Tensor.data_ptr, (normed, outputs, weights, lists))
    args.counts = address(counters[_FIRST_COUNTER:], x, [COUNTERS - _FIRST_COUNTER], torch.int32)
    by_token = [
        driver.Kernel.of(name, name, min(256, 32 * ceil_div(hidden, 256)), 0, **macros)
        for name in ("mixture_sort", "mixture_sum")
    ]
    driver.launch(by_token[0], (tokens, 1, 1), args, x.device, chained)

    tile = next((size for size in TILINGS if size >= min(tokens, 2 * pairs // experts)), max(TILINGS))
    columns, warps, stages = TILINGS[tile]
    tuning = {"TILE": tile, "COLUMNS": columns, "STAGES": stages}
    for up, rows in ((True, 2 * macros["INNER"]), (False, hidden)):
        sizes = 32 * warps, stages * (tile + columns) * 128
        kernel = driver.Kernel.of("mixture_grouped", "mixture_grouped", *sizes, **macros, **tuning, UP=up)
        driver.launch(kernel, (ceil_div(rows, columns), min(pairs, pairs // tile + experts), 1), args, x.device, True)
    driver.launch(by_token[1], (tokens, 1, 1), args, x.device, True)
