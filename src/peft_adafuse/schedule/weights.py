"""Tells whether a model's weights have changed, which ends the reuse of its prefixes."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._compat.torch import own_tensors
from ..engine.inspection import Inspection
from ..tuner.layers.bank import Bank
from ..tuner.state import State

_WIDTH = 4096
_ROWS = 4096
"""Rows at a time, whose products take 128 MiB."""


def checksum(state: State, inspection: Inspection) -> Tensor:
    """Sums over each tensor's bits, because PyTorch's version counters miss a write through `.data`.

    A pool's slots are left out: a prefix's key names the LoRAs that made it.
    """
    pooled, device = state.residency is not None, state.model.device
    modules = [module for module in inspection.modules if not (pooled and isinstance(module, Bank))]
    tensors = [tensor.data for module in modules for tensor in own_tensors(module) if tensor.numel()]
    return torch.cat([sums.to(device) for tensor in tensors for sums in _sums(tensor)])


def _sums(tensor: Tensor) -> Iterator[Tensor]:
    """One for each row of words. Each place in a row has a factor of its own, so values that only move count too.

    Words have 32 bits and sums 64. With equal sizes, two flips of a word's top bit would cancel.
    """
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized weight
        for name in tensor.__tensor_flatten__()[0]:
            yield from _sums(getattr(tensor, name))
        return
    data = tensor.contiguous().view(-1).view(torch.uint8)
    words = data.view(torch.int32) if len(data) % 4 == data.storage_offset() % 4 == 0 else data
    factors, rest = _factors(words.device), len(words) % _WIDTH
    if rest:
        yield (words[-rest:] * factors[:rest]).sum(0, keepdim=True)
    if rest < len(words):
        for rows in words[: len(words) - rest].view(-1, _WIDTH).split(_ROWS):
            yield (rows * factors).sum(1)


@functools.cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return (torch.randint(1 << 62, (_WIDTH,), generator=generator, device="cpu") | 1).to(device)
