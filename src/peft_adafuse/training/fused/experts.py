"""The experts on our kernels, in a pass that runs the model's own modules."""

from types import ModuleType

import torch
from torch import Tensor

from ...engine.executors.linears import HALF_TYPES
from ...ops.quantized import Stacked
from ...ops.reference import Operand
from ...routing.route import Route
from ...tuner.layers.linear import AdaFuseLinear
from .blocks import PackedRoute
from .functions import Projection, project
from .report import Notes


def why_not_on_kernels(layer: AdaFuseLinear, adapter: str) -> str | None:
    bank = layer.banks(adapter)[1]
    if layer.setup(adapter).bottleneck:
        return "its experts are bottlenecks"
    if bank.scales is not None:
        return "its experts are quantized"
    return "its experts have DoRA's scales or biases" if bank.vectors else None


class KernelExperts:
    """Stands in for `AdaFuseLinear.add_experts` during one pass, and its repeats under checkpointing.

    Args:
        shape: The pass's rows and columns.
        experts: How many a bank has.
    """

    def __init__(self, ops: ModuleType, shape: tuple[int, int], experts: int, notes: Notes) -> None:
        self._ops, self._shape, self._experts, self._notes = ops, shape, experts, notes
        self._routes: dict[Tensor, tuple[PackedRoute, Tensor]] = {}

    @torch.compiler.disable
    def __call__(self, layer: AdaFuseLinear, y: Tensor, x: Tensor, adapter: str, route: Route) -> Tensor:
        if not self._notes.allows(why_not_on_kernels(layer, adapter) or self._why_not(layer, y, x, route)):
            return layer.add_experts(y, x, adapter, route)
        self._notes.experts = True
        if route.ids not in self._routes:
            ids, values = (
                part.expand(*self._shape, -1).flatten(0, 1).contiguous() for part in (route.ids, route.weights)
            )
            self._routes[route.ids] = PackedRoute.of(self._ops, ids, values.detach(), self._experts), ids.clamp(min=0)
        (groups, _), ids = self._routes[route.ids]
        weights = (
            route.gates.flatten(0, 1).gather(1, ids) if route.gates.requires_grad else None
        )  # as checkpoints pass it
        x = layer.adafuse_dropout[adapter](x) if adapter in layer.adafuse_dropout else x
        x, base = x.to(y.dtype).reshape(len(ids), -1).contiguous(), y.reshape(len(ids), -1).contiguous()

        def with_both(a: Stacked, b: Stacked) -> Tensor:
            how = Projection(self._ops, [Operand(None, None, a, b, None, layer.setup(adapter).scale)], groups, None, [])
            return project(how, x, weights, base)[0].view(y.shape)

        down, up = layer.banks(adapter)  # sharding libraries keep a bank in place only during its call
        return down(x, lambda _, a: up(x, lambda _, b: with_both(a, b)))

    def _why_not(self, layer: AdaFuseLinear, y: Tensor, x: Tensor, route: Route) -> str | None:
        if y.dtype not in HALF_TYPES:
            return f"a layer computes in {y.dtype}"
        if y.device != route.ids.device:
            return "the model is spread over several devices"
        tokens = self._shape[0] * self._shape[1]
        if (x.numel(), y.numel()) != (tokens * layer.in_features, tokens * layer.out_features) or layer.is_head:
            return "a layer sees only some tokens or features"
        return None
