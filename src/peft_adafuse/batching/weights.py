"""Tells whether a model's weights have changed, which ends the reuse of its prefixes."""

import torch
from torch import Tensor

from .._compat.torch import own_tensors
from ..engine.inspection import Inspection
from ..tuner.bank import Bank
from ..tuner.state import State


def checksum(state: State, inspection: Inspection) -> list[int]:
    """A sum over each tensor's bits, because PyTorch's version counters miss a write through `.data`.

    A pool's slots are left out: a prefix's key names the LoRAs that made it.
    """
    pooled = state.residency is not None
    modules = [module for module in inspection.modules if not (pooled and isinstance(module, Bank))]
    sums = [_sum_of_bits(tensor.data) for module in modules for tensor in own_tensors(module) if tensor.numel()]
    return torch.stack([one.to(state.model.device) for one in sums]).tolist()


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Sums that differ by position, so that moving values about, as swapping two experts does, changes the result."""
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized weight
        return sum(_sum_of_bits(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])  # type: ignore
    rows = tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1).contiguous().view(torch.uint8)
    whole_words = rows.shape[1] % 8 == 0 and rows.data_ptr() % 8 == 0
    sums = (rows.view(torch.long) if whole_words else rows).sum(1)
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()
