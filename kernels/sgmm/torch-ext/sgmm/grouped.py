"""Launches csrc/shrink.cu and csrc/expand.cu, which add the experts to products that cuBLAS has done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import driver
from .operands import (
    GATES,
    MAX_LAYERS,
    TYPE_NAMES,
    Layer,
    Quantized,
    address,
    aligned,
    bank_addresses,
    ceil_div,
    has_vectors,
    is_bf16,
    row_address,
    structure,
    vector_addresses,
)

_Bank = structure("values scales ranks", "rank features")
_ShrinkArgs = structure("x order experts hidden", "width pairs rank splits", first=[("a", _Bank * MAX_LAYERS)])
_Layer = structure("base bias gains biases", "size pitch b_first", "scale")
_ExpandArgs = structure(
    *("hidden ids weights listed residual y", "tokens outputs width rank listed_count stretch", "factor"),
    first=[("b", _Bank * MAX_LAYERS), ("layers", _Layer * MAX_LAYERS)],
)


class Tiling(NamedTuple):
    """How a step's work is divided. Few tokens need many small blocks, and many need to reuse what a block has read.

    Attributes:
        tile: The pairs that a block of `sgmm_shrink` takes.
        splits: The blocks that share a row of A.
        stretch: The tokens that a block of `sgmm_expand` takes.
    """

    tile: int
    splits: int
    stretch: int

    @classmethod
    def of(cls, tokens: int) -> Tiling:
        return cls(16, 4, 128) if tokens <= 256 else cls(32, 2, 256) if tokens < 1024 else cls(32, 1, 512)


class Groups(NamedTuple):
    """A route, arranged for the two kernels. A pair is a token with one of its experts, as an index into `ids`.

    Attributes:
        order: int32 `[tiles, tile]`: the pairs sorted by expert, each expert's filled up with -1 to whole tiles.
        experts: int32 `[tiles]`: the expert of each tile, or -1.
        listed: int32 `[stretches, count]`: the experts that each stretch of consecutive tokens uses, then -1.
    """

    ids: Tensor
    weights: Tensor
    order: Tensor
    experts: Tensor
    listed: Tensor


def group_tokens(route: tuple[Tensor, Tensor], experts: int) -> Groups:
    """Every layer has the same route, so a step does this once. Its shapes don't depend on the route's values.

    Args:
        route: int32 ids and fp32 weights, `[tokens, width]`. A token's ids differ, but for -1 in unused places.
    """
    ids, (tokens, width) = route[0], route[0].shape
    (tile, _, stretch), pairs = Tiling.of(tokens), tokens * width
    by_stretch = functional.pad(ids, (0, 0, 0, -tokens % stretch), value=-1).view(-1, stretch * width)
    keys = (by_stretch % (experts + 1)).long()  # unused places come last
    counts = keys.new_zeros(len(keys), experts + 1).scatter_add_(1, keys, torch.ones_like(keys))
    entries = ((counts > 0).cumsum(1) - 1).gather(1, keys)
    listed = ids.new_full((len(keys), min(experts + 1, stretch * width)), -1).scatter_(1, entries, by_stretch)

    filling = -counts.sum(0) % tile
    sorted_keys, sorted_pairs = keys.flatten()[:pairs].short().sort(stable=True)
    positions = (filling.cumsum(0) - filling)[sorted_keys.int()] + torch.arange(pairs, device=ids.device)
    order = ids.new_full((ceil_div(pairs, tile) + min(experts, pairs), tile), -1)
    order.view(-1).scatter_(0, positions, sorted_pairs.int())
    of_tiles = ids.new_full((len(order),), -1).scatter_(0, positions // tile, ids.flatten()[sorted_pairs])
    return Groups(*route, order, of_tiles, listed)


def sgmm_shrink(x: Tensor, layers: Sequence[Layer], groups: Groups) -> Tensor:
    """`A x` for one to four layers that share the input `x`, `[tokens, in]`, in the form that `sgmm_expand` takes."""
    (tokens, width), (tiles, tile) = groups.ids.shape, groups.order.shape
    banks, splits = [layer.a for layer in layers], Tiling.of(tokens).splits
    rank = ceil_div(max(bank.shape[1] for bank in banks if bank is not None), 16) * 16
    hidden = x.new_empty(len(layers), splits, tokens * width, rank)
    args = _ShrinkArgs(
        _describe(layers, banks, [x.shape[1]] * len(layers), x),
        address(x, x, [tokens, x.shape[1]]),
        address(groups.order, x, [tiles, tile], torch.int32),
        address(groups.experts, x, [tiles], torch.int32),
        *(hidden.data_ptr(), width, tokens * width, rank, splits),
    )
    macros = _macros(x, banks, [x]) | {"TOKEN_TILES": tile // 16, "BATCH": 4 if tile == 16 else 2}
    kernel = driver.Kernel.of("shrink", "sgmm_shrink", 256, 0, **macros)
    driver.launch(kernel, (tiles, rank // 16, len(layers) * splits), args, x.device)
    return hidden


def sgmm_expand(
    bases: Sequence[Tensor],
    layers: Sequence[Layer],
    shrunk: tuple[Tensor, Groups] | None,
    *,
    glu: str | None = None,
    gelu: bool = False,
    factor: float = 1.0,
    residual: Tensor | None = None,
    chained: bool = False,
) -> Tensor:
    """The layers' outputs side by side: `base + scale * sum_j weights_j B[ids_j] A[ids_j] x`.

    Args:
        bases: The base layers' outputs, each `[tokens, out]`. They may be columns of a wider tensor.
        shrunk: The result of `sgmm_shrink`, and the groups that it was given; `None` if no layer has experts.
        glu: Return `activation(first layer) * second layer`, for `"silu"` or `"gelu_tanh"`.
        gelu: Apply GELU to each `A x`.
        residual: Added to the result, after that is multiplied by `factor`. Neither can go with `glu`.
    """
    like, sizes, banks = bases[0], [base.shape[1] for base in bases], [layer.b for layer in layers]
    if glu and (len(sizes) != 2 or sizes[0] != sizes[1] or residual is not None or factor != 1):
        raise ValueError(f"`glu` takes two layers of one size, and no residual; got {sizes}.")
    tokens, written, (_, splits, stretch) = len(like), sizes[:1] if glu else sizes, Tiling.of(len(like))
    y = like.new_empty(tokens, sum(written))
    args = _ExpandArgs(
        b=_describe(layers, banks, [0 if bank is None else bank.shape[-1] for bank in banks], like),
        layers=tuple(_describe_base(layer, base, like) for layer, base in zip(layers, bases)),
        residual=address(residual, like, y.shape),
        y=y.data_ptr(),
        tokens=tokens,
        outputs=y.shape[1],
        stretch=stretch,
        factor=factor,
    )
    if shrunk is not None:
        hidden, groups = shrunk
        args.width, args.rank, args.listed_count = groups.ids.shape[1], hidden.shape[3], groups.listed.shape[1]
        args.hidden = address(hidden, like, [len(layers), splits, tokens * args.width, args.rank])
        args.ids = address(groups.ids, like, [tokens, args.width], torch.int32)
        args.weights = address(groups.weights, like, [tokens, args.width], torch.float32)
        args.listed = address(groups.listed, like, [ceil_div(tokens, stretch), args.listed_count], torch.int32)
    macros = _macros(like, banks, [*bases, residual]) | {"SPLITS": splits, "GLU": GATES[glu], "GELU": gelu}
    macros["VECTORS_TOO"] = has_vectors(layers)
    grid = (sum(ceil_div(size, 64) for size in written), ceil_div(tokens, stretch), 1)
    driver.launch(driver.Kernel.of("expand", "sgmm_expand", 256, 0, **macros), grid, args, y.device, chained)
    return y


def _describe(
    layers: Sequence[Layer], banks: Sequence[Tensor | Quantized | None], sizes: Sequence[int], like: Tensor
) -> tuple[Any, ...]:
    if not 1 <= len(layers) <= MAX_LAYERS:
        raise ValueError(f"A launch takes one to four layers; got {len(layers)}.")
    first, described = next((bank for bank in banks if bank is not None), None), []
    for layer, bank, features in zip(layers, banks, sizes):
        experts, rank = (0, 0) if bank is None or first is None else (first.shape[0], bank.shape[1])
        values, scales = bank_addresses(bank, like, [experts, rank, features], first)
        described.append(_Bank(values, scales, address(layer.ranks, like, [experts], torch.int32), rank, features))
    return tuple(described)


def _describe_base(layer: Layer, base: Tensor, like: Tensor) -> Any:
    size, bias = base.shape[1], None if layer.gains is None else layer.bias
    addresses = (row_address(base, like), address(bias, like, [size]), *vector_addresses(layer, size, like))
    return _Layer(*addresses, size, base.stride(0), layer.b_first, layer.scale)


def _macros(
    like: Tensor, banks: Sequence[Tensor | Quantized | None], others: Sequence[Tensor | None]
) -> dict[str, Any]:
    """Sizes aren't among them, so a few specialisations serve every layer and every step."""
    first = next((bank for bank in banks if bank is not None), like)
    return {
        "IS_BF16": is_bf16(like),
        "BANK": TYPE_NAMES[first.dtype] if isinstance(first, Tensor) else "float",
        "BITS": 0 if isinstance(first, Tensor) else first.bits,
        "ALIGNED": aligned([*banks, *others]),
    }
