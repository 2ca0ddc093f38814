"""The language-model loss, a chunk of tokens at a time, and logits that are computed only for whoever reads them."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

CHUNK_BYTES = 640 << 20
"""Of logits. With 152,000 tokens in the vocabulary that is 2,048 rows, from where on larger products gain nothing."""


class Head(NamedTuple):
    """Logits are `cap * tanh(factor * linear(x) / cap)`, with the product in `dtype`. Its tensors are frozen."""

    ops: ModuleType
    dtype: torch.dtype
    weight: Tensor
    bias: Tensor | None
    factor: float
    cap: float | None

    def narrowed(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.to(self.dtype), None if self.bias is None else self.bias.to(self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            logits = functional.linear(hidden.to(self.dtype), *self.narrowed())
        logits = logits if self.factor == 1 else logits * self.factor
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


class SummedLoss(Function):
    """The sum of the losses of `x`, `[tokens, features]`. Each chunk's logits also give its gradient at once."""

    @staticmethod
    def forward(ctx: Any, head: Head, x: Tensor, labels: Tensor) -> Tensor:
        (weight, bias), grad, losses = head.narrowed(), torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        rows = max(256, CHUNK_BYTES // (2 * len(weight)) // 256 * 256)
        for chunk in (slice(start, start + rows) for start in range(0, len(x), rows)):
            logits = functional.linear(x[chunk], weight, bias)
            losses[chunk] = head.ops.cross_entropy(logits, labels[chunk], head.factor, head.cap)
            if ctx.needs_input_grad[1]:
                torch.mm(logits, weight, out=grad[chunk])
            del logits
        ctx.save_for_backward(grad)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> Any:
        (grad,) = ctx.saved_tensors
        return None, (grad.float() * given).to(grad.dtype), None


class LazyLogits:
    """Is in an output in place of its logits. Libraries that walk through an output pass it on, and compute nothing."""

    def __init__(self, compute: Callable[[], Tensor], dtype: torch.dtype) -> None:
        self._compute, self.dtype, self._with_grad = compute, dtype, torch.is_grad_enabled()

    @functools.cached_property
    def tensor(self) -> Tensor:
        with torch.set_grad_enabled(self._with_grad):
            return self._compute().to(self.dtype)

    def float(self) -> "LazyLogits":
        """Accelerate widens every output of a model under autocast."""
        with torch.set_grad_enabled(self._with_grad):
            return LazyLogits(self._compute, torch.float32)


def with_loss(output: Any, loss: Tensor, logits: LazyLogits) -> Any:
    """A model's `output` with these two. However `logits` is asked for by name or place, it is a tensor."""
    stock: Any = type(output)
    return _lazy_type(stock)(**{**output, "loss": loss, "logits": logits})


@functools.cache
def _lazy_type(stock: Any) -> Any:
    def real(value: Any) -> Any:
        return value.tensor if isinstance(value, LazyLogits) else value

    class Lazy(stock):
        _is_built = False

        def __post_init__(self) -> None:
            super().__post_init__()
            self._is_built = True

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return real(value) if name == "logits" and self._is_built else value

        def __getitem__(self, key: Any) -> Any:
            value = (dict(self.items()) if isinstance(key, str) else tuple(self.values()))[key]
            return tuple(map(real, value)) if isinstance(key, slice) else real(value)

        def get(self, key: str, default: Any = None) -> Any:
            return real(super().get(key, default))

        def __reduce__(self) -> Any:
            return stock, ({key: self[key] for key in self},)

    Lazy.__name__ = Lazy.__qualname__ = stock.__name__
    return Lazy
