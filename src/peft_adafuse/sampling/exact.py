"""Sums and orders over a row of logits that don't depend on how PyTorch shares out the work among rows."""

import torch
from torch import Tensor

_UNITS = 2.0**34
"""In the likeliest token's weight. Half a million whole numbers up to this add up exactly in float64."""


def in_whole_units(weights: Tensor) -> Tensor:
    """In place, for weights of at most 1."""
    return weights.mul_(_UNITS).round_()


def log_softmax(logits: Tensor) -> Tensor:
    shifted = logits - logits.amax(-1, keepdim=True)
    total = in_whole_units(shifted.exp()).sum(-1, keepdim=True, dtype=torch.float64)
    return shifted.sub_((total / _UNITS).log().to(logits.dtype))


def topk(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of fp32 values. Equal ones come in the order of their indices."""
    bits = values.view(torch.int32).long()
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) << 32
    indices = keys.sub_(torch.arange(values.shape[1], device=values.device)).topk(count).indices
    return values.gather(1, indices), indices
