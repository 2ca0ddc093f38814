"""How a base layer stores its weight, and whether the kernels can read it where it lies."""

from collections.abc import Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ...ops import reference
from ...tuner.layers.linear import AdaFuseLinear, is_plain_linear, linear_features
from .packed import Packed, packed_weight

_ON_THE_CURRENT_STREAM = {
    *("MarlinLinear", "MacheteLinear", "TritonV2Linear", "TorchLinear"),
    *("AwqMarlinLinear", "AwqMacheteLinear", "AwqGEMMTritonLinear", "AwqTorchLinear"),
}
"""gptqmodel's layers whose source launches everything there. ExLlama's and AWQ's own kernels use the default stream."""


def why_no_capture(model: Any) -> str | None:
    """A capture misses a kernel on another stream without any error, and its graph then gives garbage."""
    if model.device.type != "cuda" or not getattr(model, "is_quantized", False):
        return None
    for module in model.modules():
        foreign = linear_features(module) is not None and not isinstance(module, nn.Linear | Conv1D | AdaFuseLinear)
        if foreign and (name := type(module).__name__) not in _ON_THE_CURRENT_STREAM:
            return f"a CUDA graph may miss the kernels of its {name} layers"
    return None


def kernel_weight(module: nn.Module, ops: ModuleType) -> tuple[Any, Any] | None:
    """The weight `[out, in]`, plain or `Packed`, and the bias; `None` if the layer must do its own product."""
    if isinstance(module, nn.Linear) and is_plain_linear(module) and module.weight.is_contiguous():
        return module.weight, module.bias
    packed = None if ops is reference else packed_weight(module)
    return None if packed is None else (packed, module.bias)


def is_kernel_linear(module: nn.Module, ops: ModuleType, dtype: torch.dtype) -> bool:
    """Whether the kernels can do the product of `module` in a model that computes in `dtype`."""
    found = kernel_weight(module, ops)
    return found is not None and can_multiply(*found, dtype, on_kernels=True)


def can_multiply(weight: Tensor | Packed | None, bias: Tensor | None, dtype: torch.dtype, on_kernels: bool) -> bool:
    """Whether we can do the product with what `kernel_weight` found, for inputs of `dtype`.

    Only a direct call of the kernels reads a packed weight: PyTorch's operations and `torch.compile` don't.
    """
    if isinstance(weight, Packed):
        return on_kernels and weight.takes(dtype)
    return weight is not None and weight.dtype == dtype and (bias is None or bias.dtype == dtype)


def storage_of(weight: Any) -> Hashable:
    """Equal for the weights that one launch can read together."""
    if isinstance(weight, Packed):
        return weight.format, weight.group, weight.scales.dtype, weight.nested is None
    return weight.dtype


def large_product(x: Tensor, weight: Tensor | Packed, bias: Tensor | None, ops: ModuleType) -> Tensor:
    """A base layer's output in a large step. A packed weight is in 16 bits only for this one product."""
    if isinstance(weight, Packed):
        return functional.linear(x, ops.unpack(weight, x), None if bias is None else bias.to(x.dtype))
    return functional.linear(x.to(weight.dtype), weight, bias).to(x.dtype)
