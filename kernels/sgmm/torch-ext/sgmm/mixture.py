"""Launches csrc/mixture_up.cu and csrc/mixture_down.cu."""

from __future__ import annotations

from torch import Tensor

from . import driver
from .operands import address, aligned, ceil_div, is_bf16, structure

_Args = structure("x gain logits gate_up down shared hidden y", "", "eps offset")
_ROWS = 4


def mixture(
    x: Tensor,
    logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    norm: tuple[Tensor, float, int],
    top_k: int,
    normalised: bool,
    shared: Tensor | None = None,
    chained: bool = False,
) -> Tensor:
    """`x` plus a base model's own mixture of SiLU-gated MLPs. Each token reads its experts' weights, so few should.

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
    if not aligned([x, gate_up, down, norm[0]]) or not 1 <= top_k <= min(32, experts):
        raise ValueError(f"Can't mix {top_k} of {experts} experts of the sizes {hidden} and {inner}.")
    between, y = x.new_empty(tokens, top_k, inner), x.new_empty(tokens, hidden)
    args = _Args(
        address(x, x, [tokens, hidden]),
        address(norm[0], x, [hidden]),
        address(logits, x, [tokens, experts + (shared is not None)]),
        address(gate_up, x, [experts, 2 * inner, hidden]),
        address(down, x, down.shape),
        address(shared, x, x.shape),
        *(between.data_ptr(), y.data_ptr(), *norm[1:]),
    )
    macros = {"IS_BF16": is_bf16(x), "HIDDEN": hidden, "INNER": inner, "EXPERTS": experts, "TOP_K": top_k}
    macros |= {"NORMALISED": normalised, "SHARED": shared is not None, "ROWS": _ROWS}
    resident = 3 * driver.limits(x.device).multiprocessors
    turns = ceil_div(ceil_div(inner, 8) * top_k, resident)  # a token's blocks all start at once, and end together
    up, second = (driver.Kernel.of(name, name, 256, 0, **macros) for name in ("mixture_up", "mixture_down"))
    driver.launch(up, (ceil_div(inner, 8 * turns), top_k, tokens), args, x.device, chained)
    driver.launch(second, (hidden // _ROWS, tokens, 1), args, x.device, True)
    return y
