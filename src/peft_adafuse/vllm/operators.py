"""The kernels as two operators that a compiler leaves whole.

vLLM traces a model once, for a symbolic number of tokens. So every choice that depends on that number is made in here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..engine.executors.linears import SMALL_STEP
from ..ops import loader
from ..ops.reference import Operand
from ..routing.router import NORM_EPS

_WIDEST_TILE, _BUNDLE = 64, 16
_group_shapes: dict[tuple[int, ...], list[torch.Size]] = {}
"""For each shape of a route and number of experts, the shapes of the tables that `route` packed."""


@torch.library.custom_op("peft_adafuse::route", mutates_args=())
def route(
    x: Tensor, weight: Tensor, bias: Tensor, top_k: int, abstains: bool, shared: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The ids and weights `[tokens, top_k]`, and for a large step the tokens grouped by expert, in one flat tensor."""
    kernels, (ids, weights, packed) = loader.load_package(), _empty_route(x, weight, bias, top_k, abstains, shared)
    experts, routed = len(weight) - abstains, x.new_ones(len(x), dtype=torch.bool)
    kernels.route(x.contiguous(), weight, bias, top_k, NORM_EPS, routed, (ids, weights), abstains, shared)
    if len(x) > SMALL_STEP:
        groups = kernels.group_tokens((ids, weights), experts)
        tables = groups[2:]
        _group_shapes[*ids.shape, experts] = [table.shape for table in tables]
        torch.cat([table.flatten() for table in tables], out=packed[: sum(table.numel() for table in tables)])
    return ids, weights, packed


@route.register_fake
def _empty_route(
    x: Tensor, weight: Tensor, bias: Tensor, top_k: int, abstains: bool, shared: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The tables' sizes jump with that of a tile. Their room grows evenly, so that a compiler can follow it."""
    tokens, experts = x.shape[0], weight.shape[0]
    room = 2 * tokens * top_k + (_WIDEST_TILE + 4) * (experts + 2)
    room += 2 * (tokens + _BUNDLE) * (1 + min(experts + 1, _BUNDLE * top_k))
    ids, packed = x.new_empty(tokens, top_k, dtype=torch.int32), x.new_empty(room, dtype=torch.int32)
    return ids, x.new_empty(tokens, top_k, dtype=torch.float32), packed


@torch.library.custom_op("peft_adafuse::adapted_linear", mutates_args=())  # `counters` ends as it began
def adapted_linear(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    base: Tensor | None,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    ranks: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    packed: Tensor | None,
    counters: Tensor,
) -> Tensor:
    """The output of a joined layer, with its experts.

    Args:
        weight: The joined weight; or `None`, if `base` is the layer's own output.
        a: A bank for each part, as is `b`.
        ranks: int32 `[parts, experts]`, if any bank is padded.
        packed: From `route`. `None` stands for a pinned mix, whose `ids` and `weights` have `SMALL_STEP` rows.
    """
    kernels, x, sizes = loader.load_package(), x.contiguous(), [bank.shape[-1] for bank in b]
    pieces = ([None] * len(b) if whole is None else whole.split(sizes) for whole in (weight, bias))
    parts = list(map(Operand, *pieces, a, b, [None] * len(b) if ranks is None else ranks))
    if len(x) <= SMALL_STEP:
        places = ids[: len(x)], weights[: len(x)]
        return kernels.sgmm_linear(x, parts, places, counters, residual=None if base is None else base.contiguous())

    if base is None:
        assert weight is not None
        y = functional.linear(x, weight, bias)
    else:  # an operator may not write to its inputs
        y = base.clone(memory_format=torch.contiguous_format) if packed is None else base.contiguous()
    if packed is None:  # every token uses the one expert, so two plain products waste nothing
        for columns, down, up in zip(y.split(sizes, 1), a, b, strict=True):
            columns.addmm_(functional.linear(x, down[0]), up[0])
        return y

    shapes = _group_shapes[*ids.shape, len(a[0])]
    lengths = [shape.numel() for shape in shapes]
    groups = kernels.Groups(ids, weights, *map(Tensor.view, packed[: sum(lengths)].split(lengths), shapes))
    return kernels.sgmm_expand(y.split(sizes, 1), parts, kernels.sgmm_shrink(x, parts, groups), chained=True)


@adapted_linear.register_fake
def _empty_output(x: Tensor, weight: Any, bias: Any, base: Any, a: Any, b: Sequence[Tensor], *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], sum(bank.shape[-1] for bank in b))
