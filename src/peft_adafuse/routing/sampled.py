"""The routes that a trainer's answers were sampled with, for the passes that then train on them."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from .record import RoutingRecord

UNKNOWN = -3
"""In every place of a token that is left to the router."""


class SamplingRecord(RoutingRecord):
    """What a row has after its end is of no use to training, so nothing is computed for it."""

    has_ended_rows = False


class SampledRoutes:
    """Finds a text's routes by its tokens, so they follow it through any shuffling, splitting and padding.

    Attributes:
        adapter: The one that samples.
        counts: The tokens that passes have looked up since it was last reset, and those of them that the router would
            have sent elsewhere.
    """

    def __init__(self, adapter: str) -> None:
        self.adapter, self._is_stale = adapter, False
        self._texts: list[bytes] = []
        self._routes: dict[bytes, numpy.ndarray] = {}
        self.counts: Tensor | None = None

    def expire(self) -> None:
        """The texts stay until the next one is added."""
        self._is_stale = True

    def add_record(self, record: RoutingRecord) -> None:
        ids, _, tokens = (part.numpy() for part in record._joined())
        for row, routes in zip(tokens, ids, strict=True):
            self._add(row[row >= 0], routes[row >= 0])

    def add_known(self, tokens: Sequence[int], routes: Mapping[int, list[int]]) -> None:
        """`routes` are by the tokens' indices. Those of a prefix that was reused come from the text that read it."""
        ids = numpy.full((max(routes) + 1, max(map(len, routes.values()))), UNKNOWN)
        for index, route in routes.items():
            ids[index] = route + [-1] * (ids.shape[1] - len(route))
        self._add(numpy.array(tokens[: len(ids)]), ids)

    def find(self, tokens: Tensor, real: Tensor, width: int) -> Tensor | None:
        """The ids `[rows, tokens, width]` for a pass; `None` if it has no sampled text."""
        if not self._texts:
            return None
        rows = tokens.masked_fill(~real, -1).cpu().numpy()
        found = numpy.full((*rows.shape, width), UNKNOWN)
        for row, own in zip(rows, found, strict=True):
            places = (row >= 0).nonzero()[0]
            routes = self._longest_start(row[places])[:, :width]
            own[places[: len(routes)], : routes.shape[1]] = routes
        return torch.from_numpy(found).to(tokens.device)

    def count(self, sampled: Tensor, chosen: Tensor) -> None:
        """`chosen` is what the router would have taken for a pass, in place of `sampled`."""
        known = sampled[..., 0] != UNKNOWN
        flipped = known & (sampled.sort().values != chosen.sort().values).any(-1)
        counts = torch.stack([known.sum(), flipped.sum()])
        self.counts = counts if self.counts is None else self.counts + counts.to(self.counts.device)

    def _add(self, tokens: numpy.ndarray, routes: numpy.ndarray) -> None:
        if self._is_stale:
            self._texts, self._routes, self._is_stale = [], {}, False
        if (text := _key(tokens)) not in self._routes:
            bisect.insort(self._texts, text)
        self._routes[text] = routes

    def _longest_start(self, tokens: numpy.ndarray) -> numpy.ndarray:
        """The routes of the longest start that it has in common with a text.

        In sorted order that text is a neighbour. Further out lie those that know the rest of its routes, and the
        earlier turns of a chat, whose answers count as they were sampled.
        """
        at, texts = bisect.bisect(self._texts, key := _key(tokens)), self._texts
        best = max(texts[max(0, at - 1) : at + 1], key=lambda text: _common(text, key))
        routes = self._routes[best][: _common(best, key)].copy()
        lacks = bool((routes == UNKNOWN).any())
        for text in sorted((text for text in texts if lacks or key.startswith(text)), key=len, reverse=True):
            other = self._routes[text][: _common(text, key)]
            own: Any = routes[: len(other), : other.shape[1]]
            other = other[:, : own.shape[1]]
            numpy.copyto(own, other, where=(other != UNKNOWN) & ((own == UNKNOWN) | key.startswith(text)))
        return routes


def _key(tokens: numpy.ndarray) -> bytes:
    return tokens.astype(">i4").tobytes()


def _common(first: bytes, second: bytes) -> int:
    """The tokens at the start of both."""
    count = min(len(first), len(second)) // 4
    differs = numpy.frombuffer(first, "i4", count) != numpy.frombuffer(second, "i4", count)
    return int(differs.argmax()) if differs.any() else count
