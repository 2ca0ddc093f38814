"""How a base layer stores its weight, and whether the kernels can read it where it lies."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..tuner.layer import is_plain_linear
from .packed import Packed, rounds_inputs_to_fp8

FP8_DRIFT = torch.finfo(torch.float8_e4m3fn).eps / 2


def kernel_weight(module: nn.Module, ops: ModuleType) -> tuple[Tensor, Tensor | None] | None:
    """The weight `[out, in]` and the bias for `ops`; `None` if the layer must do its own product."""
    if isinstance(module, nn.Linear) and is_plain_linear(module) and module.weight.is_contiguous():
        return module.weight, module.bias
    return None


def is_kernel_linear(module: nn.Module, ops: ModuleType, dtype: torch.dtype) -> bool:
    """Whether the kernels can do the product of `module` in a model that computes in `dtype`."""
    found = kernel_weight(module, ops)
    return found is not None and can_multiply(*found, dtype, on_kernels=True)


def can_multiply(weight: Any, bias: Tensor | None, dtype: torch.dtype, on_kernels: bool) -> bool:
    """Whether we can do the product with what `kernel_weight` found, for inputs of `dtype`.

    Only a direct call of the kernels reads a packed weight: PyTorch's operations and `torch.compile` don't.
    """
    if weight is None or (bias is not None and bias.dtype != dtype):
        return False
    return on_kernels and weight.takes(dtype) if isinstance(weight, Packed) else weight.dtype == dtype


def input_drift(model: nn.Module) -> float:
    """How far a block of the stock model may drift from ours because its library quantizes the layers' inputs."""
    return FP8_DRIFT if any(map(rounds_inputs_to_fp8, model.modules())) else 0.0


def large_product(x: Tensor, weight: Tensor, bias: Tensor | None, ops: ModuleType) -> Tensor:
    """A base layer's output in a large step."""
    return functional.linear(x, weight, bias)
