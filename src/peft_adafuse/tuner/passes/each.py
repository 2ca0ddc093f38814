"""One input under several routes."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.torch import clone_tensors
from ...routing.choice import Choice
from ..layers.linear import AdaFuseLinear
from ..state import State, find_state
from .forward_pass import ForwardPass


def forward_each(model: nn.Module, inputs: Mapping[str, Any], routes: Sequence[Any]) -> list[Any]:
    """`[model(**inputs, experts=route) for route in routes]`, with the blocks below the first adapted one run once.

    It keeps no gradients and no key-value cache, and has the model to itself while it runs.

    Args:
        model: A model with an active AdaFuse adapter, or an `ExpertPool`.
        inputs: The arguments of `forward`, as a tokenizer returns them.
        routes: Values of `experts=`.
    """
    state = find_state(model)
    if not isinstance(inputs, Mapping) or not isinstance(routes, list | tuple):
        raise TypeError("`forward_each` takes a dict of inputs, as a tokenizer returns, and a list of routes.")
    for name in ("experts", "past_key_values", "use_cache", "output_attentions"):
        if inputs.get(name) not in (None, False):
            raise ValueError(f"`forward_each` doesn't take `{name}` among its inputs. Call the model for each route.")
    selections = [state.select(route) for route in routes]
    routed_first = sorted(
        range(len(selections)), key=lambda index: not getattr(selections[index], "needs_router", False)
    )
    outputs, trunk, layers_by_block = {}, _Trunk(state), state.layers_by_block()
    with torch.no_grad(), state.guard.hold(exclusive=True), trunk.installed():
        for index in routed_first:
            with state.lease(selections[index]) as choice:
                trunk.depth = _first_adapted_block(state, layers_by_block, choice)
                outputs[index] = state.model(**{**inputs, "use_cache": False}, experts=choice)
    return [outputs[index] for index in range(len(selections))]


class _Trunk:
    """Stands in for the blocks' `forward`. Below `depth` no expert acts, so each block's first output serves again."""

    def __init__(self, state: State) -> None:
        self._state, self._thread = state, threading.get_ident()
        self._outputs: dict[int, Any] = {}
        self._router_logits: Tensor | None = None
        self.depth = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for index, block in enumerate(self._state.blocks):
                if "forward" in vars(block):
                    undo.callback(setattr, block, "forward", block.forward)
                else:
                    undo.callback(delattr, block, "forward")
                block.forward = functools.partial(self._run, index, block.forward)
            yield

    def _run(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        current = self._state.channel.current
        if index >= self.depth or threading.get_ident() != self._thread or not isinstance(current, ForwardPass):
            return forward(*args, **kwargs)
        if index not in self._outputs:
            self._outputs[index] = forward(*args, **kwargs)
            self._router_logits = current.logits if index == 0 else self._router_logits
        elif index == 0 and current.needs_router:
            router = self._state.router(self._state.require_adapter())
            assert router is not None and self._router_logits is not None
            current.follow(router, self._router_logits)
        return clone_tensors(self._outputs[index])  # the next block may write into its input


def _first_adapted_block(state: State, layers_by_block: list[list[AdaFuseLinear]], choice: Choice) -> int:
    if getattr(state.model.config.get_text_config(), "num_kv_shared_layers", 0):
        warnings.warn("This model's blocks share keys and values, so `forward_each` runs them all.", stacklevel=3)
        return 0
    if (adapter := state.active_adapter()) is not None:
        if any(
            choice.needs_router or e in choice.used for one in [*state.edited.values()] for e, _ in one.owned(adapter)
        ):
            return 0
        for index, layers in enumerate(layers_by_block):
            for ranks in (layer.true_ranks(adapter) for layer in layers if layer.acts(adapter)):
                if choice.needs_router or any(ranks[expert] for expert in choice.used):
                    return index
    return len(state.blocks)
