"""Transformers' private names outside of generation."""

from collections.abc import Callable

from torch import nn


def wrap_checkpoint_function(block: nn.Module, wrap: Callable[[Callable], Callable]) -> None:
    """Replace the function that `block` checkpoints itself with, if it has one, by `wrap` of it."""
    if (function := getattr(block, "_gradient_checkpointing_func", None)) is not None:
        block._gradient_checkpointing_func = wrap(function)  # type: ignore[assignment]
