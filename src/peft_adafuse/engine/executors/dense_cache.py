"""A key-value cache at fixed addresses, as a CUDA graph needs, and the moves between it and Transformers' own."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicSlidingWindowLayer


def capacity_for(columns: int) -> int:
    """Round up to a multiple of 256, or of between an eighth and a quarter of `columns` if that is more."""
    step = max(256, (1 << columns.bit_length()) // 8)
    return -(-columns // step) * step


class DenseLayer(CacheLayerMixin):
    """Token `i` lies in column `i`, in sliding layers too: their window is left to the mask."""

    is_compileable = True

    def __init__(self, like: Any, length: Tensor) -> None:
        super().__init__()
        self.keys: Tensor = like.keys.new_empty(*like.keys.shape[:2], 0, like.keys.shape[3])
        self.values: Tensor = like.values.new_empty(*like.values.shape[:2], 0, like.values.shape[3])
        self.is_initialized, self.is_sliding = True, like.is_sliding
        self.length = length
        self.written = False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.length.view(1), key_states.to(self.keys.dtype))
        self.values.index_copy_(2, self.length.view(1), value_states.to(self.values.dtype))
        self.written = True
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.length + 1 if self.written else self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The tensors exist from the start."""


class DenseCache(Cache):
    """Every row has the same columns, whose number only grows.

    Attributes:
        length: The filled columns, on the device.
        mask: bool `[rows, capacity]`: false on the prompt's padding, and true beyond the prompt.
    """

    def __init__(self, like: DynamicCache) -> None:
        keys = like.layers[0].keys
        self.length = keys.new_zeros((), dtype=torch.long)
        self.mask = keys.new_ones(len(keys), 0, dtype=torch.bool)
        super().__init__(layers=[DenseLayer(layer, self.length) for layer in like.layers])

    @property
    def capacity(self) -> int:
        return self.mask.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)

    def grow(self, capacity: int) -> None:
        """One tensor at a time, so that the old cache and the new are never both whole in memory."""
        for layer in self.layers:
            layer.keys = torch.nn.functional.pad(layer.keys, (0, 0, 0, capacity - layer.keys.shape[2]))
            layer.values = torch.nn.functional.pad(layer.values, (0, 0, 0, capacity - layer.values.shape[2]))
        self.mask = torch.nn.functional.pad(self.mask, (0, capacity - self.capacity), value=True)

    def load(self, source: DynamicCache, mask: Tensor | None) -> None:
        """Copy `source` in, and clear the other columns: a mask doesn't hide an earlier call's NaN."""
        length = source.get_seq_length()
        for mine, theirs in zip(self.layers, source.layers, strict=True):
            for columns, filled in ((mine.keys, theirs.keys), (mine.values, theirs.values)):
                columns.zero_()
                columns[:, :, length - filled.shape[2] : length] = filled
        self.length.fill_(length)
        self.mask.fill_(True)
        if mask is not None:
            self.mask[:, :length] = mask[:, :length]

    def append_to(self, target: DynamicCache, length: int, free: bool = False) -> None:
        """Copy into `target` what it lacks of `length` tokens. With `free`, give up each layer's memory on the way."""
        for mine, theirs in zip(self.layers, target.layers, strict=True):
            if (start := theirs.get_seq_length()) < length:
                theirs.update(mine.keys[:, :, start:length], mine.values[:, :, start:length])
            if free:
                mine.keys = mine.values = torch.empty(0)


def empty_out(cache: DynamicCache) -> None:
    """Free the tensors of `cache`; `append_to` can fill it again."""
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicSlidingWindowLayer:
            cache.layers[index] = DynamicSlidingWindowLayer(sliding_window=layer.sliding_window)
        else:
            cache.layers[index] = type(layer)()


class UnchangedCache(DynamicCache):
    """Lets a forward pass attend to the tokens of another cache without adding to them."""

    def __init__(self, source: DynamicCache) -> None:
        super().__init__()
        self.layers = source.layers

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        return copy.copy(self.layers[layer_idx]).update(key_states, value_states)
