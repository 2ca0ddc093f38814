"""A decoder in the terms of the fused executor. It refers to the model's own tensors and layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..storage.widened import NarrowCopies

Layers = tuple[nn.Module, ...]
"""Linear layers that share an input, with or without experts."""


class Norm(NamedTuple):
    """An RMS norm, whose result is multiplied by `offset + gain`."""

    gain: Tensor
    eps: float
    offset: int = 0


class Attention(NamedTuple):
    """Softmax attention. Its window, and the layer of the cache that it reads, belong to the layout.

    Attributes:
        qkv: Their outputs side by side are the queries, the keys and the values.
        wide_norms: On the queries of all heads together, and on their keys.
        options: Those of the `attend` kernel: the scale, the rotary form, head norms, gates and the like.
    """

    qkv: Layers
    output: nn.Module
    wide_norms: tuple[Norm, Norm] | None
    options: dict[str, Any]


class GatedDelta(NamedTuple):
    """Gated DeltaNet, which keeps a recurrent state in place of keys and values.

    Attributes:
        inputs: Their outputs side by side are the input of the `gated_delta` kernel.
        decay: For each value head, the logarithm of its rate and its bias.
    """

    inputs: Layers
    output: nn.Module
    taps: Tensor
    decay: tuple[Tensor, Tensor]
    norm: Norm


class GatedMlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`. One layer may hold both the gate and up."""

    gate_and_up: Layers
    down: nn.Module
    activation: str


class Mixture(NamedTuple):
    """The base model's own mixture of experts.

    Attributes:
        gates: The weight that scores the experts, and that of the shared expert's gate if there is one.
        module: The stock module, for a widened base and for steps that edit the norm before it.
    """

    gates: tuple[Tensor, ...]
    gate_up: Tensor
    down: Tensor
    top_k: int
    normalised: bool
    shared: GatedMlp | None
    module: nn.Module


class LayerInput(NamedTuple):
    """`projection(activation(gate(x)) * e)`, where `e` is the token's embedding for this block."""

    gate: nn.Module
    activation: Callable[[Tensor], Tensor]
    projection: nn.Module


class Part(NamedTuple):
    """One addition to the residual stream: `x + factor * after(body(before(x)))`."""

    before: Norm | None
    body: Attention | GatedDelta | GatedMlp | Mixture | LayerInput
    after: Norm | None = None
    factor: float = 1.0


class Block(NamedTuple):
    """Parts in order. `scalar` multiplies the stream after the last, which must then have a norm `after`."""

    parts: list[Part]
    scalar: Tensor | None = None


class Architecture(NamedTuple):
    """A whole model. A head that isn't a plain linear layer is simply called.

    Attributes:
        embed: Gives token ids `[tokens, 1]` their embeddings `[tokens, 1, features]`, and those for each block
            `[tokens, 1, blocks, features]` if there are any.
        norms: The module of each norm's gain, for steps in which a LoRA edits it.
        logit_cap: Logits become `cap * tanh(logit_factor * logit / cap)`.
        copies: For a widened base, what its norms and taps refer to. Its other tensors in fp32 are multiplied in fp32.
    """

    embed: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    blocks: list[Block]
    norm: Norm
    head: nn.Module
    norms: dict[Tensor, nn.Module]
    logit_factor: float = 1.0
    logit_cap: float | None = None
    copies: NarrowCopies | None = None
