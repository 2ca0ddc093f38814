"""Experts as two dense products with a mask between them: the form for training and prefill."""

import torch
from torch import Tensor
from torch.nn import functional


def add_masked_experts(
    y: Tensor, x: Tensor, a: Tensor, b: Tensor, gates: Tensor, scale: float, gelu: bool = False
) -> Tensor:
    """Return `y + scale * sum_e gates[e] * x @ a[e].T @ b[e]`, computed in `y`'s dtype.

    Args:
        y: `[..., out]`, with `rows * tokens` vectors however they are shaped.
        x: `[..., in]`.
        a: `[experts, rank, in]`.
        b: `[experts, rank, out]`.
        gates: `[rows or 1, tokens or 1, experts]`, zero where a token doesn't use an expert.
        gelu: Apply GELU between the two products.
    """
    hidden = down_projection(x.to(y.dtype), a)
    return add_up_projection(y, mask_experts(functional.gelu(hidden) if gelu else hidden, gates), b, scale)


def down_projection(x: Tensor, a: Tensor) -> Tensor:
    """Every expert's `x @ a[e].T`, side by side: `[..., experts * rank]`."""
    return functional.linear(x, a.flatten(0, 1).to(x.dtype))


def mask_experts(hidden: Tensor, gates: Tensor) -> Tensor:
    """Weight each expert's part of `hidden`, giving `[rows * tokens, experts * rank]`. It may overwrite `hidden`."""
    rows, _, experts = gates.shape
    width = hidden.shape[-1]
    by_expert, gates = hidden.view(rows, -1, experts, width // experts), gates.to(hidden.device).unsqueeze(-1)
    masked = (by_expert * gates).to(hidden.dtype) if torch.is_grad_enabled() else by_expert.mul_(gates)
    return masked.view(-1, width)


def add_up_projection(y: Tensor, hidden: Tensor, b: Tensor, scale: float, overwrite: bool = False) -> Tensor:
    """`y + scale * hidden @ b`, with the experts of `b` stacked. `overwrite` allows it to save a copy of `y`."""
    flat, b = y.reshape(-1, y.shape[-1]), b.flatten(0, 1).to(y.dtype)
    if overwrite and hidden.dtype == y.dtype:
        return flat.addmm_(hidden, b, alpha=scale).view(y.shape)
    total = torch.addmm(flat, hidden, b, alpha=scale)
    return total.view(y.shape).to(y.dtype)  # autocast may have narrowed it
