"""What AdaFuse keeps on a base model, and the hooks that start and end each forward pass."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.threads import PerThread
from .._compat.transformers import wrap_checkpoint_function
from ..config import AdaFuseConfig, ConfigError
from ..layer import AdaFuseLinear
from ..routing.channel import Channel
from ..routing.choice import BASE, Choice
from ..routing.record import Replay, RoutingRecord
from ..routing.route import Route
from ..routing.router import Router
from ..tensor_parallel import whole
from .balance import Balance, share_of_step
from .checkpointing import RestoreRoute, RoutedCheckpoint
from .exclusive import WeightGuard
from .forward_pass import ForwardPass

ATTRIBUTE = "_adafuse_state"
NO_ADAPTER_NAMES = (
    "AdaFuse doesn't take `adapter_names=`. To vary by row, pass a list as `experts=`; to change the whole adapter, "
    "call `set_adapter(name)`."
)
UNTRAINED_ROUTER = (
    "This adapter's router is untrained, so its choices are arbitrary. Run `fit_router`, train it, or pin experts with "
    "`experts=`."
)
POOLED = (
    "This model belongs to an `ExpertPool`, whose experts come and go. Call the pool, with `experts=`; to train, "
    "change or export experts, use `from_loras` on another copy of the base."
)


class _ModelInputs(PerThread):
    """What the model was called with. A multimodal model hands its decoder only embeddings and prepared masks."""

    def __init__(self) -> None:
        self.tokens: Tensor | None = None
        self.mask: Any = None


class State:
    """Lives on the base model, because Transformers' loaders discard the tuner. It can be pickled and copied.

    Attributes:
        decoder: The module that calls the blocks. Some trainers call it without going through the model.
        layers: Every wrapped layer, of all adapters.
        on_training: Called when a training pass starts.
        residency: If the model is an `ExpertPool`'s, what puts its LoRAs into slots.
    """

    def __init__(self, model: Any, decoder: nn.Module, blocks: nn.ModuleList) -> None:
        self.model, self.decoder, self.blocks = model, decoder, blocks
        self.channel = Channel()
        self.guard = WeightGuard()
        self.balance = Balance()
        self.layers: list[AdaFuseLinear] = []
        self.on_training: Callable[[], None] | None = None
        self.residency: Any = None
        self._inputs = _ModelInputs()
        self._bare_blocks = list(blocks)  # `blocks` may later hold wrappers in their place
        self._model_arguments = list(inspect.signature(model.forward).parameters)
        self._decoder_arguments = list(inspect.signature(decoder.forward).parameters)
        self._handles = [
            model.register_forward_pre_hook(self._start_call, with_kwargs=True),
            decoder.register_forward_pre_hook(self._start_pass, with_kwargs=True),
            decoder.register_forward_hook(self._end_pass, always_call=True),
            model.register_forward_hook(self._end_call, with_kwargs=True, always_call=True),
            *(block.register_forward_hook(RestoreRoute(self.channel)) for block in blocks),
        ]
        setattr(model, ATTRIBUTE, self)

    def remove(self) -> None:
        """Leave the model as it was before the first adapter."""
        for handle in self._handles:
            handle.remove()
        for block in self._bare_blocks:
            wrap_checkpoint_function(block, lambda f: f.checkpoint if isinstance(f, RoutedCheckpoint) else f)
        delattr(self.model, ATTRIBUTE)

    def active_adapter(self) -> str | None:
        """The adapter that a forward pass would use; `None` for the base model."""
        if not self.layers or self.layers[0].disable_adapters:
            return None
        configs = self.configs()
        active: Any = self.layers[0].active_adapters
        names = [name for name in active if name in configs]
        if len(names) > 1:
            raise ValueError(
                f"The AdaFuse adapters {names} are both active, but a token has one route. Activate one with "
                "`set_adapter(name)`, and mix its experts with `experts=`."
            )
        return names[0] if names else None

    def configs(self) -> dict[str, AdaFuseConfig]:
        """Ours among the model's adapters, by name."""
        every = getattr(self.model, "peft_config", {})
        return {name: config for name, config in every.items() if isinstance(config, AdaFuseConfig)}

    def config(self, adapter: str) -> AdaFuseConfig:
        return self.model.peft_config[adapter]

    def require_adapter(self) -> str:
        if self.residency is not None:
            raise ValueError(POOLED)
        if (adapter := self.active_adapter()) is None:
            raise ValueError("The model's AdaFuse adapter is disabled or isn't the active one.")
        return adapter

    def router(self, adapter: str) -> Router | None:
        return next(filter(None, (layer.router(adapter) for layer in self.layers)), None)

    def router_is_ready(self, adapter: str) -> bool:
        """An untrained router is zero. So any trainer makes it ready, and so do weights from a checkpoint."""
        config = self.config(adapter)
        if not config.router_ready:
            config.router_ready = (router := self.router(adapter)) is None or bool(whole(router.weight).any())
        return config.router_ready

    def require_ready_router(self, adapter: str) -> None:
        if not self.router_is_ready(adapter):
            raise ValueError(UNTRAINED_ROUTER)

    def choose(self, experts: Any) -> Choice:
        """Check `experts=` against the active adapter. With adapters disabled, every choice gives the base model."""
        if (adapter := self.active_adapter()) is None:
            return BASE
        if isinstance(experts, Choice):
            return experts
        if self.residency is not None:
            raise ValueError(POOLED)
        config = self.config(adapter)
        return Choice.parse(experts, config._names, config._is_serial)

    def wish(self, experts: Any) -> Any:
        """Like `choose`, for callers that also serve pools. `lease` turns the result into a choice."""
        if self.residency is None or isinstance(experts, Choice):
            return self.choose(experts)
        return self.residency.wish(experts)

    def lease(self, wish: Any, abandoned: Callable[[], bool] = lambda: False) -> AbstractContextManager[Choice]:
        """Hold the guard first: a call that kept slots while it waited for `generate_batch` would starve that."""
        return nullcontext(wish) if isinstance(wish, Choice) else self.residency.lease(wish, abandoned)

    def layers_by_block(self) -> list[list[AdaFuseLinear]]:
        return [[layer for layer in block.modules() if isinstance(layer, AdaFuseLinear)] for block in self.blocks]

    def drop(self, adapter: str, blocks: list[int]) -> None:
        """Skip `adapter`'s experts in these blocks, and in no others."""
        if unknown := [block for block in blocks if type(block) is not int or not 0 <= block < len(self.blocks)]:
            raise ConfigError(f"Can't drop block {unknown[0]!r}: the model has blocks 0 to {len(self.blocks) - 1}.")
        for index, layers in enumerate(self.layers_by_block()):
            for layer in layers:
                layer.dropped.pop(adapter, None)
                if index in blocks:
                    layer.dropped[adapter] = None

    def _start_call(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if not self.channel.decoding:
            if kwargs.get("adapter_names") is not None and self.active_adapter() is not None:
                raise ValueError(NO_ADAPTER_NAMES)
            experts = kwargs.pop("experts", None)
            self.channel.requested = None if experts is None else self.choose(experts)
            named = dict(zip(self._model_arguments, args, strict=False)) | kwargs
            self._inputs.tokens, self._inputs.mask = named.get("input_ids"), named.get("attention_mask")
            self.channel.finished = None
        return args, kwargs

    def _start_pass(self, decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        channel = self.channel
        if channel.decoding:
            return args, kwargs
        if self.guard.writer is not None:
            self.guard.wait_for_writer()
        choice, channel.requested = channel.requested, None
        if (experts := kwargs.pop("experts", None)) is not None:
            choice = self.choose(experts)
        named = dict(zip(self._decoder_arguments, args, strict=False)) | kwargs
        inputs = named.get("input_ids") if named.get("inputs_embeds") is None else named["inputs_embeds"]
        if inputs is None:
            raise ValueError("The model needs `input_ids` or `inputs_embeds`.")
        if choice is None:
            choice = channel.standing.spread_over(len(inputs)) if channel.standing else self.choose(None)
        choice.check_rows(len(inputs))

        adapter = self.active_adapter()
        weight = getattr(self.layers[0].base_layer, "weight", None) if self.layers else None
        dtype = torch.float64 if isinstance(weight, Tensor) and weight.dtype == torch.float64 else torch.float32
        mask = named.get("attention_mask") if self._inputs.mask is None else self._inputs.mask
        channel.current = started = ForwardPass(adapter, choice, inputs, mask, dtype)
        if started.tokens is None and self._inputs.tokens is not None and self._inputs.tokens.shape == inputs.shape[:2]:
            started.tokens = self._inputs.tokens
        started.switches_seen = self.guard.switches
        if channel.replay is not None and adapter is not None:
            started.route = Route.over_all(*channel.replay.take(started.length, inputs.device), choice.num_experts)
            started.needs_router = False
        if torch.is_grad_enabled() and decoder.training:
            self._prepare_training()
        elif started.needs_router and not (decoder.training or channel.stops_at_router):
            self._warn_if_untrained(self.require_adapter())
        return args, kwargs

    def _warn_if_untrained(self, adapter: str) -> None:
        if not torch.compiler.is_compiling() and not self.router_is_ready(adapter):
            warnings.warn(UNTRAINED_ROUTER, stacklevel=1)

    def _prepare_training(self) -> None:
        if self.on_training is not None and not torch.compiler.is_compiling():
            self.on_training()
        for block in self._bare_blocks:  # enabling checkpointing replaces the function, at any time
            wrap_checkpoint_function(
                block, lambda f: f if isinstance(f, RoutedCheckpoint) else RoutedCheckpoint(f, self.channel)
            )

    def _end_pass(self, decoder: nn.Module, args: tuple, output: Any) -> None:
        channel = self.channel
        finished = channel.current
        if channel.decoding or not isinstance(finished, ForwardPass):
            return
        channel.current = None
        if output is None:  # the pass raised
            return
        if finished.switches_seen != self.guard.switches:
            raise RuntimeError('Another thread began "merge_inplace" decoding during this forward pass. Repeat it.')
        if finished.needs_router and finished.logits is None and finished.adapter is not None:
            module = self.config(finished.adapter).router_module
            raise RuntimeError(f"The router reads the input of `{module}`, which this forward pass never called.")
        for record in channel.records:
            record._add(*_by_token(finished))
        if decoder.training and finished.adapter is not None:
            channel.finished = self.balance.measure(finished, self.config(finished.adapter))

    def _end_call(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any = None) -> Any:
        """Add the balance loss. After an exception, torch calls this with no output."""
        channel = self.channel
        if channel.decoding:
            return None
        balance, channel.finished, channel.requested = channel.finished, None, None
        self._inputs.tokens = self._inputs.mask = None
        if output is None or balance is None:
            return None
        if (labels := (dict(zip(self._model_arguments, args, strict=False)) | kwargs).get("labels")) is None:
            return None
        share = share_of_step(labels, kwargs.get("shift_labels"), kwargs.get("num_items_in_batch"), balance.device)
        loss = output[0] + (share * balance).to(output[0])
        if isinstance(output, tuple):
            return (loss, *output[1:])
        output["loss"] = loss
        return output


def _by_token(finished: ForwardPass) -> tuple[Tensor, Tensor, Tensor | None]:
    """Expert ids and weights `[rows, tokens, width]`, and token ids; all empty on padding."""
    tokens = finished.tokens
    if tokens is not None:
        tokens = torch.where(finished.real_tokens(tokens.device), tokens, -1)
    shape = (finished.rows, finished.length)
    if (route := finished.route) is None:
        return torch.full((*shape, 1), -1), torch.zeros(*shape, 1), tokens
    real, routes = finished.real_tokens(route.ids.device).unsqueeze(-1), (route, *finished.later)
    ids = torch.cat([torch.where(real, place.ids, -1) for place in routes], -1)
    return ids, torch.cat([torch.where(real, place.weights, 0) for place in routes], -1), tokens


def optional_state(model: nn.Module) -> State | None:
    """The state of a base model, a `PeftModel`, or a wrapper around either; `None` if it has no AdaFuse layers."""
    return next((vars(module)[ATTRIBUTE] for module in model.modules() if ATTRIBUTE in vars(module)), None)


def adafuse_configs(model: nn.Module) -> dict[str, AdaFuseConfig]:
    """The AdaFuse adapters of any model, which may have none."""
    state = optional_state(model)
    return {} if state is None else state.configs()


def find_state(model: nn.Module) -> State:
    """The state of a model that must have one."""
    if (state := optional_state(model)) is None:
        raise ValueError(f"This {type(model).__name__} has no AdaFuse adapter.")
    return state


@contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingRecord]:
    """Record the route of every token that `model` reads in this thread, in `forward` or `generate`.

    `generate` never reads the last token that it writes, so that token has no route.
    """
    state = find_state(model)
    adapter = state.active_adapter()
    record = RoutingRecord([] if adapter is None else state.config(adapter)._names)
    state.channel.records += (record,)
    try:
        yield record
    finally:
        state.channel.records = tuple(other for other in state.channel.records if other is not record)


@contextmanager
def replay_routing(model: nn.Module, ids: Tensor, weights: Tensor) -> Iterator[None]:
    """Give the tokens that `model` reads in this thread a recorded route, so that two paths can be compared."""
    channel = find_state(model).channel
    channel.replay = Replay(ids, weights)
    try:
        yield
    finally:
        channel.replay = None
