"""The `"gather"` strategy: each linear reads its base weight and the routed experts, and writes neither."""

import functools
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import compiled, reference
from ..ops.reference import Operand
from ..routing.choice import Choice
from ..routing.route import choose_by_row, widen
from ..routing.router import NORM_EPS, Router
from ..tuner.layer import AdaFuseLinear, is_plain_linear
from ..tuner.state import State
from .grouped import Group, GroupedExperts

HALF_TYPES = (torch.bfloat16, torch.float16)


class Gather:
    """A decoding step's route, in tensors whose addresses never change, and the way that layers apply it.

    Attributes:
        ops: The kernel package, or its PyTorch reference.
        route: int32 ids and fp32 weights `[rows, width]`.
        pinned: The caller's part of the route, for layers ahead of the router.
        stacked: Like `route`, of width 1, for each stacked expert after the first.
        routed: bool `[rows]`: where the router decides.
        launched: Whether a CUDA kernel has been launched.
    """

    strategy = "gather"

    def __init__(
        self, state: State, adapter: str | None, ops: ModuleType, rows: int, width: int, device: torch.device
    ) -> None:
        self.state, self.adapter, self.ops, self.device = state, adapter, ops, device
        self.operands = {layer: _operand(layer, adapter) for layer in state.layers if layer.acts(adapter)}
        self.routers = {layer: router for layer in state.layers if (router := layer.router(adapter)) is not None}
        self.early = {layer for layer in self.operands if adapter is not None and layer.early[adapter]}
        own_product = {layer for layer, operand in self.operands.items() if operand.weight is None}
        self._grouped = GroupedExperts(state.blocks, own_product - self.early)
        exact = state.model.dtype == torch.float64
        self._weight_dtype = torch.float64 if exact else torch.float32
        self.route, self.pinned = self._empty_route(rows, width), self._empty_route(rows, width)
        self.stacked: list[tuple[Tensor, Tensor]] = []
        self._mlp_input: Tensor | None = None
        self.routed = torch.zeros(rows, dtype=torch.bool, device=device)
        self.counters = ops.new_counters(device)
        self.launched = False
        self._chained = False

    @property
    def held_bytes(self) -> int:
        return 0

    def begin(self, choice: Choice) -> None:
        """Start a call."""
        with torch.inference_mode(False):
            self.stacked = self.stacked or [self._empty_route(len(self.routed), 1) for _ in choice.stacked]
        for buffers, place in zip((self.pinned, *self.stacked), (choice, *choice.stacked), strict=True):
            pins = place.pinned_route(self.device, self._weight_dtype)
            _fill(buffers, self._empty_route(1, 1) if pins is None else (pins.ids[:, 0], pins.weights[:, 0]))
        self.follow(choice)

    def follow(self, choice: Choice) -> None:
        """Route the next steps as `choice` says, which undoes `force`."""
        _fill(self.route, self.pinned)
        self.routed.copy_(choice.routed_rows(self.device).flatten())

    def force(self, ids: Tensor, weights: Tensor) -> None:
        """Give the next step this route, `[rows, width]`, in place of the router's."""
        _fill(self.route, (ids, weights))
        self.routed.zero_()

    def before_step(self) -> None:
        """The host's work for a step, which a graph doesn't replay."""

    def finish(self) -> None:
        """End a call, however it went."""

    def stepping(self) -> AbstractContextManager[None]:
        """Have the model's layers call `linear`."""
        self._chained = False
        return self.state.channel.driving(self)

    def linear(self, layer: AdaFuseLinear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if layer in self.routers:
            self.run_router(self.routers[layer], x.reshape(-1, x.shape[-1]))
        if self.adapter in layer.opens_mlp:
            self._mlp_input = x
        if (operand := self.operands.get(layer)) is None:
            return layer.base_layer(x, *args, **kwargs)
        if self.adapter in layer.bottlenecks:
            return self._bottleneck(operand, layer.base_layer(x, *args, **kwargs))
        return self._adapted(layer, operand, x, *args, **kwargs)

    def run_router(self, router: Router, x: Tensor) -> None:
        if self._takes(x) and not torch.compiler.is_compiling():
            weight, bias = router.weight.float(), router.bias.float()
            self.ops.route(x.contiguous(), weight, bias, router.top_k, NORM_EPS, self.routed, self.route)
        else:
            _fill(self.route, choose_by_row(self.routed[:, None], router.pick(router(x)), self.route))
        self._chained = False  # a chained kernel reads the route before the kernel ahead of it has ended

    def launch(self, x: Tensor, layers: tuple[nn.Module, ...], **options: Any) -> Tensor:
        """One `sgmm_linear` for plain linears that share the input `x`, with or without experts."""
        operands = [self.operands.get(layer) or Operand(layer.weight, layer.bias) for layer in layers]  # type: ignore
        route = self.pinned if self.early.intersection(layers) else self.route
        return self._launch(x, operands, route, **options)

    def _launch(self, x: Tensor, operands: list[Operand], route: tuple[Tensor, Tensor], **options: Any) -> Tensor:
        chained, self._chained, self.launched = self._chained, True, True
        return self.ops.sgmm_linear(x, operands, route, self.counters, chained=chained, **options)

    def _adapted(self, layer: AdaFuseLinear, operand: Operand, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        flat, base = x.reshape(-1, x.shape[-1]), None
        if torch.is_autocast_enabled(x.device.type):
            flat = flat.to(torch.get_autocast_dtype(x.device.type))
        route = self.pinned if layer in self.early else self.route
        if operand.weight is None or operand.weight.dtype != flat.dtype:
            if self._takes(flat) and not (args or kwargs or torch.compiler.is_compiling()):
                return self._grouped.output(layer, x, functools.partial(self._experts_only, flat.contiguous(), route))
            base = layer.base_layer(x, *args, **kwargs).reshape(len(flat), -1)
            flat, operand = flat.to(base.dtype), Operand(None, None, *operand[2:])
        if not self._takes(flat) or (torch.compiler.is_compiling() and not isinstance(operand.a, Tensor)):
            y = reference.sgmm_linear(flat, [operand], route, residual=base)
        elif torch.compiler.is_compiling():
            y = compiled.sgmm_linear(flat, *operand, *route, self.counters, base)
            self.launched = True
        else:
            y = self._launch(flat.contiguous(), [operand], route, residual=None if base is None else base.contiguous())
        return y.view(*x.shape[:-1], -1)

    def _bottleneck(self, operand: Operand, output: Tensor) -> Tensor:
        """Down, GELU and up are one launch, which adds to the base layer's `output`."""
        y, beside, self._mlp_input = output.reshape(-1, output.shape[-1]).contiguous(), self._mlp_input, None
        for route in (self.route, *self.stacked):
            x = y if beside is None else beside.reshape(y.shape).to(y.dtype).contiguous()
            if self._takes(x) and not torch.compiler.is_compiling():
                y = self._launch(x, [operand], route, gelu=True, residual=y)
            else:
                y = reference.sgmm_linear(x, [operand], route, gelu=True, residual=y)
        return y.view(output.shape)

    def _experts_only(self, x: Tensor, route: tuple[Tensor, Tensor], group: Group) -> Tensor:
        self._chained = False
        shares = self._launch(x, [Operand(None, None, *self.operands[layer][2:]) for layer in group], route)
        self._chained = False
        return shares

    def _takes(self, x: Tensor) -> bool:
        return self.counters is not None and x.dtype in HALF_TYPES

    def _empty_route(self, rows: int, width: int) -> tuple[Tensor, Tensor]:
        ids = torch.full((rows, width), -1, dtype=torch.int32, device=self.device)
        return ids, torch.zeros(rows, width, dtype=self._weight_dtype, device=self.device)


def _fill(buffers: tuple[Tensor, Tensor], route: tuple[Tensor, Tensor]) -> None:
    for buffer, values in zip(buffers, widen(*route, buffers[0].shape[-1]), strict=True):
        buffer.copy_(values)


def _operand(layer: AdaFuseLinear, adapter: Any) -> Operand:
    """Without a weight if the base layer has to do its own product, as a quantized or transposed one does."""
    base: Any = layer.base_layer
    a, b = (bank.stack for bank in layer.banks(adapter))
    if (ranks := layer.live_ranks.get(adapter)) is None and adapter in layer.ranks:
        ranks = torch.tensor(layer.ranks[adapter], dtype=torch.int32, device=a.device)
    plain = is_plain_linear(base) and isinstance(base, nn.Linear) and base.weight.is_contiguous()
    if plain and adapter not in layer.bottlenecks:
        return Operand(base.weight, base.bias, a, b, ranks, layer.scaling[adapter])
    return Operand(None, None, a, b, ranks, layer.scaling[adapter])
