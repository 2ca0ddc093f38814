"""How a base layer stores its weight, and whether the kernels can read it where it lies."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops import reference
from ..tuner.layer import is_plain_linear
from .packed import Packed, packed_weight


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


def can_multiply(weight: Any, bias: Tensor | None, dtype: torch.dtype, on_kernels: bool) -> bool:
    """Whether we can do the product with what `kernel_weight` found, for inputs of `dtype`.

    Only a direct call of the kernels reads a packed weight: PyTorch's operations and `torch.compile` don't.
    """
    if isinstance(weight, Packed):
        return on_kernels and weight.takes(dtype)
    return weight is not None and weight.dtype == dtype and (bias is None or bias.dtype == dtype)


def large_product(x: Tensor, weight: Tensor | Packed, bias: Tensor | None, ops: ModuleType) -> Tensor:
    """A base layer's output in a large step. A packed weight is in 16 bits only for this one product."""
    if isinstance(weight, Packed):
        return functional.linear(x, ops.unpack(weight, x), None if bias is None else bias.to(x.dtype))
    return functional.linear(x, weight, bias)
