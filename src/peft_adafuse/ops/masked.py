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
    hidden = down_projection(as_rows(x, y.dtype), a.flatten(0, 1))
    hidden = mask_experts(functional.gelu(hidden) if gelu else hidden, gates)
    return add_up_projection(y, hidden, b.flatten(0, 1), scale)


def as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`[rows * tokens, features]`."""
    return _cast(x, dtype).reshape(-1, x.shape[-1])


def down_projection(x: Tensor, a: Tensor) -> Tensor:
    """`x @ a.T`, with the experts of `a` stacked: `[rows * tokens, experts * rank]`."""
    return functional.linear(x, _cast(a, x.dtype))


def mask_experts(hidden: Tensor, gates: Tensor) -> Tensor:
    """Weight each expert's part of `hidden`. It may overwrite `hidden`."""
    rows, _, experts = gates.shape
    width = hidden.shape[-1]
    by_expert, gates = hidden.view(rows, -1, experts, width // experts), gates.to(hidden.device).unsqueeze(-1)
    if torch.is_grad_enabled():
        return (by_expert * gates).to(hidden.dtype).view(-1, width)
    by_expert.mul_(gates)
    return hidden


def _is_read_only(y: Tensor) -> bool:
    """gptqmodel's AWQ layers make their output in inference mode."""
    return not torch.compiler.is_compiling() and y.is_inference() and not torch.is_inference_mode_enabled()


def add_up_projection(y: Tensor, hidden: Tensor, b: Tensor, scale: float, overwrite: bool = False) -> Tensor:
    """`y + scale * hidden @ b`, with the experts of `b` stacked. `overwrite` allows it to save a copy of `y`."""
    flat, b = y.reshape(-1, y.shape[-1]), _cast(b, y.dtype)
    if overwrite and hidden.dtype == y.dtype and y.is_contiguous() and not _is_read_only(y):
        flat.addmm_(hidden, b, alpha=scale)
        return y
    total = torch.addmm(flat, hidden, b, alpha=scale)
    return _cast(total.view(y.shape), y.dtype)  # autocast may have narrowed it


def add_vectors(y: Tensor, bias: Tensor | None, gates: Tensor, vectors: dict[str, Tensor]) -> Tensor:
    """Apply the experts' `gains` and `biases`, each `[experts, out]`, to the output `y` of a base layer with `bias`."""
    total = rows = y.reshape(len(gates), -1, y.shape[-1])
    for kind, values in vectors.items():
        mixed = _cast(gates.to(values) @ values, y.dtype)
        if kind == "gains":
            total = torch.addcmul(total, rows if bias is None else rows - _cast(bias, y.dtype), mixed)
        else:
            total = total + mixed
    return _cast(total.view(y.shape), y.dtype)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A `to` that does nothing costs the host nearly as much as a small product."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
