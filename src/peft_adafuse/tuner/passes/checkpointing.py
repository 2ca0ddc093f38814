"""Gives a block that is recomputed in the backward pass the route that it had in the forward pass."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...routing.channel import Channel
from ...routing.route import Route
from .forward_pass import ForwardPass


class RoutedCheckpoint:
    """Wraps a block's checkpoint function, making the route an output of the router's block and an input of the rest.

    Reentrant checkpointing tracks gradients through arguments and results only.
    """

    def __init__(self, checkpoint: Callable[..., Any], channel: Channel) -> None:
        self.checkpoint = checkpoint
        self.channel = channel

    def __call__(self, block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer = self.channel.current
        if not isinstance(outer, ForwardPass) or not torch.is_grad_enabled():
            return self.checkpoint(block, *args, **kwargs)
        entry = copy.copy(outer)
        entry.expects_grad = False

        def run(*inputs: Any) -> tuple[Any, ...]:
            inner = copy.copy(entry)
            if entry.route is not None:
                inner.route = dataclasses.replace(entry.route, gates=inputs[-1])
            previous, self.channel.current = self.channel.current, inner
            try:
                output = block(*inputs[:-1])
            finally:
                self.channel.current = previous
            results = (*output, None) if isinstance(output, tuple | list) else (output,)  # told apart by length
            if entry.logits is not None or inner.logits is None or inner.route is None:
                return (*results, None, None, None, None)
            return (*results, inner.route.ids, inner.route.weights.detach(), inner.route.gates, inner.logits)

        route = None if entry.route is None else entry.route.gates
        *results, ids, weights, gates, logits = self.checkpoint(run, *args, route, **kwargs)
        if logits is not None:
            outer.route, outer.logits = Route(ids, weights, gates), logits
        return tuple(results[:-1]) if len(results) > 1 else results[0]


class RestoreRoute:
    """A block's forward hook, for checkpoint wrappers that we don't see, such as torch's own.

    The gradient reaches a block's output just before the block is recomputed, and in the same thread.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    def __call__(self, block: nn.Module, args: Any, output: Any) -> None:
        current = self.channel.current
        hidden = output[0] if isinstance(output, tuple | list) else output
        if torch.compiler.is_compiling() or not isinstance(current, ForwardPass) or not hidden.requires_grad:
            return
        snapshot = copy.copy(current)
        snapshot.expects_grad = False

        def restore(gradient: Tensor) -> None:
            self.channel.current = copy.copy(snapshot)

        hidden.register_hook(restore)
