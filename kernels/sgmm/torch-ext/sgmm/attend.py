"""Launches csrc/attend.cu."""

import torch
from torch import Tensor

from . import driver
from .operands import COUNTERS, address, ceil_div, is_bf16, structure

_Args = structure(
    "qkv keys values mask length positions frequency query_gain key_gain out partials counters",
    "capacity window",
    "scale rotary_scale eps",
)

SPLIT_KEYS = 512
"""A stretch shorter than this isn't worth the extra trip through memory that joining the splits takes."""
MAX_SPLITS = 32
_FIRST_COUNTER = 2  # sgmm_linear uses those before


def attend(
    qkv: Tensor,
    cache: tuple[Tensor, Tensor],
    mask: Tensor,
    length: Tensor,
    positions: Tensor,
    counters: Tensor,
    *,
    rotary: tuple[Tensor, float],
    scale: float,
    window: int | None = None,
    head_norm: tuple[Tensor, Tensor, float] | None = None,
    chained: bool = False,
) -> Tensor:
    """Rotate one new token a row, write it to slot `length` of the cache, and attend to the slots up to there.

    Args:
        qkv: `[rows, (query_heads + 2 * key_heads) * dim]`; `dim` is a multiple of 8, at most 256.
        cache: Keys and values, `[rows, key_heads, capacity, dim]`.
        mask: bool `[rows, capacity]`; false on padding.
        length: An int64 scalar below `capacity`.
        positions: int64 `[rows]`.
        rotary: fp32 inverse frequencies `[dim / 2]`, and the factor on their sines and cosines.
        window: How many slots a token sees, its own included.
        head_norm: The gains of an RMS norm on each query and key head, and its epsilon.

    Returns:
        `[rows, query_heads * dim]`.
    """
    rows, key_heads, capacity, dim = cache[0].shape
    query_heads = qkv.shape[1] // dim - 2 * key_heads
    if dim % 8 or dim > 256 or query_heads < 1 or query_heads % key_heads:
        raise ValueError(f"Can't attend with {query_heads} query heads and {key_heads} key heads of size {dim}.")
    heads = max(n for n in range(1, 9) if query_heads // key_heads % n == 0)
    blocks, multiprocessors = query_heads // heads, driver.limits(qkv.device).multiprocessors
    splits = max(1, min(MAX_SPLITS, min(2 * multiprocessors, COUNTERS - _FIRST_COUNTER) // (rows * blocks)))
    warps, stages = (4, 3) if rows * blocks <= 2 * multiprocessors else (2, 2)  # many small blocks overlap better
    tile_bytes = 32 * (ceil_div(dim, 64) * 128 + 40)
    other_bytes = 2 * (heads + 3) * dim + 8 * (warps + 1) * heads + 32
    stages = max(
        1, min(stages, (driver.limits(qkv.device).shared_bytes // 2 - 512 - other_bytes) // (warps * tile_bytes))
    )

    out = qkv.new_empty(rows, query_heads * dim)
    partials = qkv.new_empty(rows, query_heads, splits, dim + 2, dtype=torch.float32)
    query_gain, key_gain, eps = head_norm or (None, None, 0.0)
    args = _Args(
        address(qkv, qkv, [rows, (query_heads + 2 * key_heads) * dim]),
        *(address(tensor, qkv, cache[0].shape) for tensor in cache),
        address(mask, qkv, [rows, capacity], torch.bool),
        address(length, qkv, [], torch.int64),
        address(positions, qkv, [rows], torch.int64),
        address(rotary[0], qkv, [dim // 2], torch.float32),
        *(address(gain, qkv, [dim]) for gain in (query_gain, key_gain)),
        out.data_ptr(),
        partials.data_ptr(),
        address(counters[_FIRST_COUNTER:], qkv, [COUNTERS - _FIRST_COUNTER], torch.int32),
        *(capacity, min(window or capacity, capacity), scale, rotary[1], eps),
    )
    kernel = driver.Kernel.of(
        "attend",
        "attend",
        32 * warps,
        warps * stages * tile_bytes + other_bytes,
        IS_BF16=is_bf16(qkv),
        DIM=dim,
        QUERY_HEADS=query_heads,
        KEY_HEADS=key_heads,
        HEADS=heads,
        HEAD_NORM=head_norm is not None,
        SPLITS=splits,
        SPLIT_KEYS=SPLIT_KEYS,
        STAGES=stages,
    )
    driver.launch(kernel, (blocks, rows, splits), args, qkv.device, chained)
    return out
