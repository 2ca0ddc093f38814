"""Launches csrc/shrink.cu and csrc/prepare.cu, the first half of the experts' work in a large step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from . import driver
from .groups import Groups
from .operands import (
    MAX_LAYERS,
    TYPE_NAMES,
    Layer,
    Quantized,
    address,
    aligned,
    bank_addresses,
    ceil_div,
    is_bf16,
    row_address,
    structure,
)

Banks = Sequence[Union[Tensor, Quantized, None]]
BankArgs = structure("values scales ranks", "rank features")
_ShrinkArgs = structure(
    *("order experts partials", "width rank span"),
    first=[("banks", BankArgs * MAX_LAYERS), ("sources", structure("x", "pitch") * MAX_LAYERS)],
)
_Layer = structure("packed", "first_column strips first_matrix spans sharing", "scale")
_PrepareArgs = structure(
    "order experts used weights partials hidden plain others weight_grads",
    "count rows rank tile used_count adding_blocks packing_blocks",
    first=[("banks", BankArgs * MAX_LAYERS), ("layers", _Layer * MAX_LAYERS)],
)
MOST_PACKED_AT_ONCE = 64


class Shrunk(NamedTuple):
    """What `sgmm_expand` takes.

    Attributes:
        hidden: `[layers, rows, rank]`: each pair's product with the first bank, times its weight and the scale.
        packed: For each layer, the second bank: `[experts, slices of 16 ranks, strips of 64 columns, 1024]`.
    """

    hidden: Tensor
    packed: list[Tensor | None]
    groups: Groups


def sgmm_shrink(
    x: Tensor, layers: Sequence[Layer], groups: Groups, gelu: bool = False, plain: Tensor | None = None
) -> Shrunk:
    """`A x` for one to four layers that share the input `x`.

    Args:
        gelu: Apply GELU to each `A x`.
        plain: Gets `A x` without the weights, for a backward pass. It has the `hidden_shape`.
    """
    first = [layer.a for layer in layers]
    return shrink([x], first, [layer.b for layer in layers], layers, groups, gelu=gelu, plain=plain)


def pack_again(hidden: Tensor, layers: Sequence[Layer], groups: Groups) -> Shrunk:
    """The result of `sgmm_shrink`, from the small part of it that was kept."""
    banks, args = [layer.b for layer in layers], _PrepareArgs()
    return Shrunk(hidden, _prepare(args, hidden, banks, layers, groups, [(0, 0, 0)] * len(banks), False, True), groups)


def hidden_shape(banks: Banks, groups: Groups) -> tuple[int, int, int]:
    rank = max(bank.shape[1] for bank in banks if bank is not None)
    return len(banks), groups.order.numel(), ceil_div(rank, 16) * 16


def shrink(
    inputs: Sequence[Tensor],
    first: Banks,
    second: Banks,
    layers: Sequence[Layer],
    groups: Groups,
    *,
    gelu: bool = False,
    packs: bool = True,
    **results: Tensor | None,
) -> Shrunk:
    """`inputs` has a matrix for each layer, or one for all. `results` are `plain`, `others` and `weight_grads`."""
    like, (tiles, tile), sharing = inputs[0], groups.order.shape, len(first) // len(inputs)
    (tokens, width), sizes, shape = groups.ids.shape, [x.shape[1] for x in inputs], hidden_shape(first, groups)
    if tokens != like.shape[0] or groups.ids.device != like.device:
        raise ValueError(f"Expected a route for {len(like)} tokens on {like.device}; got {tokens}.")
    warps, resident = (8, 2) if tokens <= 1024 else (4, 4)  # of a block, and blocks on a multiprocessor
    batch = max(1, 4 // sharing) if tile < 64 else 1  # each warp's loads of 32 columns in flight
    wanted = resident * driver.limits(like.device).multiprocessors / tiles
    widest = min(int(sum(sizes) / wanted), (1 << 23) // tokens)  # a span of all tokens stays in L2, for its second read
    span = (widest // (32 * warps * batch) + 1) * 32 * warps * batch
    spans = [ceil_div(size, span) for size in sizes]
    hidden, partials = like.new_empty(shape), like.new_empty(sum(spans) * sharing, *shape[1:], dtype=torch.float32)
    args = _ShrinkArgs(
        _describe(layers, first, sizes * sharing, like),
        tuple([(row_address(x, like), x.stride(0)) for x in inputs] * sharing),
        *(groups.order.data_ptr(), groups.experts.data_ptr(), partials.data_ptr(), width, shape[2], span),
    )
    macros = _macros(like, first, inputs) | {"TOKEN_TILES": tile // 16, "BATCH": batch, "SHARING": sharing}
    kernel = driver.Kernel.of("shrink", "sgmm_shrink", 32 * warps, 0, **macros)
    driver.launch(kernel, (tiles, sum(spans), shape[2] // 16), args, like.device, chained=True)

    args = _PrepareArgs(
        order=args.order, experts=args.experts, weights=groups.weights.data_ptr(), partials=args.partials
    )
    args.plain, args.others = (address(results.get(name), like, shape) for name in ("plain", "others"))
    args.weight_grads = address(results.get("weight_grads"), like, groups.ids.shape, torch.float32)
    args.hidden, args.rows, args.rank, args.tile, args.adding_blocks = (
        hidden.data_ptr(),
        *shape[1:],
        tile,
        shape[1] // 16,
    )
    sums = [(sum(spans[: at // sharing]) + at % sharing, spans[at // sharing], sharing) for at in range(len(first))]
    return Shrunk(hidden, _prepare(args, hidden, second, layers, groups, sums, gelu, packs), groups)


def _prepare(
    args: Any,
    hidden: Tensor,
    banks: Banks,
    layers: Sequence[Layer],
    groups: Groups,
    sums: Sequence[tuple[int, int, int]],
    gelu: bool,
    packs: bool,
) -> list[Tensor | None]:
    """`sums` says for each layer where its partial sums lie. A layer that is half of a joined one packs only that."""
    packed: list[Tensor | None] = []
    described, features = [], [0 if bank is None else bank.shape[-1] for bank in banks]
    for layer, bank, size, own in zip(layers, banks, features, sums):
        first = layer.b_first if bank is layer.b else 0
        size = len(layer.weight) if bank is layer.b and layer.weight is not None else size - first
        strips = ceil_div(size, 64) if packs and bank is not None else 0
        packed.append(hidden.new_empty(bank.shape[0], ceil_div(bank.shape[1], 16), strips, 1024) if strips else None)  # type: ignore
        described.append((None if packed[-1] is None else packed[-1].data_ptr(), first, strips, *own, layer.scale))
    address(hidden, hidden, hidden_shape(banks, groups))
    args.banks, args.layers = _describe(layers, banks, features, hidden), tuple(described)
    args.used, args.used_count, args.count = groups.used.data_ptr(), groups.used.shape[0], len(banks)
    args.packing_blocks = ceil_div(sum(layer[2] for layer in described), 8)
    blocks = args.adding_blocks + args.packing_blocks * min(args.used_count, MOST_PACKED_AT_ONCE)
    kernel = driver.Kernel.of("prepare", "sgmm_prepare", 256, 0, **_macros(hidden, banks, ()), GELU=gelu)
    driver.launch(kernel, (blocks, 1, 1), args, hidden.device, chained=args.adding_blocks > 0)
    return packed


def _describe(layers: Sequence[Layer], banks: Banks, sizes: Sequence[int], like: Tensor) -> tuple[Any, ...]:
    if not 1 <= len(layers) <= MAX_LAYERS:
        raise ValueError(f"A launch takes one to four layers; got {len(layers)}.")
    first, described = next((bank for bank in banks if bank is not None), None), []
    experts = 0 if first is None else first.shape[0]
    for layer, bank, features in zip(layers, banks, sizes):
        rank = 0 if bank is None else bank.shape[1]
        values, scales = bank_addresses(bank, like, (experts, rank, features), first)
        described.append((values, scales, address(layer.ranks, like, (experts,), torch.int32), rank, features))
    return tuple(described)


def _macros(like: Tensor, banks: Banks, others: Sequence[Tensor | None]) -> dict[str, Any]:
    """Sizes aren't among them, so a few specialisations serve every layer and every step."""
    first = next((bank for bank in banks if bank is not None), like)
    plain = isinstance(first, Tensor)
    return {
        "IS_BF16": is_bf16(like),
        "BANK": TYPE_NAMES[first.dtype] if plain else "float",  # type: ignore[union-attr]
        "BITS": 0 if plain else first.bits,  # type: ignore[union-attr]
        "ALIGNED": aligned([*banks, *others]),
    }
