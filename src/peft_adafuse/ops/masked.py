"""Experts as two dense products with a mask between them: the form for training and prefill."""

import torch
from torch import Tensor
from torch.nn import functional


def add_masked_experts(y: Tensor, x: Tensor, a: Tensor, b: Tensor, gates: Tensor, scale: float) -> Tensor:
    """Return `y + scale * sum_e gates[e] * x @ a[e].T @ b[e]`, computed in `y`'s dtype.

    Args:
        y: `[..., out]`, with `rows * tokens` vectors however they are shaped.
        x: `[..., in]`.
        a: `[experts, rank, in]`.
        b: `[experts, rank, out]`.
        gates: `[rows or 1, tokens or 1, experts]`, zero where a token doesn't use an expert.
    """
    experts, rank, _ = a.shape
    hidden = functional.linear(x.to(y.dtype), a.flatten(0, 1).to(y.dtype))
    hidden = hidden.view(gates.shape[0], -1, experts, rank) * gates.to(y.device, hidden.dtype).unsqueeze(-1)
    flat = y.reshape(-1, y.shape[-1])
    return torch.addmm(flat, hidden.view(-1, experts * rank), b.flatten(0, 1).to(y.dtype), alpha=scale).view(y.shape)
