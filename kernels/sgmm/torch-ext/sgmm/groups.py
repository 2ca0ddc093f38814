"""Arranges a route for the kernels of large steps and of training."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .operands import ceil_div

BUNDLE = 16


def tile_for(tokens: int) -> int:
    """The pairs that a block of `sgmm_shrink` takes. They share each load of the bank."""
    return 32 if tokens <= 4096 else 64


class Groups(NamedTuple):
    """A route in two orders. A pair is a token with one of its experts, as an index into `ids`. The tables are int32.

    Attributes:
        order: `[tiles, tile]`: the pairs sorted by expert, each expert's filled up with -1 to whole tiles. A pair's
            place here is its row in the results of `sgmm_shrink`.
        experts: `[tiles]`: the expert of each tile, or -1.
        starts: `[experts + 1]`: each expert's first row.
        used: The experts that have a token, then -1.
        bundles: `[bundles, 16]`: the tokens, sorted so that neighbours share experts, and then -1.
        listed: `[bundles, entries]`: the experts that each bundle uses, then -1.
        listed_rows: `[bundles, entries, 16]`: the row of each of its tokens with that expert, or -1.
    """

    ids: Tensor
    weights: Tensor
    order: Tensor
    experts: Tensor
    starts: Tensor
    used: Tensor
    bundles: Tensor
    listed: Tensor
    listed_rows: Tensor


def group_tokens(route: tuple[Tensor, Tensor], experts: int) -> Groups:
    """Every layer has the same route, so a step does this once. Its shapes don't depend on the route's values.

    Args:
        route: int32 ids and fp32 weights, `[tokens, width]`. A token's ids differ, but for -1 in unused places.
    """
    ids, (tokens, width) = route[0], route[0].shape
    if not (ids.is_contiguous() and route[1].is_contiguous() and route[1].shape == ids.shape):
        raise ValueError(f"Expected a contiguous route of one shape; got {ids.shape} and {route[1].shape}.")
    if (ids.dtype, route[1].dtype, route[1].device) != (torch.int32, torch.float32, ids.device):
        raise ValueError(f"Expected a route of int32 and fp32 on one device; got {ids.dtype} and {route[1].dtype}.")
    tile, pairs, keys = tile_for(tokens), tokens * width, (ids % (experts + 1)).short()  # unused places come last

    sorted_keys, sorted_pairs = keys.flatten().sort(stable=True)
    firsts = torch.searchsorted(sorted_keys, torch.arange(experts + 1, dtype=torch.int16, device=ids.device))
    filling = functional.pad((-firsts.diff() % tile).cumsum(0), (1, 0))
    places = filling[sorted_keys.int()] + torch.arange(pairs, device=ids.device)
    order = ids.new_full((ceil_div(pairs, tile) + min(experts, pairs), tile), -1)
    order.view(-1).scatter_(0, places, sorted_pairs.int())
    of_tiles = ids.new_full((len(order),), -1).scatter_(0, places // tile, ids.flatten()[sorted_pairs])
    rows = torch.empty_like(ids).view(-1).scatter_(0, sorted_pairs, places.int()).view(tokens, width)
    absent, used = (firsts.diff() == 0).sort(stable=True)
    tables = order, of_tiles, (firsts + filling).int(), used.int().masked_fill_(absent, -1)[:pairs]
    return Groups(*route, *tables, *_bundle(ids, rows, experts))


def _bundle(ids: Tensor, rows: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens go by their lowest and highest expert. The second counts in eights first, so a block meets few of both."""
    (lowest, highest), (tokens, width) = ids.aminmax(dim=1), ids.shape
    by_route = (highest >> 3).mul_(experts + 1).add_(lowest).mul_(8).add_(highest & 7).argsort(stable=True)
    table = torch.cat([by_route.int()[:, None], torch.cat([ids, rows], 1)[by_route]], 1)
    table = functional.pad(table, (0, 0, 0, -tokens % BUNDLE), value=-1).view(-1, BUNDLE, 1 + 2 * width)
    bundles, ids, rows = table.split([1, width, width], 2)
    keys = (ids % (experts + 1)).long().flatten(1)
    entries = keys.new_zeros(len(keys), experts + 1).scatter_(1, keys, 1).cumsum(1).gather(1, keys).sub_(1)
    listed = ids.new_full((len(keys), min(experts + 1, BUNDLE * width)), -1).scatter_(1, entries, ids.flatten(1))
    listed_rows = ids.new_full((*listed.shape, BUNDLE), -1).scatter_(1, entries.view_as(ids).mT, rows.mT)
    return bundles[..., 0].contiguous(), listed, listed_rows
