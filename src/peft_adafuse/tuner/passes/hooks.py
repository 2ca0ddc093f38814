"""The hooks that start and end each forward pass, and so its route."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.threads import PerThread
from ..._compat.trainer import skips_head
from ..._compat.transformers import wrap_checkpoint_function
from ...routing.choice import BASE, Choice
from ...routing.route import Route
from ...routing.sampled import SampledRoutes
from ..state import UNTRAINED_ROUTER, State
from .balance import share_of_step
from .checkpointing import RestoreRoute, RoutedCheckpoint
from .forward_pass import ForwardPass

NO_ADAPTER_NAMES = (
    "AdaFuse doesn't take `adapter_names=`. To vary by row, pass a list as `experts=`; to change the whole adapter, "
    "call `set_adapter(name)`."
)


@dataclass
class _ModelCall:
    """A call of the whole model, around the decoder's pass. A multimodal model hands its decoder only embeddings.

    Attributes:
        choice: `experts=` of the call, until the decoder takes it.
        balance: The pass's balance loss, from the end of the blocks until the model adds it to its own.
        running: Whether there is such a call. Its pass then lasts until the head has run.
        labelled: Its `labels`, `shift_labels` and `num_items_in_batch`, if it has the first.
    """

    tokens: Tensor | None = None
    mask: Any = None
    choice: Choice | None = None
    balance: Tensor | None = None
    running: bool = False
    logits_to_keep: Tensor | None = None
    labelled: tuple[Tensor, Any, Any] | None = None


class _ThisThread(PerThread):
    def __init__(self) -> None:
        self.call = _ModelCall()


class PassHooks:
    """The forward hooks of one model."""

    def __init__(self, state: State) -> None:
        self._state, model, decoder, blocks = state, state.model, state.decoder, state.blocks
        self._thread = _ThisThread()
        self._bare_blocks = list(blocks)  # `blocks` may later hold wrappers in their place
        self._model_arguments = list(inspect.signature(model.forward).parameters)
        self._decoder_arguments = list(inspect.signature(decoder.forward).parameters)
        self._handles = [
            model.register_forward_pre_hook(self._start_call, with_kwargs=True),
            decoder.register_forward_pre_hook(self._start_pass, with_kwargs=True),
            decoder.register_forward_hook(self._end_pass, always_call=True),
            model.register_forward_hook(self._end_call, with_kwargs=True, always_call=True),
            *(block.register_forward_hook(RestoreRoute(self._state.channel)) for block in blocks),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for block in self._bare_blocks:
            wrap_checkpoint_function(block, lambda f: f.checkpoint if isinstance(f, RoutedCheckpoint) else f)

    def choice_of_call(self) -> Choice:
        """For a module that runs ahead of the decoder, as a multimodal model's embedding and vision tower do."""
        call, state = self._thread.call, self._state
        if call.choice is not None:
            return call.choice
        if (default := state.channel.scope.default_choice) is not None:
            return default if call.tokens is None else default.spread_over(len(call.tokens))
        return state.choose(None) if state.residency is None else BASE

    def _start_call(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if not self._state.channel.decoding:
            self._state.channel.current = None  # a backward pass may have left one
            if kwargs.get("adapter_names") is not None and self._state.active_adapter() is not None:
                raise ValueError(NO_ADAPTER_NAMES)
            experts = kwargs.pop("experts", None)
            choice = None if experts is None else self._state.choose(experts)
            named = dict(zip(self._model_arguments, args, strict=False)) | kwargs
            self._thread.call = _ModelCall(named.get("input_ids"), named.get("attention_mask"), choice, None, True)
            if (labels := named.get("labels")) is not None:
                self._thread.call.labelled = labels, named.get("shift_labels"), named.get("num_items_in_batch")
            for edited in self._state.edited.values() if skips_head(kwargs) else ():
                edited.refuse_if_head_is_edited(self.choice_of_call())
        if isinstance(positions := kwargs.get("logits_to_keep"), Tensor):
            if not self._state.channel.decoding:
                self._thread.call.logits_to_keep = positions
            elif isinstance(driven := self._state.channel.current, ForwardPass):
                driven.logits_to_keep = positions
        return args, kwargs

    def _start_pass(self, decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        channel = self._state.channel
        if channel.decoding:
            return args, kwargs
        if self._state.guard.writer is not None:
            self._state.guard.wait_for_writer()
        call = self._thread.call
        choice, call.choice = call.choice, None
        if (experts := kwargs.pop("experts", None)) is not None:
            choice = self._state.choose(experts)
        named = dict(zip(self._decoder_arguments, args, strict=False)) | kwargs
        inputs = named.get("input_ids") if named.get("inputs_embeds") is None else named["inputs_embeds"]
        if inputs is None:
            raise ValueError("The model needs `input_ids` or `inputs_embeds`.")
        unnamed = choice is None and channel.scope.default_choice is None
        if choice is None:
            default = channel.scope.default_choice
            learning = decoder.training or call.labelled is not None
            choice = default.spread_over(len(inputs)) if default else self._state.unnamed_choice(learning)
        choice.check_rows(len(inputs))

        adapter = self._state.active_adapter()
        weight = getattr(self._state.layers[0].base_layer, "weight", None) if self._state.layers else None
        dtype = torch.float64 if isinstance(weight, Tensor) and weight.dtype == torch.float64 else torch.float32
        mask = named.get("attention_mask") if call.mask is None else call.mask
        channel.current = started = ForwardPass(adapter, choice, inputs, mask, dtype)
        if started.tokens is None and call.tokens is not None and call.tokens.shape == inputs.shape[:2]:
            started.tokens = call.tokens
        started.logits_to_keep = call.logits_to_keep
        started.switches_seen = self._state.guard.switches
        if channel.scope.replay is not None and adapter is not None:
            started.route = Route.over_all(
                *channel.scope.replay.take(started.length, inputs.device), choice.num_experts
            )
            started.needs_router = False
        if channel.scope.sampled is not None:
            self._find_sampled(started, channel.scope.sampled)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._state.shield_frozen_experts()
        if torch.is_grad_enabled() and decoder.training:
            self._prepare_training()
            if adapter is not None and (started.needs_router or (unnamed and not choice.fuses)):
                self._state.train_router(adapter, started.tokens)
        elif started.needs_router and not (decoder.training or channel.scope.stops_at_router):
            self._warn_if_untrained(self._state.require_adapter())
        return args, kwargs

    @torch.compiler.disable
    def _find_sampled(self, started: ForwardPass, sampled: SampledRoutes) -> None:
        if started.needs_router and started.adapter == sampled.adapter and (tokens := started.tokens) is not None:
            ids = sampled.find(tokens, started.real_tokens(tokens.device), self._state.config(sampled.adapter).top_k)
            started.sampled = None if ids is None else (sampled, ids)

    def _warn_if_untrained(self, adapter: str) -> None:
        if not torch.compiler.is_compiling() and not self._state.router_is_ready(adapter):
            warnings.warn(UNTRAINED_ROUTER, stacklevel=1)

    def _prepare_training(self) -> None:
        if not torch.compiler.is_compiling():
            self._state.kept.make_way_for_training()
        for block in self._bare_blocks:  # enabling checkpointing replaces the function, at any time
            wrap_checkpoint_function(
                block, lambda f: f if isinstance(f, RoutedCheckpoint) else RoutedCheckpoint(f, self._state.channel)
            )

    def _end_pass(self, decoder: nn.Module, args: tuple, output: Any) -> None:
        channel = self._state.channel
        finished = channel.current
        if channel.decoding or not isinstance(finished, ForwardPass):
            return
        if not self._thread.call.running:
            channel.current = None
        if output is None:  # the pass raised
            return
        if finished.switches_seen != self._state.guard.switches:
            raise RuntimeError('Another thread began "merge_inplace" decoding during this forward pass. Repeat it.')
        if finished.needs_router and finished.logits is None and finished.adapter is not None:
            module = self._state.config(finished.adapter).router_module
            raise RuntimeError(f"The router reads the input of `{module}`, which this forward pass never called.")
        if (logits := finished.logits) is not None and logits.requires_grad and not decoder.training:
            adapter = self._state.require_adapter()
            if self._state.config(adapter).route_by == "turn":  # a loop may train without `model.train()`
                logits.register_hook(lambda _, tokens=finished.tokens: self._state.train_router(adapter, tokens))
        for record in channel.scope.records:
            record._add(*_by_token(finished))
        if decoder.training and finished.adapter is not None:
            self._thread.call.balance = self._state.balance.measure(finished, self._state.config(finished.adapter))

    def _end_call(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any = None) -> Any:
        """Add the balance loss. After an exception, torch calls this with no output."""
        channel = self._state.channel
        if channel.decoding:
            return None
        call, self._thread.call, channel.current = self._thread.call, _ModelCall(), None
        if output is None or (balance := call.balance) is None or call.labelled is None:
            return None
        share = share_of_step(*call.labelled, balance.device)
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
    real, routes = finished.real_tokens(route.ids.device).unsqueeze(-1), (route, *finished.stacked)
    ids = torch.cat([torch.where(real, place.ids, -1) for place in routes], -1)
    return ids, torch.cat([torch.where(real, place.weights, 0) for place in routes], -1), tokens
