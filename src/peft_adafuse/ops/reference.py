"""The SGMM kernels in PyTorch, with the same arguments. They serve CPUs, and dtypes that the kernels don't take."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .masked import add_masked_experts
from .quantized import Stacked, expanded


class Operand(NamedTuple):
    """A linear layer as SGMM sees it: live tensors, never copies.

    Attributes:
        weight: `[out, in]`; `None` for the experts-only form.
        a: `[experts, rank, in]`; `None` for a layer without experts.
        b: `[experts, rank, out]`.
        ranks: int32 `[experts]`, the part of each expert that isn't zero padding.
        b_first: Where its columns start in `b`, `gains` and `biases`, if it is one part of a joined layer.
        gains: fp32 `[experts, out]`: `W x` is multiplied by 1 plus the weighted sum of the chosen experts' rows.
        biases: fp32 `[experts, out]`: the weighted sum of the chosen experts' rows is added.
    """

    weight: Tensor | None
    bias: Tensor | None = None
    a: Stacked | None = None
    b: Stacked | None = None
    ranks: Tensor | None = None
    scale: float = 1.0
    b_first: int = 0
    gains: Tensor | None = None
    biases: Tensor | None = None


class SegmentTable(NamedTuple):
    layers: Sequence[Operand]
    targets: Sequence[Tensor]
    width: int
    subtract: bool


def new_counters(device: torch.device) -> None:
    """PyTorch's operations need no memory to meet in."""


def sgmm_linear(
    x: Tensor,
    layers: Sequence[Operand],
    route: tuple[Tensor, Tensor] | None,
    counters: None = None,
    *,
    gelu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """One layer's `W x + bias + experts(x)` for `x` of `[tokens, in]`, or without a weight, `residual + experts(x)`."""
    (layer,) = layers
    y = residual if layer.weight is None else functional.linear(x, layer.weight, layer.bias)
    assert y is not None
    if route is None or layer.a is None or layer.b is None:
        return y
    a, b, ids, weights = layer.a, layer.b, route[0].long().clamp(min=0), route[1]
    if layer.gains is not None:
        product = y if layer.bias is None else y - layer.bias
        y = (y + product * (layer.gains[ids] * weights[..., None]).sum(1)).to(y.dtype)
    if layer.biases is not None:
        y = (y + (layer.biases[ids] * weights[..., None]).sum(1)).to(y.dtype)
    if 2 * ids.numel() < a.shape[0]:  # copying the chosen experts then moves fewer bytes than reading them all
        a, b, ids = a[ids.flatten()], b[ids.flatten()], torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    gates = weights.new_zeros(len(x), a.shape[0]).scatter_add(1, ids, weights)
    return add_masked_experts(y, x, expanded(a), expanded(b), gates.unsqueeze(1), layer.scale, gelu)


def sgmm_merge(table: SegmentTable, route: tuple[Tensor, Tensor], old: tuple[Tensor, Tensor] | None = None) -> None:
    """Set every target to its layer's weight plus the experts of `route`, minus those of `old`, each `[width]`."""
    ids, weights = route if old is None else (torch.cat([route[0], old[0]]), torch.cat([route[1], -old[1]]))
    ids = ids.long().clamp(min=0)
    for layer, target in zip(table.layers, table.targets, strict=True):
        assert layer.weight is not None and isinstance(layer.a, Tensor) and isinstance(layer.b, Tensor)
        dtype = torch.promote_types(target.dtype, torch.float32)
        b = layer.b[ids].to(dtype) * (weights.to(dtype) * layer.scale)[:, None, None]
        with torch.autocast(target.device.type, enabled=False):
            target.copy_(torch.addmm(layer.weight.to(dtype), b.flatten(0, 1).T, layer.a[ids].flatten(0, 1).to(dtype)))
