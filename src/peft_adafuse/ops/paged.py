"""Attention over a paged cache in PyTorch. It serves CPUs, and the dtypes and heads that the kernels don't take."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

TILE_TOKENS = 128


class Paging(NamedTuple):
    """Where the tokens of a step lie in the cache. Its tensors are int32, but for `positions`.

    Attributes:
        pages: The pages of all sequences, each in order.
        first_pages: `[tokens]`: where the pages of the token's sequence start in `pages`.
        indices: `[tokens]`: how many tokens come before it in its sequence.
        positions: int64 `[tokens]`, for the model. Callers may number tokens otherwise than by their indices.
        tiles: `None` in a step without prompts. Else the number of tiles, then each one's first token and length. A
            tile is up to `TILE_TOKENS` consecutive tokens of one sequence.
        longest: No sequence has more tokens than this. Only `PagedAttention` reads it.
        untiled: `None` if every token is in a tile, or none is. Else the number of those that aren't, and then each.
        hidden: int64 `[tokens]`, in a step of trees: bit `k` hides from a token the one `k + 1` places before it.
        tree: The tokens of each tree, which lie one after another. It is 1 in other steps.
    """

    page_size: int
    pages: Tensor
    first_pages: Tensor
    indices: Tensor
    positions: Tensor
    tiles: Tensor | None
    longest: int
    untiled: Tensor | None = None
    hidden: Tensor | None = None
    tree: int = 1

    def locate(self, first_pages: Tensor, indices: Tensor) -> Tensor:
        """Where the tokens with these indices lie in the cache."""
        return self.pages[first_pages + indices // self.page_size].long() * self.page_size + indices % self.page_size


class _Group(NamedTuple):
    """Sequences with equally many tokens in the step, which attend in one call.

    Attributes:
        locations: `[sequences, keys]` of the cache.
        visible: `[sequences, 1, tokens of each, keys]`.
    """

    tokens: slice
    locations: Tensor
    visible: Tensor


class PagedAttention:
    """The attention of one step, for all of its layers. A step without tiles can be captured in a CUDA graph."""

    def __init__(self, paging: Paging) -> None:
        self._paging = paging
        self._own = paging.locate(paging.first_pages, paging.indices)
        self._groups: dict[int | None, list[_Group]] = {}

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, *, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Write `k` and `v` to `cache`, `[2, key_heads, capacity, dim]`, and attend. All are `[tokens, heads, dim]`."""
        cache.index_copy_(2, self._own, torch.stack([k, v]).transpose(1, 2).to(cache.dtype))
        if window not in self._groups:
            self._groups[window] = self._group(window)
        parts = [_attend(q[group.tokens], cache, group, scale, cap) for group in self._groups[window]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _group(self, window: int | None) -> list[_Group]:
        paging = self._paging
        if paging.tiles is None:
            return [self._see(slice(None), paging.indices.view(-1, paging.tree), paging.longest, window)]
        return [self._see(run, paging.indices[None, run], length, window) for run, length in self._runs]

    @functools.cached_property
    def _runs(self) -> list[tuple[slice, int]]:
        """The tokens of each sequence, and its length with them."""
        firsts, indices = self._paging.first_pages.tolist(), self._paging.indices.tolist()
        starts = [token for token, first in enumerate(firsts) if token == 0 or first != firsts[token - 1]]
        return [(slice(a, b), indices[b - 1] + 1) for a, b in zip(starts, [*starts[1:], len(firsts)], strict=True)]

    def _see(self, tokens: slice, indices: Tensor, longest: int, window: int | None) -> _Group:
        """No location past a sequence's tokens or before its window is read: a mask wouldn't hide a NaN there."""
        window, count = min(window or longest, longest), indices.shape[1]
        oldest = (indices[:, :1] + 1 - window).clamp(min=0)
        keys = oldest + torch.arange(min(longest, window + count - 1), device=indices.device)
        first_pages = self._paging.first_pages[tokens][::count, None]
        ages = indices[:, None, :, None] - keys[:, None, None]
        visible = ages >= 0
        if (hidden := self._paging.hidden) is not None:  # a window counts only the keys that aren't hidden
            bits = hidden.view(-1, 1, count, 1) >> (ages - 1).clamp(0, 63) & 1
            visible &= (ages == 0) | (bits == 0)
            ages = visible.sum(-1, keepdim=True) - visible.cumsum(-1)
        return _Group(
            tokens, self._paging.locate(first_pages, keys.minimum(indices[:, -1:])), visible & (ages < window)
        )


def _attend(q: Tensor, cache: Tensor, group: _Group, scale: float, cap: float | None) -> Tensor:
    """The query heads that share a key head count as more tokens, so no key is copied for each of them."""
    (sequences, _, count, _), (_, heads, dim), key_heads = group.visible.shape, q.shape, cache.shape[1]
    keys, values = cache.index_select(2, group.locations.flatten()).unflatten(2, (sequences, -1)).transpose(1, 2)
    queries = q.to(cache.dtype).reshape(sequences, count, heads, dim).transpose(1, 2)
    queries = queries.reshape(sequences, key_heads, -1, dim)
    visible = group.visible if count == 1 else group.visible.repeat(1, 1, heads // key_heads, 1)
    if cap:
        scores = (queries @ keys.mT * (scale / cap)).tanh() * cap
        out = scores.float().masked_fill(~visible, -torch.inf).softmax(-1).to(values.dtype) @ values
    else:
        out = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
    return out.reshape(sequences, heads, count, dim).transpose(1, 2).reshape(-1, heads, dim).to(q.dtype)
