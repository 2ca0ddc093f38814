"""A pass through the blocks in plain PyTorch: training, prefill, and the stock decoding loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...routing.choice import FUSED, Choice
from ...routing.route import Route, choose_by_row
from ...routing.router import Router
from ...routing.sampled import UNKNOWN, SampledRoutes
from ..layers.linear import AdaFuseLinear


class RouterReached(Exception):
    """Ends a pass early, with the router's input `[rows, tokens, features]` and `real_tokens`."""


class ForwardPass:
    """
    Attributes:
        adapter: The active adapter; `None` runs the base model.
        pinned: The caller's part of the route, which is all that layers ahead of the router get.
        route: The route of all other layers; `pinned` until the router has run.
        stacked: The routes of stacked experts after the first.
        mlp_input: Kept for parallel experts, from an MLP's first layer to its last.
        logits: The router's scores `[rows, tokens, experts]`, once it has run.
        tokens: The input ids, if the decoder was given any.
        mask: The decoder's attention mask.
        logits_to_keep: The model's argument of that name, if it lists positions.
        expects_grad: Whether a layer that runs without gradients would lose the router's.
        add_experts: Stands in for the layers' method of that name.
        sampled: The routes that its texts were sampled with, and their ids for its tokens. They replace the router's.
    """

    def __init__(self, adapter: str | None, choice: Choice, inputs: Tensor, mask: Any, dtype: torch.dtype) -> None:
        self.adapter = adapter
        self.choice = choice
        self.rows, self.length = inputs.shape[:2]
        self.tokens = None if inputs.is_floating_point() else inputs
        self.mask = mask
        self.needs_router = adapter is not None and choice.needs_router
        self.pinned = self.route = choice.pinned_route(inputs.device, dtype) if adapter is not None else None
        self.stacked = [route for place in choice.stacked if (route := place.pinned_route(inputs.device, dtype))]
        self.mlp_input: Tensor | None = None
        self.logits: Tensor | None = None
        self.logits_to_keep: Tensor | None = None
        self.expects_grad = torch.is_grad_enabled()
        self.switches_seen = 0
        self.sampled: tuple[SampledRoutes, Tensor] | None = None
        self.add_experts: Callable[[AdaFuseLinear, Tensor, Tensor, str, Route], Tensor] | None = None

    def linear(self, layer: AdaFuseLinear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.needs_router and (router := layer.router(self.adapter)) is not None:
            whole = layer.whole_input(x).reshape(self.rows, -1, layer.in_features)
            if layer.channel.scope.stops_at_router:
                raise RouterReached(whole, self.real_tokens(x.device))
            self._check_grad(router)
            self.follow(router, router(whole))
        y = layer.base_layer(x, *args, **kwargs)
        if (setup := layer.setup(self.adapter)).opens_mlp:
            self.mlp_input = x
        elif self.mlp_input is not None and setup.bottleneck:
            x, self.mlp_input = self.mlp_input, None
        if self.adapter is None or not layer.acts(self.adapter):
            return y
        route = self.pinned if setup.early else self.route
        if route is None:
            return y
        if layer.is_head:
            route = replace(route, gates=self.at_logits(route.gates, y))
        if self.expects_grad:
            self._check_grad(layer.adafuse_A[self.adapter])
        serial, stock = setup.bottleneck == "serial", self.add_experts is None or torch.compiler.is_compiling()
        add_experts: Any = AdaFuseLinear.add_experts if stock else self.add_experts
        for place in (route, *self.stacked):
            y = add_experts(layer, y, y if serial else x, self.adapter, place)
        if self.choice.fuses and (fusion := layer.fusion(self.adapter)) is not None:
            if self.expects_grad:
                self._check_grad(fusion)
            fused = (route.ids[..., 0] == FUSED).expand(self.rows, self.length).reshape(*y.shape[:-1], 1)
            y = layer.add_fused(y, y if serial else x, self.adapter, fused)
        return y

    def at_logits(self, values: Tensor, logits: Tensor) -> Tensor:
        """The part of `values` `[rows or 1, tokens or 1, ...]` that belongs to the tokens which have `logits`."""
        if values.shape[1] == 1:
            return values
        if self.logits_to_keep is not None:
            return values[:, self.logits_to_keep.to(values.device)]
        return values[:, values.shape[1] - logits.shape[:-1].numel() // self.rows :]

    def real_tokens(self, device: torch.device) -> Tensor:
        """`[rows, tokens]`: false on padding."""
        mask = self.mask
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= self.length:
            return mask[:, -self.length :].to(device, torch.bool)
        return torch.ones(self.rows, self.length, dtype=torch.bool, device=device)

    def follow(self, router: Router, logits: Tensor) -> None:
        """Complete the route from the router's scores."""
        self.logits = logits
        ids, weights = router.pick(logits)
        if self.sampled is not None:
            source, given = self.sampled[0], self.sampled[1].to(ids.device)
            if torch.is_grad_enabled():
                source.count(given, ids)
            ids, weights = router.pick(logits, torch.where(given == UNKNOWN, ids, given))
        if any(mix is not None for mix in self.choice.mixes):
            pinned = (self.pinned.ids, self.pinned.weights) if self.pinned else (ids[..., :0], weights[..., :0])
            ids, weights = choose_by_row(self.choice.routed_rows(logits.device), (ids, weights), pinned)
        self.route = Route.over_all(ids, weights, router.num_experts)
        if router.learns_from_all and logits.requires_grad:  # the same values, with another gradient
            dense = logits.softmax(-1)[..., : router.num_experts] * self.choice.routed_rows(logits.device)
            self.route = Route(ids, weights, self.route.gates.detach() + (dense - dense.detach()))

    def _check_grad(self, module: Any) -> None:
        if self.expects_grad and not torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
            raise RuntimeError(
                "An AdaFuse layer ran without gradients inside a forward pass that has them, so the router's gradient "
                "would be wrong. If the blocks are wrapped in torch's reentrant checkpointing, pass "
                "`use_reentrant=False`, or use `model.gradient_checkpointing_enable()`."
            )
