"""Launches csrc/norm.cu and csrc/norm_grad.cu."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import driver
from .operands import TYPE_NAMES, address, aligned, ceil_div, is_bf16, row_address, structure

_Args = structure("x gain residual scalar y", "pitch y_pitch", "eps offset factor")
_GradArgs = structure("x gain grad other x_grad", "pitch", "eps offset")


def rms_norm(
    x: Tensor,
    gain: Tensor,
    eps: float,
    offset: int = 0,
    *,
    factor: float = 1.0,
    residual: Tensor | None = None,
    scalar: Tensor | None = None,
    dtype: torch.dtype | None = None,
    in_place: bool = False,
    chained: bool = False,
) -> Tensor:
    """`scalar * (residual + factor * rms_norm(x) * (offset + gain))`, for a matrix `x` whose rows may lie apart.

    Args:
        dtype: The result's, if `x` is in fp32.
    """
    y = x if in_place else x.new_empty(x.shape, dtype=dtype)
    inputs = row_address(x, x), address(gain, x, x.shape[1:], gain.dtype), address(residual, y, x.shape)
    args = _Args(*inputs, address(scalar, y, [1]), y.data_ptr(), x.stride(0), y.stride(0), eps, offset, factor)
    driver.launch(_kernel("norm", "rms_norm", y, x, gain, residual), (len(x), 1, 1), args, x.device, chained)
    return y


def rms_norm_grad(x: Tensor, gain: Tensor, eps: float, offset: int, grad: Tensor, other: Tensor | None) -> Tensor:
    """The gradient of `x` for the gradient `grad` of its norm, plus `other`."""
    x_grad = x.new_empty(x.shape)
    inputs = row_address(x, x), address(gain, x, x.shape[1:], gain.dtype), address(grad, x, x.shape, grad.dtype)
    args = _GradArgs(*inputs, address(other, x, x.shape), x_grad.data_ptr(), x.stride(0), eps, offset)
    driver.launch(_kernel("norm_grad", "rms_norm_grad", grad, x, gain, other), (len(x), 1, 1), args, x.device)
    return x_grad


def _kernel(source: str, function: str, narrow: Tensor, x: Tensor, gain: Tensor, other: Tensor | None) -> Any:
    macros = {"IS_BF16": is_bf16(narrow), "FEATURES": x.shape[1], "ALIGNED": aligned([narrow, x, gain, other])}
    types = {"INPUT": TYPE_NAMES[x.dtype], "GAIN": TYPE_NAMES[gain.dtype]}
    return driver.Kernel.of(source, function, min(256, 32 * ceil_div(x.shape[1], 256)), 0, **macros, **types)
