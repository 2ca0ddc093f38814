"""What a fused training pass needs to know of a model."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...engine.families.description import Architecture, Attention, GatedMlp, LayerInput, Layers, Part
from ...engine.layout import Layout
from ...ops.reference import Operand


class Stretch(NamedTuple):
    """Consecutive parts of one block.

    Attributes:
        scalar: Multiplies the stream after them.
        routes: Whether the router reads among them. They are never computed again, since a route is made once.
    """

    block: int
    parts: list[Part]
    scalar: Tensor | None
    routes: bool = False


class BlockStack(NamedTuple):
    """It lasts until the model changes.

    Attributes:
        dtype: The one that products are in. The residual stream keeps that of the embeddings.
        operands: For each linear layer its weight and bias, and its banks if it has experts.
        ahead: Up to the part in which the router reads; `behind` is the rest, where all layers have the same route.
    """

    ops: ModuleType
    dtype: torch.dtype
    architecture: Architecture
    layout: Layout
    operands: dict[nn.Module, Operand]
    ahead: list[Stretch]
    behind: list[Stretch]


def stretches_of(architecture: Architecture, routing: Part | None) -> tuple[list[Stretch], list[Stretch]]:
    """A stack's `ahead` and `behind`."""
    whole = [Stretch(index, *block) for index, block in enumerate(architecture.blocks)]
    for index, parts, scalar, _ in whole:
        if end := next((at for at, part in enumerate(parts, 1) if part is routing), 0):
            first, rest = Stretch(index, parts[:end], None, routes=True), Stretch(index, parts[end:], scalar)
            return [*whole[:index], first], [rest, *whole[index + 1 :]]
    return [], whole


def layers_of(part: Part) -> Layers:
    """Its linear layers, if it is of a kind that the pass knows."""
    if isinstance(body := part.body, Attention):
        return *body.qkv, body.output
    if isinstance(body, GatedMlp):
        return *body.gate_and_up, body.down
    return (body.gate, body.projection) if isinstance(body, LayerInput) else ()
