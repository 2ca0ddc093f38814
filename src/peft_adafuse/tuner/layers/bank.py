"""One factor of every expert of a layer. PEFT needs it to be a module, not a parameter."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from ...config import VECTORS
from ...ops.quantized import Quantized, Stacked, expanded
from .tensor_parallel import whole


def keeping_dtype(move: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `_apply`: a tensor follows `model.to(...)` to another device, but keeps its dtype."""
    return lambda tensor: moved if (moved := move(tensor)).dtype == tensor.dtype else tensor.to(moved.device)


class Bank(nn.Module):
    """`weight` is a parameter `[experts, rank, features]`; or if quantized, a buffer of codes beside `scales`.

    The bank of B may also have `gains` and `biases`: fp32 `[experts, features]`, as `Operand` defines them.

    Attributes:
        frozen: The experts that stay as they are while the bank trains.
        awaits_step: Whether it has had a training pass with frozen experts, and no optimizer's step since.
    """

    weight: Tensor
    scales: Tensor | None

    def __init__(self, stack: Stacked, trainable: bool = True) -> None:
        super().__init__()
        self.features = stack.shape[-1]
        self.frozen: tuple[int, ...] = ()
        self.awaits_step = False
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
    def vectors(self) -> dict[str, Tensor]:
        """Those of `gains` and `biases` that it has."""
        return {kind: self._buffers[kind] for kind in VECTORS if kind in self._buffers}  # type: ignore[misc]

    @property
    def stack(self) -> Stacked:
        """The live tensors."""
        return self.weight if self.scales is None else Quantized(self.weight, self.scales, self.features)

    def values(self) -> Tensor:
        """The whole bank as plain numbers, however it is stored or sharded."""
        return expanded(whole(self.stack)).detach()

    def forward(self, x: Tensor, product: Callable[[Tensor, Stacked], Tensor]) -> Tensor:
        """`product(x, stack)`. Offloading and sharding libraries keep the stack in place only during this call."""
        return product(x, self.learning())

    def learning(self) -> Stacked:
        """The stack for a pass, in which the frozen experts get no gradient."""
        if self.frozen and self.weight.requires_grad and torch.is_grad_enabled():
            self.awaits_step = True
            return torch.where(self.frozen_rows(self.weight.device), self.weight.detach(), self.weight)
        return self.stack

    def frozen_rows(self, device: torch.device) -> Tensor:
        """`[experts, 1, 1]`: true for the frozen ones."""
        rows = torch.zeros(len(self.weight), 1, 1, dtype=torch.bool, device="cpu")
        rows[list(self.frozen)] = True
        return rows.to(device, non_blocking=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes, scales and vectors keep their dtypes."""
        buffers, fixed = {id(buffer) for buffer in self._buffers.values()}, keeping_dtype(fn)
        return super()._apply(lambda tensor: (fixed if id(tensor) in buffers else fn)(tensor), recurse)

    def extra_repr(self) -> str:
        bits = f", bits={stack.bits}" if isinstance(stack := self.stack, Quantized) else ""
        return "experts={}, rank={}, features={}".format(*stack.shape) + bits
