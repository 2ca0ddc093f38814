"""One fused pass through the decoder: embeddings, the way to the router, and the rest, from a graph if that pays."""

import torch
from torch import Tensor, nn

from ...engine.families.description import Layers
from ...routing.route import Route
from ...tuner.layers.linear import AdaFuseLinear
from ...tuner.passes.forward_pass import ForwardPass
from ...tuner.state import State
from .blocks import Blocks, PackedRoute, Shared, Treatment
from .captured import Tail, TailGraphs
from .packing import Packing
from .report import Notes
from .stack import BlockStack


def run_decoder(
    state: State, stack: BlockStack, current: ForwardPass, packing: Packing, tokens: Tensor, notes: Notes
) -> Tensor:
    """The last hidden states, `[rows, columns, features]`, with zeros on padding."""
    adapter, learns = current.adapter, torch.is_grad_enabled()
    checkpointed = tuple(learns and getattr(block, "gradient_checkpointing", False) for block in state.blocks)
    live, dropouts = _as_it_trains(state, stack, adapter)
    settings, routes, shared = Treatment(checkpointed, dropouts, {}), _Routes(stack, current, packing), Shared()
    embedded, for_blocks = stack.architecture.embed(tokens)
    x, for_blocks = packing.pack(embedded), None if for_blocks is None else packing.pack(for_blocks)
    with torch.autocast(x.device.type, enabled=False):
        x = Blocks(live, settings, packing.sequences, routes.ahead, for_blocks).run(live.ahead, x, shared)
        ids, weights = routes.places(current.route)
        tail = Tail(x, for_blocks, ids, weights, packing.sequences, current.choice.num_experts)
        if learns and live is stack and not (dropouts or shared) and current.route is not None:
            if not isinstance(graphs := state.kept.training, TailGraphs) or graphs.stack is not stack:
                graphs = state.kept.training = TailGraphs(stack, state.kept)
            return packing.unpack(graphs.run(tail, settings, notes))
        return packing.unpack(tail.run(live, settings, shared))


def _as_it_trains(
    state: State, stack: BlockStack, adapter: str | None
) -> tuple[BlockStack, dict[nn.Module, nn.Module]]:
    """The stack with banks whose frozen experts get no gradient, and the layers' dropouts."""
    if adapter is None or not ((config := state.config(adapter)).frozen_experts or config.lora_dropout):
        return stack, {}
    operands = dict(stack.operands)
    adapted = [layer for layer, one in operands.items() if one.a is not None and isinstance(layer, AdaFuseLinear)]
    for layer in adapted if config.frozen_experts else ():
        a, b = (bank.learning() for bank in layer.banks(adapter))
        operands[layer] = operands[layer]._replace(a=a, b=b)
    dropouts = {layer: layer.adafuse_dropout[adapter] for layer in adapted if adapter in layer.adafuse_dropout}
    return stack._replace(operands=operands), {layer: one for layer, one in dropouts.items() if one.training}


class _Routes:
    """A pass's routes for its packed tokens."""

    def __init__(self, stack: BlockStack, current: ForwardPass, packing: Packing) -> None:
        self._ops, self._current, self._packing = stack.ops, current, packing
        self._pinned = self._packed(current.pinned) if stack.ahead else None

    def ahead(self, layers: Layers, x: Tensor) -> PackedRoute | None:
        """For layers up to the end of the router's part. The router runs now, if it reads `x`."""
        current, ours = self._current, [layer for layer in layers if isinstance(layer, AdaFuseLinear)]
        if current.needs_router and ours and (router := ours[0].router(current.adapter)) is not None:
            current.follow(router, self._packing.unpack(router(x)))
        if not any(layer.acts(current.adapter) for layer in ours):
            return None
        early = current.route is current.pinned or any(layer.setup(current.adapter).early for layer in ours)
        return self._pinned if early else self._packed(current.route)

    def places(self, route: Route | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
        return (None, None) if route is None else (self._packing.pack(route.ids), self._packing.pack(route.weights))

    def _packed(self, route: Route | None) -> PackedRoute | None:
        ids, weights = self.places(route)
        return (
            None
            if ids is None or weights is None
            else PackedRoute.of(self._ops, ids, weights, self._current.choice.num_experts)
        )
