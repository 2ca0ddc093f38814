"""How a base layer stores its weight, and whether the kernels can read it where it lies."""

from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..tuner.layer import is_plain_linear


def kernel_weight(module: nn.Module, ops: ModuleType) -> tuple[Tensor, Tensor | None] | None:
    """The weight `[out, in]` and the bias for `ops`; `None` if the layer must do its own product."""
    if isinstance(module, nn.Linear) and is_plain_linear(module) and module.weight.is_contiguous():
        return module.weight, module.bias
    return None


def is_kernel_linear(module: nn.Module, ops: ModuleType, dtype: torch.dtype) -> bool:
    """Whether the kernels can do the product of `module` in a model that computes in `dtype`."""
    found = kernel_weight(module, ops)
    return found is not None and all(part is None or part.dtype == dtype for part in found)


def large_product(x: Tensor, weight: Tensor, bias: Tensor | None, ops: ModuleType) -> Tensor:
    """A base layer's output in a large step."""
    return functional.linear(x, weight, bias)
