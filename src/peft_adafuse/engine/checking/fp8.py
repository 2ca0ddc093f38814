"""Lets an engine be compared with a stock model whose FP8 layers round their inputs, which the kernels never do.

That rounding moves the logits of two random blocks by 11%, so no limit on the logits could tell it from a fault.
Each layer is therefore compared alone, and then passes on the product of its unrounded input.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..storage.packed import Packed, packed_weight

LIMIT = 2 * torch.finfo(torch.float8_e4m3fn).eps
"""Rounding its input moves one layer's output by about 3%."""


@contextmanager
def unrounded_inputs(model: nn.Module) -> Iterator[None]:
    """For this thread. A layer raises if its own output isn't near the product with the weight as we read it."""
    with ExitStack() as hooks:
        for module in model.modules():
            if (weight := packed_weight(module)) is not None and weight.format == "fp8":
                hooks.enter_context(
                    module.register_forward_hook(functools.partial(_product, weight, threading.get_ident()))
                )
        yield


def _product(weight: Packed, thread: int, module: Any, args: tuple[Tensor, ...], own: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or threading.get_ident() != thread:
        return own
    rows, columns = (
        torch.arange(size, device=own.device) // group for size, group in zip(weight.shape, weight.group, strict=True)
    )
    scales = weight.scales.view(-(-len(weight) // weight.group[0]), -1)
    values = (weight.codes.float() * scales[rows][:, columns]).to(own.dtype)
    exact = functional.linear(args[0].to(own.dtype), values, None if module.bias is None else module.bias.to(own.dtype))
    if (error := float((own - exact).float().norm() / exact.float().norm())) > LIMIT:
        raise ArithmeticError(f"a {type(module).__name__} is {error:.0%} from the product with its weight")
    return exact
