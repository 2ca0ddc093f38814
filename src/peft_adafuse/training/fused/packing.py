"""A padded batch as one list of its real tokens, and attention over the sequences in that list."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.torch import flash_attention
from ...sampling.sampler import send

PLANNED_MULTIPLE = 256
"""PyTorch's own choice of attention is fastest on even rows, but cuDNN plans each new shape for a tenth of a second."""
WIDEST_FLASH_HEAD = 256


class Sequences(NamedTuple):
    """A flat list of tokens, in which sequences lie one after another.

    Attributes:
        starts: int32: where each sequence starts, and where the last ends.
        lengths: The same on the host, unless only the device knows them. Tokens after the last attend to nothing.
        last_position: The highest.
    """

    positions: Tensor
    starts: Tensor
    lengths: tuple[int, ...] | None
    last_position: int

    @property
    def even_length(self) -> int | None:
        """That of all sequences, if it is one that is worth a plan of cuDNN's."""
        lengths = set(self.lengths or ())
        return length if len(lengths) == 1 and (length := lengths.pop()) % PLANNED_MULTIPLE == 0 else None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Causal attention on `[tokens, heads, dim]`. Gives `[tokens, heads * dim]`."""
        longest, count = (len(q), len(q)) if self.lengths is None else (max(self.lengths), sum(self.lengths))
        if count < len(q):
            attended = self.attend(q[:count], k[:count], v[:count], scale, window)
            return functional.pad(attended, (0, 0, 0, len(q) - count))
        window = window if window is not None and window < longest else None
        if self.even_length and window is None:
            return _attend_rows([part.unflatten(0, (-1, longest)) for part in (q, k, v)], scale, None)
        if q.is_cuda and q.shape[2] <= WIDEST_FLASH_HEAD:
            return flash_attention(q, k, v, self.starts, longest, scale, window).flatten(1)
        lengths = self.lengths or [*filter(None, self.starts.diff().tolist())]
        sequences = zip(*(part[None].split(lengths, 1) for part in (q, k, v)), strict=True)
        return torch.cat([_attend_rows(parts, scale, window) for parts in sequences])


class Packing(NamedTuple):
    """Which of a batch's tokens the blocks read.

    Attributes:
        places: Each one's index in the flattened batch; `None` if they are all of it.
    """

    shape: tuple[int, int]
    places: Tensor | None
    sequences: Sequences

    @classmethod
    def of(
        cls, real: numpy.ndarray, positions: numpy.ndarray, splits: bool, scored: numpy.ndarray, like: Tensor
    ) -> "Packing":
        """The arrays are `[rows, columns]`.

        Args:
            splits: Whether a sequence starts wherever the positions don't count on, as in a packed row.
            scored: Where the loss reads logits. On padding, that may only be before a row's first token.
        """
        places = numpy.concatenate([real.ravel().nonzero()[0], (scored & ~real).ravel().nonzero()[0]])
        if splits:
            firsts = (numpy.diff(positions, prepend=positions[:, :1]) != 1).ravel().nonzero()[0]
            lengths = numpy.diff(firsts, append=real.size).tolist()
        else:
            lengths = [*filter(None, real.sum(1).tolist())]
        starts, count = [0, *itertools.accumulate(lengths)], len(places)
        sent = send(numpy.concatenate([places, positions.ravel()[places], starts]), like, torch.long)
        sequences = Sequences(sent[count : 2 * count], sent[2 * count :].int(), tuple(lengths), int(positions.max()))
        return cls(real.shape, None if real.all() else sent[:count], sequences)

    def pack(self, values: Tensor) -> Tensor:
        """`[rows or 1, columns or 1, ...]` to `[tokens, ...]`."""
        flat = values.expand(*self.shape, *values.shape[2:]).flatten(0, 1)
        return flat.contiguous() if self.places is None else flat.index_select(0, self.places)

    def unpack(self, values: Tensor) -> Tensor:
        """The reverse, with zeros on padding."""
        if self.places is not None:
            values = values.new_zeros(self.shape[0] * self.shape[1], *values.shape[1:]).index_copy(
                0, self.places, values
            )
        return values.unflatten(0, self.shape)


def _attend_rows(parts: Sequence[Tensor], scale: float, window: int | None) -> Tensor:
    """The queries, keys and values are `[rows, tokens, heads, dim]`."""
    (q, k, v), length = (part.transpose(1, 2) for part in parts), parts[0].shape[1]
    mask = None if window is None else q.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - window)
    y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return y.transpose(1, 2).reshape(len(q) * length, -1)
