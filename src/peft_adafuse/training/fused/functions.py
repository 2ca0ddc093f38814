"""The kernels as functions that autograd can differentiate. The base's own tensors get no gradient."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from ...engine.families.description import Norm
from ...ops.reference import Operand


class Projection(NamedTuple):
    """Linear layers that share an input. One without a weight has only experts, and adds them to the residual.

    Attributes:
        groups: The route, as the kernels take it; `None` if no layer has experts.
        glu: The activation, if the result is that of the first layer times the second. Both must have experts.
        shrunk: Is filled with the products with A, unless it has them from the pass that this one repeats.
        is_thrown_away: Whether nothing that it saves will be used: there are no gradients, or a checkpoint drops it.
        is_unused: Whether nothing will read the result, as at the end of a block that is computed again.
        targets: For banks that autograd doesn't follow, where the gradients of each A and B go.
    """

    ops: ModuleType
    layers: Sequence[Operand]
    groups: object
    glu: str | None
    shrunk: list[Tensor]
    is_thrown_away: bool = False
    is_unused: bool = False
    targets: Sequence[Tensor] | None = None


def project(how: Projection, x: Tensor, weights: Tensor | None, residual: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each layer's output, or the one that is gated.

    Args:
        weights: The route's, which get a gradient. Their values are read from `how.groups`.
        residual: Is added to the output of a lone layer, which must have experts.
    """
    banks = [bank for layer in how.layers if layer.a is not None for bank in (layer.a, layer.b)]
    return _Project.apply(how, x, weights, residual, *banks)


class _Project(Function):
    @staticmethod
    def forward(
        ctx: Any, how: Projection, x: Tensor, weights: Tensor | None, residual: Tensor | None, *banks: Tensor
    ) -> Any:
        ops, layers = how.ops, how.layers
        adapted = [layer for layer in layers if layer.a is not None]
        shrunk = _shrink(how, x, adapted) if adapted and not how.is_unused else None
        if how.is_unused:
            outputs = bases = [x.new_empty(len(x), len(layer.weight)) for layer in layers]  # type: ignore[arg-type]
        elif layers[0].weight is None:
            outputs = bases = [ops.sgmm_expand([residual], layers, shrunk)]
        else:
            outputs = bases = [
                functional.linear(x, _values(ops, one.weight, x), _values(ops, one.bias, x)) for one in layers
            ]
            if how.glu:
                outputs = [ops.sgmm_expand(bases, layers, shrunk, glu=how.glu, in_place=not how.is_thrown_away)]
            elif adapted:
                own = [base for base, layer in zip(bases, layers, strict=True) if layer.a is not None]
                ops.sgmm_expand(own, adapted, shrunk, residual=residual, in_place=True)
        ctx.how = how._replace(layers=[layer._replace(a=None, b=None) for layer in layers], shrunk=[])
        ctx.adapted = [layer.a is not None for layer in layers]
        if adapted:
            ctx.save_for_backward(x, *how.shrunk, *banks, *(bases if how.glu else ()))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> Any:
        how, (_, of_x, of_weights, of_residual, *of_banks) = ctx.how, ctx.needs_input_grad
        ops, grads, x_grad, weight_grads, bank_grads = how.ops, [*map(_in_rows, given)], None, None, of_banks
        if of_banks:
            x, hidden, plain, *saved = ctx.saved_tensors
            if how.glu:
                grads = ops.glu_grad(*saved[-2:], grads[0].contiguous(), how.glu).chunk(2, 1)
            chosen = [index for index, adapted in enumerate(ctx.adapted) if adapted]
            layers = [how.layers[at]._replace(a=saved[2 * n], b=saved[2 * n + 1]) for n, at in enumerate(chosen)]
            new = [*map(torch.empty_like, saved[: len(of_banks)])] if any(of_banks) else None
            x_grad, weight_grads = ops.expert_grads(
                x, [grads[at] for at in chosen], layers, how.groups, (hidden, plain), of_x=of_x, out=new or how.targets
            )
            bank_grads = new or [None] * len(of_banks)
        for grad, layer in zip(grads, how.layers, strict=True) if of_x and how.layers[0].weight is not None else ():
            weight = _values(ops, layer.weight, grad)
            x_grad = grad @ weight if x_grad is None else x_grad.addmm_(grad, weight)
        return None, x_grad, weight_grads if of_weights else None, given[0] if of_residual else None, *bank_grads


def _shrink(how: Projection, x: Tensor, layers: Sequence[Operand]) -> Any:
    if how.shrunk:
        return how.ops.pack_again(how.shrunk[0], layers, how.groups)
    plain = x.new_empty(how.ops.hidden_shape([layer.a for layer in layers], how.groups))
    shrunk = how.ops.sgmm_shrink(x, layers, how.groups, plain=plain)
    how.shrunk.extend([shrunk.hidden, plain])
    return shrunk


class Gated(Function):
    """`activation(a) * b`."""

    @staticmethod
    def forward(ctx: Any, ops: ModuleType, a: Tensor, b: Tensor, activation: str) -> Tensor:
        ctx.ops, ctx.activation = ops, activation
        ctx.save_for_backward(a, b)
        return ops.sgmm_expand([a, b], [Operand(None)] * 2, None, glu=activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *ctx.ops.glu_grad(*ctx.saved_tensors, grad.contiguous(), ctx.activation).chunk(2, 1), None


class Normalise(Function):
    """Gives the norm in `dtype`, and `x` itself, so that one launch also adds up a residual stream's gradients."""

    @staticmethod
    def forward(ctx: Any, ops: ModuleType, x: Tensor, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        ctx.ops, ctx.norm = ops, norm
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return ops.rms_norm(x, *norm, dtype=dtype), x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, other: Tensor | None) -> Any:
        if grad is not None:
            other = ctx.ops.rms_norm_grad(
                *ctx.saved_tensors, *ctx.norm, grad.contiguous(), None if other is None else other.contiguous()
            )
        return None, other, None, None


class Rotate(Function):
    """`rotate_heads` on the queries, and on the keys if there are any. `options` are its other arguments."""

    @staticmethod
    def forward(ctx: Any, ops: ModuleType, options: tuple[int, Any, Any], *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.ops, ctx.options = ops, options
        if options[2] is not None:  # only a norm's gradient depends on its input
            ctx.save_for_backward(*parts)
        return tuple(ops.rotate_heads(parts, *options))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        grads = tuple(map(_in_rows, grads))
        parts = ctx.saved_tensors or [grad.flatten(1) for grad in grads]
        return None, None, *(grad.flatten(1) for grad in ctx.ops.rotate_heads(parts, *ctx.options, grads))


def _in_rows(grad: Tensor) -> Tensor:
    return grad if grad.stride(-1) == 1 else grad.contiguous()


def _values(ops: ModuleType, stored: Any, like: Tensor) -> Any:
    """A weight or a bias in the dtype of `like`. One that is packed or in fp32 is so only for this one product."""
    if stored is None or isinstance(stored, Tensor):
        return stored if stored is None or stored.dtype == like.dtype else stored.to(like.dtype)
    return ops.unpack(stored, like.new_empty(0, stored.shape[1]))
