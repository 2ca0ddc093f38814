"""A decoder in the terms of the fused executor. It refers to the model's own tensors and layers, and copies none."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

Layers = tuple[nn.Module, ...]
"""Linear layers that share an input, with or without experts."""


class Norm(NamedTuple):
    """An RMS norm, whose result is multiplied by `offset + gain`."""

    gain: Tensor
    eps: float
    offset: int = 0


class Attention(NamedTuple):
    """A block's attention. Its window belongs to the cache's layout.

    Attributes:
        qkv: Their outputs side by side are the queries, the keys and the values.
        rotary: The inverse frequencies, and the factor on their sines and cosines.
        head_norms: On each query head, and on each key head.
    """

    norm: Norm
    qkv: Layers
    output: nn.Module
    scale: float
    rotary: tuple[Tensor, float]
    head_norms: tuple[Norm, Norm] | None


class GatedMlp(NamedTuple):
    """`down(silu(gate(x)) * up(x))`."""

    norm: Norm
    gate_and_up: Layers
    down: nn.Module


class Block(NamedTuple):
    """Two parts, each of which adds to the residual stream."""

    mixer: Attention
    feed_forward: GatedMlp


class Decoder(NamedTuple):
    """A whole model. Its embedding is simply called, and so is a head that isn't a plain linear layer."""

    embedding: Callable[[Tensor], Tensor]
    blocks: list[Block]
    norm: Norm
    head: nn.Module
