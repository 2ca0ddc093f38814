"""What AdaFuse keeps on a base model, and the hooks that start and end each forward pass."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.transformers import wrap_checkpoint_function
from ..config import AdaFuseConfig
from ..layer import AdaFuseLinear
from ..routing.channel import Channel
from ..routing.choice import Choice
from ..routing.record import Replay, RoutingRecord
from ..routing.route import Route
from .balance import balance_loss, share_of_step
from .checkpointing import RestoreRoute, RoutedCheckpoint
from .exclusive import WeightGuard
from .forward_pass import ForwardPass

ATTRIBUTE = "_adafuse_state"


class State:
    """Lives on the base model, because Transformers' loaders discard the tuner. It can be pickled and copied.

    Attributes:
        decoder: The module that calls the blocks. Some trainers call it without going through the model.
        layers: Every wrapped layer, of all adapters.
        on_training: Called when a training pass starts.
    """

    def __init__(self, model: Any, decoder: nn.Module, blocks: nn.ModuleList) -> None:
        self.model, self.decoder, self.blocks = model, decoder, blocks
        self.channel = Channel()
        self.guard = WeightGuard()
        self.layers: list[AdaFuseLinear] = []
        self.on_training: Callable[[], None] | None = None
        self._model_arguments = list(inspect.signature(model.forward).parameters)
        self._decoder_arguments = list(inspect.signature(decoder.forward).parameters)
        self._handles = [
            model.register_forward_pre_hook(self._take_experts, with_kwargs=True),
            decoder.register_forward_pre_hook(self._start_pass, with_kwargs=True),
            decoder.register_forward_hook(self._end_pass),
            model.register_forward_hook(self._add_balance_loss, with_kwargs=True),
            *(block.register_forward_hook(RestoreRoute(self.channel)) for block in blocks),
        ]
        setattr(model, ATTRIBUTE, self)

    def remove(self) -> None:
        """Leave the model as it was before the first adapter."""
        for handle in self._handles:
            handle.remove()
        for block in self.blocks:
            wrap_checkpoint_function(block, lambda f: f.checkpoint if isinstance(f, RoutedCheckpoint) else f)
        delattr(self.model, ATTRIBUTE)

    def active_adapter(self) -> str | None:
        """The adapter that a forward pass would use; `None` for the base model."""
        if not self.layers or self.layers[0].disable_adapters:
            return None
        configs = getattr(self.model, "peft_config", {})
        names = [name for name in self.layers[0].active_adapters if isinstance(configs.get(name), AdaFuseConfig)]
        if len(names) > 1:
            raise ValueError(
                f"The AdaFuse adapters {names} are both active, but a token has one route. Activate one with "
                "`set_adapter(name)`, and mix its experts with `experts=`."
            )
        return names[0] if names else None

    def config(self, adapter: str) -> AdaFuseConfig:
        return self.model.peft_config[adapter]

    def choose(self, experts: Any) -> Choice:
        """Check `experts=` against the active adapter. With adapters disabled, every choice gives the base model."""
        adapter = self.active_adapter()
        return Choice(((),), False, 0) if adapter is None else Choice.parse(experts, self.config(adapter)._names)

    def _take_experts(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if not self.channel.decoding:
            experts = kwargs.pop("experts", None)
            self.channel.requested = None if experts is None else self.choose(experts)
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
            choice = channel.generating.spread_over(len(inputs)) if channel.generating else self.choose(None)
        choice.check_rows(len(inputs))

        adapter = self.active_adapter()
        exact = self.layers and getattr(self.layers[0].weight, "dtype", None) == torch.float64
        dtype = torch.float64 if exact else torch.float32
        channel.current = started = ForwardPass(adapter, choice, inputs, named.get("attention_mask"), dtype)
        started.switches_seen = self.guard.switches
        if channel.replay is not None and adapter is not None:
            started.route = Route.over_all(*channel.replay.take(started.length, inputs.device), choice.num_experts)
            started.needs_router = False
        if torch.is_grad_enabled() and decoder.training and not torch.compiler.is_compiling():
            self._prepare_training()
        return args, kwargs

    def _prepare_training(self) -> None:
        if self.on_training is not None:
            self.on_training()
        for block in self.blocks:  # enabling checkpointing replaces the function, at any time
            wrap_checkpoint_function(
                block, lambda f: f if isinstance(f, RoutedCheckpoint) else RoutedCheckpoint(f, self.channel)
            )

    def _end_pass(self, decoder: nn.Module, args: tuple, output: Any) -> None:
        channel = self.channel
        finished = channel.current
        if channel.decoding or not isinstance(finished, ForwardPass):
            return
        channel.current = None
        channel.finished = finished if decoder.training else None
        if finished.switches_seen != self.guard.switches:
            raise RuntimeError('Another thread began "merge_inplace" decoding during this forward pass. Repeat it.')
        if finished.needs_router and finished.logits is None and finished.adapter is not None:
            module = self.config(finished.adapter).router_module
            raise RuntimeError(f"The router reads the input of `{module}`, which this forward pass never called.")
        for record in channel.records:
            record._add(*_route_by_token(finished), finished.tokens)

    def _add_balance_loss(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        if self.channel.decoding:
            return output
        finished = self.channel.finished
        labels = (dict(zip(self._model_arguments, args, strict=False)) | kwargs).get("labels")
        if finished is None or finished.adapter is None or labels is None:
            return output
        config = self.config(finished.adapter)
        if not config.router_aux_loss_coef or (balance := balance_loss(finished, config.top_k)) is None:
            return output
        share = share_of_step(labels.to(balance.device), kwargs.get("num_items_in_batch"))
        loss = output[0] + (config.router_aux_loss_coef * share * balance).to(output[0])
        if isinstance(output, tuple):
            return (loss, *output[1:])
        output["loss"] = loss
        return output


def _route_by_token(finished: ForwardPass) -> tuple[Tensor, Tensor]:
    """Ids and weights `[rows, tokens, width]`, empty on padding."""
    shape = (finished.rows, finished.length)
    if (route := finished.route) is None:
        return torch.full((*shape, 1), -1), torch.zeros(*shape, 1)
    real = finished.real_tokens(route.ids.device).unsqueeze(-1)
    return torch.where(real, route.ids, -1), torch.where(real, route.weights, 0)


def find_state(model: nn.Module) -> State:
    """The state of a base model, a `PeftModel`, or a wrapper around either."""
    for module in model.modules():
        if (state := vars(module).get(ATTRIBUTE)) is not None:
            return state
    raise ValueError(f"This {type(model).__name__} has no AdaFuse adapter.")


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
