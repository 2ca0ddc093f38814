"""Bases that `prepare_model_for_kbit_training` has widened: all that isn't quantized went from 16 bits to fp32.

The fused step computes in the dtype that the base was loaded in, and leaves the model as training needs it.
"""

from typing import Any

import torch
from torch import Tensor

from ..graphs import lasting_tensors
from .packed import packed_weight


def dtype_before_widening(model: Any) -> torch.dtype | None:
    """`None` for a base that isn't widened."""
    loaded_in = model.config.dtype
    if loaded_in not in (torch.bfloat16, torch.float16) or model.dtype != torch.float32:
        return None
    return loaded_in if any(packed_weight(module) is not None for module in model.modules()) else None


class NarrowCopies:
    """The gains and taps of a widened decoder in 16 bits. Each step refreshes them, so graphs follow the live ones."""

    def __init__(self, decoder: Any, dtype: torch.dtype) -> None:
        self._sources = [
            tensor
            for name, tensor in decoder.named_parameters()
            if name.endswith(("norm.weight", "conv1d.weight")) and tensor.dtype == torch.float32
        ]
        sizes = [tensor.numel() for tensor in self._sources]
        with lasting_tensors():
            self._all = torch.empty(sum(sizes), dtype=dtype, device=decoder.device)
            pieces = zip(self._sources, self._all.split(sizes), strict=True)
            self._copies = {source: piece.view(source.shape) for source, piece in pieces}

    def of(self, tensor: Tensor) -> Tensor:
        return self._copies.get(tensor, tensor)

    @torch.no_grad()
    def refresh(self) -> None:
        if self._sources:
            self._all.copy_(torch.cat([source.flatten() for source in self._sources]))
