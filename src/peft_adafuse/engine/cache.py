"""The keys and values of all sequences, in pages, and their recurrent states."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PAGE_MULTIPLE = 16
"""The kernels read 16 keys at a time, from one page."""
HEADROOM = 256
"""Tokens that `generate` reserves beyond a prompt. The cache grows from there, so a huge `max_length` costs nothing."""


class PagedLayer(NamedTuple):
    """What an attention layer caches, and how many tokens it sees, the token itself included."""

    key_heads: int
    dim: int
    dtype: torch.dtype
    window: int | None

    @property
    def nbytes(self) -> int:
        """For one token."""
        return 2 * self.key_heads * self.dim * self.dtype.itemsize


class RecurrentLayer(NamedTuple):
    """What a Gated DeltaNet layer keeps: its convolution's last inputs, and a matrix for each value head."""

    channels: int
    taps: int
    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window = None  # type: ignore[misc]

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one state, as the `gated_delta` kernel lays it out."""
        return (self.heads, 2 * self.key_dim + self.value_dim, self.taps), (self.heads, self.value_dim, self.key_dim)

    @property
    def nbytes(self) -> int:
        """For one sequence."""
        return math.prod(self.shapes[0]) * self.dtype.itemsize + math.prod(self.shapes[1]) * 4

    def columns(self, device: torch.device) -> Tensor:
        """`[heads, 2 * key_dim + value_dim]`: the convolution's channels that each head reads."""
        keys = (self.channels - self.heads * self.value_dim) // 2
        parts = torch.arange(self.channels, device=device).split([keys, keys, self.heads * self.value_dim])
        shared = [
            part.view(-1, self.key_dim).repeat_interleave(self.heads * self.key_dim // keys, 0) for part in parts[:2]
        ]
        return torch.cat([*shared, parts[2].view(self.heads, -1)], 1)


class Sizes(NamedTuple):
    """A number for each kind of layer. Those with a window have pages of their own, as they need fewer."""

    pages: int = 0
    sliding_pages: int = 0
    states: int = 0


class Copies(NamedTuple):
    """Pairs of a source and its target, for each kind of layer as in `Sizes`."""

    pages: list[tuple[int, int]]
    sliding_pages: list[tuple[int, int]]
    states: list[tuple[int, int]]


def kind_of(layer: PagedLayer | RecurrentLayer) -> int:
    """Its index in `Sizes`."""
    return 2 if isinstance(layer, RecurrentLayer) else int(layer.window is not None)


def unit_bytes(layers: Sequence[PagedLayer | RecurrentLayer], page_size: int) -> Sizes:
    """The bytes of one page of each kind, and of one state."""
    page, sliding_page, state = (sum(one.nbytes for one in layers if kind_of(one) == kind) for kind in range(3))
    return Sizes(page * page_size, sliding_page * page_size, state)


class PagedCache:
    """Memory that every graph of an engine shares. It starts with arbitrary contents, and is never wiped.

    Attributes:
        layers: Keys and values, `[2, key_heads, pages * page_size, dim]`; or for a recurrent layer a pair of tensors
            `[states, ...]`.
        sizes: With the spare page and the spare state.
        places: int64 `[5, layers]`, for the kernels: each layer's address, its key heads times two, a head's bytes, its
            window or 0, and its capacity in tokens.
        is_vacant: Whether its memory has been freed, until it next grows.
    """

    def __init__(self, layout: Sequence[PagedLayer | RecurrentLayer], page_size: int, device: torch.device) -> None:
        self.layout, self.page_size, self.sizes, self._device = layout, page_size, Sizes(), device
        self._unit_bytes = unit_bytes(layout, page_size)
        self.layers: list[Any] = [self._allocate(layer, 0) for layer in layout]
        self.has_states, self.is_vacant = any(isinstance(layer, RecurrentLayer) for layer in layout), False
        with torch.inference_mode(False):
            self.places = torch.zeros(5, len(layout), dtype=torch.long, device=device)

    @property
    def nbytes(self) -> int:
        return sum(count * size for count, size in zip(self.sizes, self._unit_bytes, strict=True))

    def grow(self, sizes: Sizes) -> None:
        """One layer at a time, so that the old cache and the new are never both whole in memory."""
        for index, layer in enumerate(self.layout):
            if (kept := 0 if self.is_vacant else self.sizes[kind_of(layer)]) < (count := sizes[kind_of(layer)]):
                old, new = self.layers[index], self._allocate(layer, count)
                if isinstance(layer, RecurrentLayer):
                    new[0][:kept], new[1][:kept] = old[0][:kept], old[1][:kept]
                else:
                    new[:, :, : kept * self.page_size] = old[:, :, : kept * self.page_size]
                self.layers[index] = new
        self.sizes, self.is_vacant = sizes, False
        if not self.has_states:
            places = [
                (held.data_ptr(), 2 * held.shape[1], held.shape[3] * held.itemsize, layer.window or 0, held.shape[2])
                for layer, held in zip(self.layout, self.layers, strict=True)
            ]
            self.places.copy_(torch.tensor(places, device="cpu").T.contiguous(), non_blocking=True)

    def vacate(self) -> None:
        self.layers, self.is_vacant = [self._allocate(layer, 0) for layer in self.layout], True

    def home_of(self, layer: int) -> Tensor | None:
        """Where the attention kernels can read a layer's address."""
        return None if self.has_states else self.places[0, layer : layer + 1]

    def check_integrity(self, highest: Sizes) -> None:
        """Raises `AssertionError` unless every layer has memory for the pages and states up to `highest`."""
        for layer, held in zip(self.layout, self.layers, strict=True):
            counts = {held.shape[2] // self.page_size} if isinstance(layer, PagedLayer) else {*map(len, held)}
            assert counts == {self.sizes[kind_of(layer)]}, "a layer has another size than the cache"
            assert highest[kind_of(layer)] < self.sizes[kind_of(layer)], "a page or a state lies outside the cache"

    def copy(self, pairs: Tensor) -> None:
        """`pairs` is `[kinds, 2, count]`: sources and their targets. All are read before any is written."""
        for layer, held in zip(self.layout, self.layers, strict=True):
            sources, targets = pairs[kind_of(layer)]
            dim, parts = (
                (0, held) if isinstance(layer, RecurrentLayer) else (2, [held.unflatten(2, (-1, self.page_size))])
            )
            for part in parts:
                part.index_copy_(dim, targets, part.index_select(dim, sources))

    def read(self, layer: int, locations: Tensor) -> Tensor:
        """Keys and values `[2, rows, key_heads, tokens, dim]` at `locations`, `[rows, tokens]`."""
        return self.layers[layer][:, :, locations].transpose(1, 2)

    def write(self, layer: int, locations: Tensor, keys: Tensor, values: Tensor) -> None:
        """The reverse of `read`."""
        target = self.layers[layer]
        target[0][:, locations], target[1][:, locations] = (part.transpose(0, 1).to(target) for part in (keys, values))

    def read_states(self, layer: int, states: slice) -> tuple[Tensor, Tensor]:
        """As Transformers keeps them: `[rows, channels, taps]`, and `[rows, heads, key_dim, value_dim]`."""
        own, (histories, matrices) = self.layout[layer], (part[states] for part in self.layers[layer])
        assert isinstance(own, RecurrentLayer)
        joined = histories.new_empty(len(histories), own.channels, own.taps)
        joined[:, own.columns(self._device)] = histories
        return joined, matrices.mT.clone(memory_format=torch.contiguous_format)

    def write_states(self, layer: int, states: slice, histories: Tensor, matrices: Tensor) -> None:
        """The reverse of `read_states`."""
        own, targets = self.layout[layer], self.layers[layer]
        assert isinstance(own, RecurrentLayer)
        targets[0][states], targets[1][states] = histories[:, own.columns(self._device)], matrices.mT

    def _allocate(self, layer: PagedLayer | RecurrentLayer, count: int) -> Any:
        if isinstance(layer, PagedLayer):
            shape = (2, layer.key_heads, count * self.page_size, layer.dim)
            return torch.empty(shape, dtype=layer.dtype, device=self._device)
        parts = zip(layer.shapes, (layer.dtype, torch.float32), strict=True)
        return tuple(torch.empty(count, *shape, dtype=dtype, device=self._device) for shape, dtype in parts)
