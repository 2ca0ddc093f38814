"""Launches csrc/shrink.cu and csrc/expand.cu, which add the experts to products that cuBLAS has done."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import driver
from .operands import TYPE_NAMES, Layer, Quantized, address, aligned, bank_addresses, ceil_div, is_bf16, structure

_Bank = structure("values scales ranks", "rank features")
_ShrinkArgs = structure("x ids weights order hidden", "width pairs rank", first=[("a", _Bank * 3)])
_ExpandArgs = structure(
    *("hidden listed pair_of residual y", "tokens outputs pairs rank listed_count"),
    first=[("b", _Bank * 3), ("base", ctypes.c_void_p * 3)],
    last=[("scales", ctypes.c_float * 3)],
)

WIDE_TILES_FROM = 384
"""From this many tokens on, tiles of 32 halve the reads of the banks. Below it, tiles of 16 make more warps."""


class Groups(NamedTuple):
    """A route, arranged for the two kernels. A pair is a token with one of its experts, as an index into `ids`.

    Attributes:
        order: int32 `[tiles, tile]`: the pairs sorted by expert, each expert's filled up with -1 to whole tiles.
        listed: int32 `[tiles of tokens, count]`: the experts that each tile of consecutive tokens uses, then -1.
        pair_of: int32 `[tiles of tokens, count, tile]`: each token's pair with a listed expert, or -1.
    """

    ids: Tensor
    weights: Tensor
    order: Tensor
    listed: Tensor
    pair_of: Tensor


def group_tokens(route: tuple[Tensor, Tensor], experts: int) -> Groups:
    """Every layer has the same route, so a step does this once. Its shapes don't depend on the route's values.

    Args:
        route: int32 ids and fp32 weights, `[tokens, width]`. A token's ids differ, but for -1 in unused places.
    """
    ids, (tokens, width) = route[0], route[0].shape
    tile = _tile(tokens)
    pairs = torch.arange(ceil_div(tokens, tile) * tile * width, dtype=torch.int32, device=ids.device)
    by_tile = functional.pad(ids, (0, 0, 0, -tokens % tile), value=-1).view(-1, tile * width)
    keys = (by_tile % (experts + 1)).long()  # unused places come last

    counts = keys.new_zeros(len(keys), experts + 1).scatter_add_(1, keys, torch.ones_like(keys))
    count = min(experts + 1, tile * width)
    entries = ((counts > 0).cumsum(1) - 1).gather(1, keys)
    listed = ids.new_full((len(keys), count), -1).scatter_(1, entries, by_tile)
    pair_of = ids.new_full((len(keys), count * tile), -1)
    pair_of.scatter_(1, entries * tile + pairs[: tile * width] // width, pairs.view(keys.shape))

    filling = -counts.sum(0) % tile
    sorted_keys, sorted_pairs = keys.flatten()[: tokens * width].sort(stable=True)
    order = ids.new_full(((len(pairs) // tile + min(experts, len(pairs))) * tile,), -1)
    order.scatter_(0, (filling.cumsum(0) - filling)[sorted_keys] + pairs[: tokens * width], sorted_pairs.int())
    return Groups(*route, order.view(-1, tile), listed, pair_of.view(len(keys), count, tile))


def sgmm_shrink(x: Tensor, layers: Sequence[Layer], groups: Groups, *, gelu: bool = False) -> Tensor:
    """`weight * A x` for one to three layers that share the input `x`, as `[layers, pairs, rank]` for `sgmm_expand`.

    Args:
        x: `[tokens, in]`.
        gelu: Apply GELU to each `A x`.
    """
    (tokens, width), (tiles, tile) = groups.ids.shape, groups.order.shape
    banks = [layer.a for layer in layers]
    rank = ceil_div(max(bank.shape[1] for bank in banks if bank is not None), 16) * 16
    hidden = x.new_empty(len(layers), tokens * width, rank)
    args = _ShrinkArgs(
        _describe(layers, banks, [x.shape[1]] * len(layers), x),
        address(x, x, [tokens, x.shape[1]]),
        address(groups.ids, x, [tokens, width], torch.int32),
        address(groups.weights, x, [tokens, width], torch.float32),
        address(groups.order, x, [tiles, tile], torch.int32),
        *(hidden.data_ptr(), width, tokens * width, rank),
    )
    macros = _macros(x, banks, tile, [x]) | {"GELU": gelu, "BATCH": 4 if tile == 16 else 2}
    kernel = driver.Kernel.of("shrink", "sgmm_shrink", 256, 0, **macros)
    driver.launch(kernel, (tiles, rank // 16, len(layers)), args, x.device)
    return hidden


def sgmm_expand(
    bases: Sequence[Tensor],
    layers: Sequence[Layer],
    shrunk: tuple[Tensor, Groups] | None,
    *,
    glu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """The layers' outputs side by side: `base + scale * sum_j B[ids_j] hidden_j`.

    Args:
        bases: The base layers' outputs, each `[tokens, out]`.
        shrunk: The result of `sgmm_shrink`, and the groups that it was given; `None` if no layer has experts.
        glu: Return `silu(first layer) * second layer`.
        residual: Added to the result. It can't go with `glu`.
    """
    like, sizes, banks = bases[0], [base.shape[1] for base in bases], [layer.b for layer in layers]
    if glu and (len(sizes) != 2 or sizes[0] != sizes[1] or residual is not None):
        raise ValueError(f"`glu` takes two layers of one size, and no residual; got {sizes}.")
    tokens, written, tile = len(like), sizes[:1] if glu else sizes, _tile(len(like))
    y = like.new_empty(tokens, sum(written))
    args = _ExpandArgs(
        b=_describe(layers, banks, sizes, like),
        base=tuple(address(base, like, [tokens, size]) for base, size in zip(bases, sizes, strict=True)),
        residual=address(residual, like, y.shape),
        y=y.data_ptr(),
        tokens=tokens,
        outputs=y.shape[1],
        scales=tuple(layer.scale for layer in layers),
    )
    if shrunk is not None:
        (hidden, groups), tiles = shrunk, ceil_div(tokens, tile)
        args.pairs, args.rank, args.listed_count = groups.ids.numel(), hidden.shape[2], groups.listed.shape[1]
        args.hidden = address(hidden, like, [len(layers), args.pairs, args.rank])
        args.listed = address(groups.listed, like, [tiles, args.listed_count], torch.int32)
        args.pair_of = address(groups.pair_of, like, [tiles, args.listed_count, tile], torch.int32)
    macros = _macros(like, banks, tile, [*bases, residual])
    batch = (2 if macros["BANK"] == "float" else 4) * 16 // tile
    kernel = driver.Kernel.of("expand", "sgmm_expand", 128, 0, **macros, GLU=glu, BATCH=batch, BLOCKS_PER_SM=3 - glu)
    driver.launch(kernel, (sum(ceil_div(size, 64) for size in written), ceil_div(tokens, 4 * tile), 1), args, y.device)
    return y


def _tile(tokens: int) -> int:
    return 16 if tokens < WIDE_TILES_FROM else 32


def _describe(
    layers: Sequence[Layer], banks: Sequence[Tensor | Quantized | None], sizes: Sequence[int], like: Tensor
) -> tuple[Any, ...]:
    if not 1 <= len(layers) <= 3:
        raise ValueError(f"A launch takes one to three layers; got {len(layers)}.")
    first, described = next((bank for bank in banks if bank is not None), None), []
    for layer, bank, features in zip(layers, banks, sizes, strict=True):
        experts, rank = (0, 0) if bank is None or first is None else (first.shape[0], bank.shape[1])
        values, scales = bank_addresses(bank, like, [experts, rank, features], first)
        described.append(_Bank(values, scales, address(layer.ranks, like, [experts], torch.int32), rank, features))
    return tuple(described)


def _macros(
    like: Tensor, banks: Sequence[Tensor | Quantized | None], tile: int, others: Sequence[Tensor | None]
) -> dict[str, Any]:
    """Sizes aren't among them, so a few specialisations serve every layer and every step."""
    first = next((bank for bank in banks if bank is not None), like)
    return {
        "IS_BF16": is_bf16(like),
        "BANK": TYPE_NAMES[first.dtype] if isinstance(first, Tensor) else "float",
        "BITS": 0 if isinstance(first, Tensor) else first.bits,
        "ALIGNED": aligned([*banks, *others]),
        "TOKEN_TILES": tile // 16,
    }
