"""Launches csrc/merge.cu."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import driver
from .operands import TYPE_NAMES, Layer, address, aligned, ceil_div, is_bf16, structure

_Segment = structure("source target left right ranks", "rank rows columns first_tile", "scale")
_Args = structure("segments ids weights old_ids old_weights", "count")

THREADS = 256
TILE_ROWS = 512
STAGES = 3  # deeper queues were slower; a second block streams while the first loads its experts
BLOCKS_PER_SM = 2


class SegmentTable:
    """Describes one merge of many layers, in device memory. It holds their addresses, and keeps them alive.

    Args:
        layers: Each with a weight and banks. For a weight stored as `[in, out]`, swap `a` and `b`.
        targets: Where each merged weight goes; the layer's own weight to merge in place.
        width: The places of the routes that will be merged.
        subtract: Whether each merge also takes an earlier route out.
    """

    def __init__(self, layers: Sequence[Layer], targets: Sequence[Tensor], width: int, subtract: bool) -> None:
        self.width, self.subtract, self.count = width, subtract, len(layers)
        self.layers, self.targets = layers, targets
        banks = [(la.a, la.b) for la in layers if isinstance(la.a, Tensor) and isinstance(la.b, Tensor)]
        if not layers or len(banks) != len(layers) or any(layer.weight is None for layer in layers):
            raise ValueError("sgmm_merge takes one or more layers, each with a weight and two unquantized banks.")
        like, first, max_rank = targets[0], banks[0][0], max(a.shape[1] for a, _ in banks)
        experts = len(first)
        if len(targets) != len(layers):
            raise ValueError(f"Each layer needs one target; got {len(layers)} layers and {len(targets)} targets.")
        tile_rows, shared_bytes = _fit((1 + subtract) * width * max_rank, driver.limits(like.device))

        segments = (_Segment * len(layers))()
        self.tiles = 0
        for i, (layer, target, (a, b)) in enumerate(zip(layers, targets, banks)):
            (rows, columns), rank = target.shape, a.shape[1]
            segments[i] = _Segment(
                address(layer.weight, like, [rows, columns]),
                address(target, like, [rows, columns]),
                address(b, like, [experts, rank, rows], first.dtype),
                address(a, like, [experts, rank, columns], first.dtype),
                address(layer.ranks, like, [experts], torch.int32),
                *(rank, rows, columns, self.tiles, layer.scale),
            )
            self.tiles += ceil_div(rows, tile_rows) * ceil_div(columns, 2 * THREADS)
        self.segments = torch.frombuffer(bytearray(segments), dtype=torch.uint8).to(like.device)
        self.kernel = driver.Kernel.of(
            "merge",
            "sgmm_merge",
            THREADS,
            shared_bytes,
            IS_BF16=is_bf16(like),
            BANK=TYPE_NAMES[first.dtype],
            EXPERTS=experts,
            RANK=max_rank,
            WIDTH=width,
            SUBTRACT=subtract,
            ALIGNED=aligned([*targets, *(part for layer in layers for part in (layer.weight, layer.a, layer.b))]),
            TILE_ROWS=tile_rows,
            STAGES=STAGES,
            BLOCKS_PER_SM=BLOCKS_PER_SM,
        )


def sgmm_merge(table: SegmentTable, route: tuple[Tensor, Tensor], old: tuple[Tensor, Tensor] | None = None) -> None:
    """In one launch, set every target to its layer's weight plus the experts of `route`, minus those of `old`.

    A route is int32 ids and fp32 weights, `[width]`.
    """
    if table.subtract != (old is not None):
        raise ValueError("`old` goes with a table that was made with `subtract`, and only with that.")
    like, shape = table.segments, [table.width]
    args = _Args(like.data_ptr(), count=table.count)
    args.ids, args.weights = address(route[0], like, shape, torch.int32), address(route[1], like, shape, torch.float32)
    if old is not None:
        args.old_ids = address(old[0], like, shape, torch.int32)
        args.old_weights = address(old[1], like, shape, torch.float32)
    driver.launch(table.kernel, (table.tiles, 1, 1), args, like.device)


def _fit(terms: int, limits: driver.Limits) -> tuple[int, int]:
    """The tallest tile for which several blocks fit a multiprocessor, or else the lowest; and the size of `Shared`."""
    rows, fixed, padded = TILE_ROWS, STAGES * THREADS * 32 + 128, ceil_div(terms, 16) * 16
    while (size := fixed + padded * (2 * rows + 24)) > (
        limits.shared_bytes + 1024
    ) // BLOCKS_PER_SM - 1024 and rows > 8:
        rows //= 2
    if size > limits.shared_bytes:
        most = (limits.shared_bytes - fixed) // (2 * rows + 24) // 16 * 16
        raise ValueError(f"A merge on this GPU can add up {most} ranks in all, and this one needs {terms}.")
    return rows, size
