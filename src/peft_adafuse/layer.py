"""A linear layer with a bank of LoRA experts for each adapter, and in one layer of the model, the router."""

from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ._compat.peft import linear_features
from .config import AdaFuseConfig
from .ops.masked import add_masked_experts
from .routing.channel import Channel
from .routing.route import Route
from .routing.router import Router


class Bank(nn.Module):
    """One factor of every expert, stacked as `[experts, rank, features]`. PEFT needs a module, not a parameter."""

    def __init__(self, experts: int, rank: int, features: int, bound: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(experts, rank, features))
        if bound:
            nn.init.uniform_(self.weight, -bound, bound)

    def forward(self) -> Tensor:
        """The stack. Being called lets the hooks of offloading and sharding libraries put it in place."""
        return self.weight

    def extra_repr(self) -> str:
        return "experts={}, rank={}, features={}".format(*self.weight.shape)


class AdaFuseLinear(nn.Module, BaseTunerLayer):
    """
    Attributes:
        scaling: Each adapter's factor on its experts' output.
        ranks: The true rank of each expert, for adapters whose banks are padded with zeros.
        early: Whether the layer runs before an adapter's router, and so takes experts from pinned routes only.
    """

    adapter_layer_names = ("adafuse_A", "adafuse_B", "adafuse_router")
    other_param_names = ("adafuse_dropout", "scaling", "ranks", "early")

    def __init__(self, base_layer: nn.Module, channel: Channel) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.channel = channel
        self.in_features, self.out_features = linear_features(base_layer)
        self.adafuse_A = nn.ModuleDict()
        self.adafuse_B = nn.ModuleDict()
        self.adafuse_router = nn.ModuleDict()
        self.adafuse_dropout = nn.ModuleDict()
        self.scaling: dict[str, float] = {}
        self.ranks: dict[str, tuple[int, ...]] = {}
        self.early: dict[str, bool] = {}
        self.merged_adapters: list[str] = []
        self.frozen_peft_weight_names: dict[str, tuple[str, ...]] = {}

    def update_layer(self, adapter: str, config: AdaFuseConfig, name: str) -> None:
        """Create what `config` puts in the module called `name`: banks, the router, or both."""
        if name == config.router_module:
            self.adafuse_router[adapter] = Router(self.in_features, config.num_experts, config.top_k)
        if ranks := (config.expert_ranks or {}).get(name):
            rank = ranks if isinstance(ranks, int) else max(ranks)
            up_bound = 0.0 if config.init_weights else rank**-0.5
            self.adafuse_A[adapter] = Bank(config.num_experts, rank, self.in_features, self.in_features**-0.5)
            self.adafuse_B[adapter] = Bank(config.num_experts, rank, self.out_features, up_bound)
            if config.lora_dropout:
                self.adafuse_dropout[adapter] = nn.Dropout(config.lora_dropout)
            if isinstance(ranks, list):
                self.ranks[adapter] = tuple(ranks)
            self.scaling[adapter] = config._scale_of(name)
            self.early[adapter] = name in config.early_modules
            if config.experts_frozen:
                self.frozen_peft_weight_names[adapter] = ("adafuse_A", "adafuse_B")
        self._move_adapter_to_device_of_base_layer(adapter)
        self.set_adapter(self.active_adapters, inference_mode=config.inference_mode)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (current := self.channel.current) is not None:
            return current.linear(self, x, *args, **kwargs)
        if self.disable_adapters:
            return self.base_layer(x, *args, **kwargs)
        raise RuntimeError(
            "An AdaFuse layer ran outside a forward pass of its model, so it has no route. Call the model or its "
            "decoder as `module(...)`; a single block, or `module.forward(...)`, skips the hooks that route."
        )

    def router(self, adapter: str | None) -> Router | None:
        return self.adafuse_router[adapter] if adapter in self.adafuse_router else None  # type: ignore  # noqa: SIM401

    def add_experts(self, y: Tensor, x: Tensor, adapter: str, route: Route) -> Tensor:
        """Add the experts' output for `x` to the base layer's output `y`, differentiably."""
        if adapter in self.adafuse_dropout:
            x = self.adafuse_dropout[adapter](x)
        a, b = route.select(self.adafuse_A[adapter]()), route.select(self.adafuse_B[adapter]())
        return add_masked_experts(y, x, a, b, route.gates, self.scaling[adapter])
