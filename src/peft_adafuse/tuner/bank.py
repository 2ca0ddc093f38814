"""One factor of every expert of a layer. PEFT needs it to be a module, not a parameter."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from ..ops.quantized import Quantized, Stacked, expanded
from .tensor_parallel import whole


class Bank(nn.Module):
    """`weight` is a parameter `[experts, rank, features]`; or if quantized, a buffer of codes beside `scales`."""

    weight: Tensor
    scales: Tensor | None

    def __init__(self, stack: Stacked, trainable: bool = True) -> None:
        super().__init__()
        self.features = stack.shape[-1]
        if isinstance(stack, Quantized):
            self.register_buffer("weight", stack.codes)
        else:
            self.weight = nn.Parameter(stack, trainable)
        self.register_buffer("scales", stack.scales if isinstance(stack, Quantized) else None)

    @classmethod
    def new(cls, experts: int, rank: int, features: int, bound: float, bits: int | None) -> Self:
        """Uniform within `bound`. Quantized banks start as zeros, to be loaded."""
        if bits:
            return cls(Quantized.zeros(experts, rank, features, bits))
        bank = cls(torch.zeros(experts, rank, features))
        if bound:
            nn.init.uniform_(bank.weight, -bound, bound)
        return bank

    @property
    def stack(self) -> Stacked:
        """The live tensors."""
        return self.weight if self.scales is None else Quantized(self.weight, self.scales, self.features)

    def values(self) -> Tensor:
        """The whole bank as plain numbers, however it is stored or sharded."""
        return expanded(whole(self.stack)).detach()

    def forward(self, x: Tensor, product: Callable[[Tensor, Stacked], Tensor]) -> Tensor:
        """`product(x, stack)`. Offloading and sharding libraries keep the stack in place only during this call."""
        return product(x, self.stack)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes and scales follow `model.to(...)` to another device, but keep their dtypes."""

        def keep_dtype(tensor: Tensor) -> Tensor:
            return moved if (moved := fn(tensor)).dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(fn if self.scales is None else keep_dtype, recurse)

    def extra_repr(self) -> str:
        bits = f", bits={stack.bits}" if isinstance(stack := self.stack, Quantized) else ""
        return "experts={}, rank={}, features={}".format(*stack.shape) + bits
