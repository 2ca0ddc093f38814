"""The keys and values of all sequences, in pages."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_MULTIPLE = 16
"""The kernels read 16 keys at a time, from one page."""


class LayerLayout(NamedTuple):
    """What one attention layer caches, and how many tokens it sees, the token itself included."""

    key_heads: int
    dim: int
    dtype: torch.dtype
    window: int | None


def token_bytes(layers: Sequence[LayerLayout]) -> int:
    return sum(2 * layer.key_heads * layer.dim * layer.dtype.itemsize for layer in layers)


class PagedCache:
    """Pages that every graph of an engine shares. They start with arbitrary contents, and are never wiped.

    Attributes:
        layers: Keys and values, `[2, key_heads, pages * page_size, dim]`.
        pages: How many there are, the spare one included.
    """

    def __init__(self, layout: Sequence[LayerLayout], page_size: int, device: torch.device) -> None:
        self.page_size, self.pages = page_size, 0
        self.layers = [torch.empty(2, one.key_heads, 0, one.dim, dtype=one.dtype, device=device) for one in layout]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def grow(self, pages: int) -> None:
        """One layer at a time, so that the old cache and the new are never both whole in memory."""
        kept = self.pages * self.page_size
        for index, old in enumerate(self.layers):
            new = old.new_empty(*old.shape[:2], pages * self.page_size, old.shape[3])
            new[:, :, :kept] = old[:, :, :kept]
            self.layers[index] = new
        self.pages = pages

    def read(self, layer: int, locations: Tensor) -> Tensor:
        """Keys and values `[2, rows, key_heads, tokens, dim]` at `locations`, `[rows, tokens]`."""
        return self.layers[layer][:, :, locations].transpose(1, 2)

    def write(self, layer: int, locations: Tensor, keys: Tensor, values: Tensor) -> None:
        """The reverse of `read`."""
        target = self.layers[layer]
        target[:, :, locations] = torch.stack([keys, values]).transpose(1, 2).to(target.dtype)
