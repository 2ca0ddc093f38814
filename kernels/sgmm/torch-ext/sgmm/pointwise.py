"""Launches what a training pass does token by token: csrc/glu_grad.cu, csrc/rotate.cu and csrc/entropy.cu."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import driver
from .operands import GATES, TYPE_NAMES, address, aligned, ceil_div, is_bf16, row_address, structure

_GluArgs = structure("a b grad grads", "size pitch")
_Heads = structure("x gain grad y", "count pitch grad_pitch grad_head_pitch")
_RotateArgs = structure("angles", "tokens", "eps offset", first=[("heads", _Heads * 2)])
_EntropyArgs = structure("logits labels losses", "size", "factor cap")


def glu_grad(a: Tensor, b: Tensor, grad: Tensor, activation: str) -> Tensor:
    """The gradients of both inputs of `activation(a) * b`, side by side."""
    tokens, size = a.shape
    if (b.shape, b.stride()) != (a.shape, a.stride()):
        raise ValueError(f"Expected two matrices that are laid out alike; got {a.shape} and {b.shape}.")
    grads, threads = a.new_empty(tokens, 2 * size), min(128, 32 * ceil_div(size, 256))
    args = _GluArgs(
        row_address(a, a), row_address(b, a), address(grad, a, a.shape), grads.data_ptr(), size, a.stride(0)
    )
    macros = {"IS_BF16": is_bf16(a), "GLU": GATES[activation], "ALIGNED": aligned([a, b, grad])}
    kernel = driver.Kernel.of("glu_grad", "glu_grad", threads, 0, **macros)
    driver.launch(kernel, (tokens, ceil_div(size, 8 * threads), 1), args, a.device)
    return grads


def rotate_heads(
    parts: Sequence[Tensor],
    dim: int,
    angles: Tensor | None,
    head_norm: tuple[Tensor, Tensor, float, int] | None = None,
    grads: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """Each head's RMS norm, and then the rotary embedding. Gives `[tokens, heads, dim]` for each part.

    Args:
        parts: The queries, and the keys if there are any, each `[tokens, heads * dim]`.
        angles: fp32 `[tokens, 2, pairs]`: the cosines and the sines of the pairs of dimensions that turn.
        head_norm: The gains for the queries and for the keys, the epsilon, and what is added to the gains.
        grads: Of the results. With them, the gradients of `parts` are returned instead.
    """
    like, turning = parts[0], 0 if angles is None else angles.shape[2]
    *gains, eps, offset = head_norm or (None, None, 0.0, 0)
    kind = like.dtype if gains[0] is None else gains[0].dtype
    outputs, heads = [x.new_empty(len(x), x.shape[1] // dim, dim) for x in parts], []
    for x, gain, grad, y in zip(parts, gains, grads or (None, None), outputs):
        if x.shape[1] % dim or (grad is not None and (grad.shape, grad.dtype, grad.stride(2)) != (y.shape, y.dtype, 1)):
            raise ValueError(f"Expected whole heads of {dim} adjacent values; got {x.shape}.")
        source, strides = (None, (0, 0)) if grad is None else (grad.data_ptr(), grad.stride()[:2])
        addresses = row_address(x, like), address(gain, like, [dim], kind), source, y.data_ptr()
        heads.append((*addresses, y.shape[1], x.stride(0), *strides))
    args = _RotateArgs(
        tuple(heads), address(angles, like, [len(like), 2, turning], torch.float32), len(like), eps, offset
    )
    in_octets = turning % 8 == dim % 16 == 0 and aligned([*parts, *gains, *(grads or ())])
    macros = {"IS_BF16": is_bf16(like), "DIM": dim, "ROTARY": 2 * turning, "HEAD_NORM": head_norm is not None}
    options = {"GAIN": TYPE_NAMES[kind], "GRAD": grads is not None, "ALIGNED": in_octets}
    lanes = 1 << (ceil_div(turning, 8) + ceil_div(dim // 2 - turning, 8) - 1).bit_length()
    blocks = ceil_div(len(like) * sum(y.shape[1] for y in outputs), 256 // lanes)
    driver.launch(
        driver.Kernel.of("rotate", "rotate_heads", 256, 0, **macros, **options), (blocks, 1, 1), args, like.device
    )
    return outputs


def cross_entropy(logits: Tensor, labels: Tensor, factor: float = 1.0, cap: float | None = None) -> Tensor:
    """Each row's loss, in fp32. `logits` is overwritten with the gradient of that loss.

    Args:
        labels: int64, each a column of `logits`. The caller must have checked that.
        cap: The scores are `cap * tanh(factor * logits / cap)`, and without it `factor * logits`.
    """
    (rows, size), losses = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    addresses = address(logits, logits, logits.shape), address(labels, logits, [rows], torch.int64), losses.data_ptr()
    macros = {"IS_BF16": is_bf16(logits), "CAPPED": bool(cap), "ALIGNED": aligned([logits])}
    kernel = driver.Kernel.of("entropy", "cross_entropy", min(1024, 32 * ceil_div(size, 1024)), 0, **macros)
    driver.launch(kernel, (rows, 1, 1), _EntropyArgs(*addresses, size, factor, cap or 0.0), logits.device)
    return losses
