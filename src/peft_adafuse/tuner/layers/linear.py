"""A linear layer with a bank of experts for each adapter, and in one layer of the model, the router."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ..._compat.accelerate import offloaded_execution_device
from ..._compat.generation import replaced_forward
from ..._compat.torch import forward_hooks
from ...config import AdaFuseConfig
from ...ops.masked import add_up_projection, add_vectors, as_rows, down_projection, mask_experts
from ...ops.mixing import Factors, join_experts
from ...ops.quantized import Stacked, expanded
from ...routing.channel import Channel
from ...routing.choice import Mix
from ...routing.route import Route
from ...routing.router import Router
from . import tensor_parallel
from .bank import Bank
from .fusion import Fusion

NO_MERGE = (
    "An AdaFuse adapter picks experts for each token, so it has no single merged form. Name a mix, as in "
    '`merge_and_unload(experts="sql")`. `generate` is fast without merging.'
)


def linear_features(module: Any) -> tuple[int, int] | None:
    """The input and output sizes of a linear layer of any kind, however its weight is packed or sharded."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    sizes = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return sizes if all(isinstance(size, int) for size in sizes) else None  # type: ignore[return-value]


def is_plain_linear(module: nn.Module) -> bool:
    """Whether `module` is a product with an ordinary weight, which a kernel can do in its place."""
    if type(module) not in (nn.Linear, Conv1D) or replaced_forward(module) is not None:
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.element_size() >= 2


class Setup(NamedTuple):
    """What one adapter has in a layer, beside its weights. A change replaces it, which is how an engine notices one.

    Attributes:
        scale: The factor on its experts' output.
        ranks: The true rank of each expert, if the banks are padded with zeros.
        live_ranks: A pool's `ranks`, on the device, where graphs read them.
        early: Whether the layer runs before the router, and so takes experts from pinned routes only.
        bottleneck: For experts that aren't LoRAs. Serial ones read the layer's output, and parallel ones the input of
            the MLP that the layer ends.
        opens_mlp: Whether parallel experts read this layer's input.
        dropped: Whether the experts are skipped.
    """

    has_experts: bool = False
    scale: float = 0.0
    ranks: Sequence[int] | None = None
    live_ranks: Tensor | None = None
    early: bool = False
    bottleneck: Literal["serial", "parallel"] | None = None
    opens_mlp: bool = False
    dropped: bool = False


_ABSENT = Setup()


class AdaFuseLinear(nn.Module, BaseTunerLayer):
    """Wraps a linear layer of the base model.

    Attributes:
        setups: An entry for each of the model's adapters, with or without a part here. When the active one is deleted,
            each layer picks the next from those it knows, and all must pick the same.
        is_head: Whether the layer gives the logits, and so may be handed only some of the tokens.
    """

    set_adapter: Callable[..., None]
    set_requires_grad: Callable[[str, bool], None]
    weight: Tensor

    adapter_layer_names: tuple[str, ...] = ("adafuse_A", "adafuse_B", "adafuse_router")
    other_param_names = ("adafuse_dropout", "setups")

    def __init__(self, base_layer: nn.Module, channel: Channel) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.channel = channel
        self.in_features, self.out_features = linear_features(base_layer)  # type: ignore[misc]
        self.adafuse_A = nn.ModuleDict()
        self.adafuse_B = nn.ModuleDict()
        self.adafuse_router = nn.ModuleDict()
        self.adafuse_dropout = nn.ModuleDict()
        self.setups: dict[str, Setup] = {}
        self.is_head = False
        self.merged_adapters: list[str] = []
        self.frozen_peft_weight_names: dict[str, tuple[str, ...]] = {}

    def update_layer(self, adapter: str, config: AdaFuseConfig, name: str) -> None:
        """Create what `config` puts in the module called `name`: banks, the router, or both."""
        if name == config.router_module:
            self.adafuse_router[adapter] = Router.of(config, self.in_features)
        if name in config.expert_inputs.values():
            self.set_up(adapter, opens_mlp=True)
        if ranks := (config.expert_ranks or {}).get(name):
            rank = ranks if isinstance(ranks, int) else max(ranks)
            inputs, up_bound = self.in_features, 0.0 if config.init_weights else rank**-0.5
            if config.expert_type != "lora":
                inputs = self.out_features
                self.set_up(adapter, bottleneck="serial" if config._is_serial else "parallel")
            experts, bits = config.num_experts, config.expert_bits
            self.adafuse_A[adapter] = Bank.new(experts, rank, inputs, inputs**-0.5, bits)
            self.adafuse_B[adapter] = Bank.new(experts, rank, self.out_features, up_bound, bits)
            for kind in (config.expert_vectors or {}).get(name, ()):
                zeros = torch.zeros(experts, self.out_features, dtype=torch.float32)
                self.adafuse_B[adapter].register_buffer(kind, zeros)
            self.is_head |= name == config.head_module
            if config.lora_dropout:
                self.adafuse_dropout[adapter] = nn.Dropout(config.lora_dropout)
            self.set_up(adapter, has_experts=True, scale=config._scale_of(name), early=name in config.early_modules)
            if isinstance(ranks, list):
                self.set_up(adapter, ranks=tuple(ranks))
            if config.fused_experts:
                self.hold("adafuse_fusion", adapter, Fusion(self.out_features, config.fused_experts))
        self.keep_frozen(adapter, config)
        self._move_adapter_to_device_of_base_layer(adapter)
        self.set_adapter(self.active_adapters, inference_mode=config.inference_mode)

    def setup(self, adapter: str | None) -> Setup:
        return _ABSENT if adapter is None else self.setups.get(adapter, _ABSENT)

    def set_up(self, adapter: str, **changes: Any) -> None:
        """Without changes, it only makes the adapter known here."""
        self.setups[adapter] = self.setup(adapter)._replace(**changes)

    def has_experts(self, adapter: str | None) -> bool:
        return self.setup(adapter).has_experts

    def hold(self, table: str, adapter: str, part: nn.Module) -> None:
        """Keep an adapter's edits or fusion. Few layers have any, so the table is made when it is first needed."""
        if table not in self.adapter_layer_names:
            setattr(self, table, nn.ModuleDict())
            self.adapter_layer_names = (*self.adapter_layer_names, table)
        getattr(self, table)[adapter] = part

    def delete_adapter(self, adapter_name: str) -> None:
        if adapter_name in getattr(self, "adafuse_edits", ()):
            self.adafuse_edits[adapter_name].withdraw(adapter_name)  # type: ignore
        super().delete_adapter(adapter_name)

    def acts(self, adapter: str | None) -> bool:
        """Whether the layer has experts of `adapter` that aren't dropped."""
        setup = self.setup(adapter)
        return setup.has_experts and not setup.dropped

    def banks(self, adapter: str | None) -> tuple[Bank, Bank]:
        return self.adafuse_A[adapter], self.adafuse_B[adapter]  # type: ignore[index, return-value]

    def true_ranks(self, adapter: str) -> Sequence[int]:
        experts, rank, _ = self.banks(adapter)[0].stack.shape
        return self.setup(adapter).ranks or (rank,) * experts

    def keep_frozen(self, adapter: str, config: AdaFuseConfig) -> None:
        """Say what PEFT must pass over whenever it makes `adapter` trainable, and which experts of a bank stay."""
        banks = ("adafuse_A", "adafuse_B") if config.experts_frozen else ()
        self.frozen_peft_weight_names[adapter] = (*banks, *(("adafuse_router",) if config.fused_experts else ()))
        for bank in self.banks(adapter) if self.has_experts(adapter) else ():
            bank.frozen = tuple(config.frozen_experts or ())
            if config.experts_frozen:
                bank.zero_grad()  # an optimizer moves whatever has a gradient, even one of zeros

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (current := self.channel.current) is not None:
            return current.linear(self, x, *args, **kwargs)
        if self.disable_adapters or (self.is_head and not any(map(self.acts, self.active_adapters))):  # type: ignore[arg-type]
            return self.base_layer(x, *args, **kwargs)
        raise RuntimeError(
            "An AdaFuse layer ran outside a forward pass of its model, so it has no route. Call the model or its "
            "decoder as `module(...)`; a single block, or `module.forward(...)`, skips the hooks that route."
        )

    def router(self, adapter: str | None) -> Router | None:
        return self.adafuse_router[adapter] if adapter in self.adafuse_router else None  # type: ignore  # noqa: SIM401

    def fusion(self, adapter: str | None) -> Fusion | None:
        table: Any = getattr(self, "adafuse_fusion", {})
        return table[adapter] if adapter in table else None  # noqa: SIM401

    def weights_of(self, adapter: str) -> list[nn.Parameter]:
        parts = [getattr(self, table) for table in self.adapter_layer_names]
        return [parameter for part in parts if adapter in part for parameter in part[adapter].parameters()]

    def add_experts(self, y: Tensor, x: Tensor, adapter: str, route: Route) -> Tensor:
        """Add the experts' output for `x` to the base layer's output `y`, differentiably.

        Without gradients it works in place where it can, because the host's launches set the pace of most prompts.
        """
        setup = self.setups[adapter]
        rank, inference = route.widest(setup.ranks), not torch.is_grad_enabled()
        if rank == 0 and inference:  # with gradients, DDP expects every bank to be used
            return y
        if adapter in self.adafuse_dropout:
            x = self.adafuse_dropout[adapter](x)
        base = self.base_layer
        if vectors := self.adafuse_B[adapter].vectors:
            y = self._add_vectors(y, vectors, route)  # type: ignore[arg-type]

        def down(x: Tensor, bank: Stacked) -> Tensor:
            a = route.select(bank, rank)
            if x.shape[-1] != a.shape[-1]:
                return tensor_parallel.project_shard(base, x, a, down_projection)
            return down_projection(x, a)

        def up(hidden: Tensor, bank: Stacked) -> Tensor:
            b = route.select(bank, rank)
            if y.shape[-1] != b.shape[-1]:
                hidden, b = tensor_parallel.for_output_shard(base, hidden, b)
            return add_up_projection(y, hidden, b, setup.scale, inference and not forward_hooks(base))

        hidden = self.adafuse_A[adapter](as_rows(x, y.dtype), down)
        if setup.bottleneck:
            hidden = functional.gelu(hidden)
        if not route.unweighted:
            hidden = mask_experts(hidden, route.gates_for(len(hidden)))
        return self.adafuse_B[adapter](hidden, up)

    def add_fused(self, y: Tensor, x: Tensor, adapter: str, tokens: Tensor) -> Tensor:
        """Where `tokens` is true, add to the base layer's output `y` the fusion of the experts' outputs for `x`."""
        fusion, (a, b) = self.fusion(adapter), self.banks(adapter)
        assert fusion is not None

        def product(equation: str) -> Callable[[Tensor, Stacked], Tensor]:
            return lambda x, bank: torch.einsum(equation, x, expanded(bank[fusion.experts.to(x.device)]).to(x.dtype))

        hidden = functional.gelu(a(x.to(y.dtype), product("...f,erf->...er")))
        change = fusion(y, b(hidden, product("...er,erf->...ef")) * self.setups[adapter].scale)
        return torch.where(tokens.to(y.device), y + change, y)

    def _add_vectors(self, y: Tensor, vectors: dict[str, Tensor], route: Route) -> Tensor:
        gates = route.gates_for(y.shape[:-1].numel()).to(y.device)
        vectors = {kind: route.select(values[:, None], None) for kind, values in vectors.items()}
        if y.shape[-1] != self.out_features:
            shards = {kind: tensor_parallel.for_output_shard(self.base_layer, gates, v) for kind, v in vectors.items()}
            gates, vectors = next(iter(shards.values()))[0], {kind: own for kind, (_, own) in shards.items()}
        return add_vectors(y, tensor_parallel.local(getattr(self.base_layer, "bias", None)), gates, vectors)

    def mixed_vector(self, adapter: str, mix: Mix, kind: str) -> Tensor | None:
        """The `"gains"` or `"biases"` of `mix`; `None` if they change nothing."""
        if (values := self.banks(adapter)[1].vectors.get(kind)) is None or not self.acts(adapter):
            return None
        total = sum((weight * values[expert] for expert, weight in mix), torch.zeros_like(values[0]))
        return total if total.any() else None

    @torch.no_grad()
    def mixed_factors(self, adapter: str, mix: Mix) -> Factors:
        """One LoRA that equals `mix`, with all of its weights and the scale folded in."""
        a, b = (bank.values() for bank in self.banks(adapter))
        scaled = [(expert, weight * self.setup(adapter).scale) for expert, weight in mix if self.acts(adapter)]
        return join_experts(a, b, self.true_ranks(adapter), scaled)

    def whole_input(self, x: Tensor) -> Tensor:
        """`x` with all its features: under tensor parallelism, a layer may be handed one rank's part."""
        return x if x.shape[-1] == self.in_features else tensor_parallel.gather(self.base_layer, x, self.in_features)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        raise ValueError(NO_MERGE)

    def unmerge(self) -> None:
        raise ValueError(NO_MERGE)

    def unload_and_optionally_merge_module(self, **options: Any) -> nn.Module:
        """PEFT's hook for taking a layer out. `merge_and_unload` has folded the mix in by then."""
        return self.base_layer

    @property
    def device(self) -> torch.device:
        """Where the layer runs."""
        return offloaded_execution_device(self.base_layer) or next(self.base_layer.parameters()).device

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        """An offloaded weight is on the meta device between calls. Its experts stay where it runs."""
        device = device or offloaded_execution_device(self.base_layer)
        super()._move_adapter_to_device_of_base_layer(adapter_name, device)
