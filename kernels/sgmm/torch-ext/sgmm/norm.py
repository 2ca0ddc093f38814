"""Launches csrc/norm.cu."""

from __future__ import annotations

from torch import Tensor

from . import driver
from .operands import address, aligned, ceil_div, is_bf16, row_address, structure

_Args = structure("x gain residual scalar y", "pitch y_pitch", "eps offset factor")


def rms_norm(
    x: Tensor,
    gain: Tensor,
    eps: float,
    offset: int = 0,
    *,
    factor: float = 1.0,
    residual: Tensor | None = None,
    scalar: Tensor | None = None,
    in_place: bool = False,
    chained: bool = False,
) -> Tensor:
    """`scalar * (residual + factor * rms_norm(x) * (offset + gain))`, for a matrix `x` whose rows may lie apart."""
    rows, features = x.shape
    y = x if in_place else x.new_empty(rows, features)
    addresses = (
        row_address(x, x),
        address(gain, x, [features]),
        address(residual, x, x.shape),
        address(scalar, x, [1]),
    )
    args = _Args(*addresses, y.data_ptr(), x.stride(0), y.stride(0), eps, offset, factor)
    macros = {"IS_BF16": is_bf16(x), "FEATURES": features, "ALIGNED": aligned([x, gain, residual])}
    threads = min(256, 32 * ceil_div(features, 256))
    driver.launch(driver.Kernel.of("norm", "rms_norm", threads, 0, **macros), (rows, 1, 1), args, x.device, chained)
    return y
