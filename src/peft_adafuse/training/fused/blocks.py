"""A training pass through the blocks that a family's description gives, with none of the model's own code."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ...engine.families.description import Attention, GatedMlp, LayerInput, Layers, Norm, Part
from ...ops.reference import Operand
from .functions import Gated, Normalise, Projection, Rotate, project
from .packing import Sequences
from .stack import BlockStack, Stretch

Shared = dict[int, tuple[Tensor, Tensor]]


class PackedRoute(NamedTuple):
    """`groups` is the route as the kernels take it, and `weights` what gets its gradient."""

    groups: object
    weights: Tensor

    @classmethod
    def of(cls, ops: ModuleType, ids: Tensor, weights: Tensor, experts: int) -> "PackedRoute":
        """From `[tokens, width]`."""
        return cls(ops.group_tokens((ids.int(), weights.detach().float()), experts), weights)


class _Lap:
    """The runs of some parts: one, or with a checkpoint another for each backward pass.

    Attributes:
        shrunk: The products with A, which are small enough to keep.
        shared: The keys and values of earlier blocks that later ones read, by layer. `offered` are this block's.
    """

    def __init__(self, shared: Shared, checkpointed: bool = False) -> None:
        self.shared, self.checkpointed, self.runs = dict(shared), checkpointed, 0
        self.offered: Shared = {}
        self.shrunk: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)


class Treatment(NamedTuple):
    """How one pass treats the layers.

    Attributes:
        checkpointed: For each block.
        dropouts: On the experts' input, for the layers that have any.
        targets: For the layers whose banks autograd doesn't follow, where the gradients of A and B go.
    """

    checkpointed: tuple[bool, ...]
    dropouts: Mapping[nn.Module, nn.Module]
    targets: Mapping[nn.Module, Sequence[Tensor]]


class Blocks:
    """Runs stretches of blocks on a flat list of tokens.

    Args:
        route_for: Gives the route of layers that share an input, when they are about to read it.
        for_blocks: Each token's input for each block, if the family has any.
    """

    def __init__(
        self,
        stack: BlockStack,
        settings: Treatment,
        sequences: Sequences,
        route_for: Callable[[Layers, Tensor], PackedRoute | None],
        for_blocks: Tensor | None,
    ) -> None:
        self._stack, self._ops, self._settings, self._sequences = stack, stack.ops, settings, sequences
        self._route_for, self._for_blocks = route_for, for_blocks
        self._angles: dict[Tensor, Tensor] = {}

    def run(self, stretches: Sequence[Stretch], x: Tensor, shared: Shared) -> Tensor:
        """`shared` has the keys and values that later blocks read, by layer, and gains those of these."""
        options: dict[str, Any] = {"preserve_rng_state": bool(self._settings.dropouts), "determinism_check": "none"}
        for index, parts, scalar, routes in stretches:
            lap = _Lap(shared, self._settings.checkpointed[index] and not routes)
            run = functools.partial(self._parts, parts, index, lap)
            x = checkpoint(run, x, use_reentrant=False, **options) if lap.checkpointed else run(x)
            x = x if scalar is None else x * scalar
            shared |= lap.offered
            lap.offered = {}  # or their graph would hold itself
        return x

    def _parts(self, parts: list[Part], index: int, lap: _Lap, x: Tensor) -> Tensor:
        lap.runs += 1
        for part in parts:
            if part.before is None:
                read = x.to(self._stack.dtype)
            else:
                read, x = Normalise.apply(self._ops, x, part.before, self._stack.dtype)
            inner, last = self._inner(part, read, index, lap)
            ends = lap.runs > 1 and part is parts[-1] and part.after is None
            plain = part.after is None and part.factor == 1 and x.dtype == inner.dtype
            (y,) = self._linears(inner, (last,), lap, residual=x if plain else None, is_unused=ends)
            x = y if plain else x.add(y if part.after is None else self.normalised(y, part.after), alpha=part.factor)
        return x

    def _inner(self, part: Part, x: Tensor, index: int, lap: _Lap) -> tuple[Tensor, nn.Module]:
        """A part up to its last linear layer: that layer's input, and the layer."""
        if isinstance(body := part.body, Attention):
            return self._attend(body, self._linears(x, body.qkv, lap), index, lap), body.output
        if isinstance(body, GatedMlp):
            return self._linears(x, body.gate_and_up, lap, glu=body.activation)[0], body.down
        assert isinstance(body, LayerInput) and self._for_blocks is not None
        (gate,) = self._linears(x, (body.gate,), lap)
        return (body.activation(gate) * self._for_blocks[:, index]).to(x.dtype), body.projection

    def _attend(self, body: Attention, qkv: Sequence[Tensor], index: int, lap: _Lap) -> Tensor:
        layout, options, sequences = self._stack.layout, body.options, self._sequences
        source, parts = layout.sources[index], options["cached_parts"]
        layer = layout.paged(source)
        if len(qkv) <= parts:  # one layer holds all three
            size = layer.key_heads * layer.dim
            qkv = qkv[0].split([qkv[0].shape[1] - 2 * size, size, size], 1)
        heads = [*map(self.normalised, qkv, body.wide_norms)] if body.wide_norms else qkv[:2]
        turning = layer.dim, self._angles_of(options["rotary"]), options.get("head_norm")
        q, *keys = Rotate.apply(self._ops, turning, *heads)
        if boost := options.get("boost"):
            q = q * (1 + boost[0] * (sequences.positions // boost[1]).log1p()).to(q.dtype)[:, None, None]
        if keys:
            v = qkv[-1].unflatten(1, (-1, layer.dim))
            keys.append(
                functional.rms_norm(v, [layer.dim], eps=options["head_norm"][2]) if options["value_norm"] else v
            )
            if source in layout.sources[index + 1 :]:
                lap.offered[source] = keys[0], keys[1]
        k, v = keys or lap.shared[source]
        return sequences.attend(q, k, v, options["scale"], None if layout.prompt_limit else layer.window)

    def _angles_of(self, rotary: tuple[Tensor, float] | None) -> Tensor | None:
        if rotary is None:
            return None
        if (frequencies := rotary[0]) not in self._angles:
            is_long = self._sequences.last_position >= (self._stack.layout.rotary_limit or 0)
            turns = (
                self._sequences.positions[:, None]
                * (frequencies[int(is_long)] if frequencies.ndim > 1 else frequencies).float()
            )
            self._angles[frequencies] = torch.stack([turns.cos(), turns.sin()], 1).mul_(rotary[1])
        return self._angles[frequencies]

    def normalised(self, x: Tensor, norm: Norm) -> Tensor:
        return Normalise.apply(self._ops, x, norm, self._stack.dtype)[0]

    def _linears(
        self,
        x: Tensor,
        layers: Layers,
        lap: _Lap,
        *,
        glu: str | None = None,
        residual: Tensor | None = None,
        is_unused: bool = False,
    ) -> Sequence[Tensor]:
        """The outputs of layers that share the input `x`; or the one that `glu` makes of them."""
        ops, route, (_, dropouts, targets) = self._ops, self._route_for(layers, x), self._settings
        operands, (groups, weights) = [self._stack.operands[layer] for layer in layers], route or (None, None)
        apart = [at for at, layer in enumerate(layers) if route and operands[at].a is not None and layer in dropouts]
        own = [Operand(*one[:2]) for one in operands] if apart or not route else operands
        whole = all(one.a is not None for one in own)
        gates, adds = whole and glu is not None and len(layers) == 2, whole and residual is not None
        thrown_away = (lap.checkpointed and lap.runs == 1) or not torch.is_grad_enabled()
        into = [target for layer in layers for target in targets.get(layer, ())] or None
        how = Projection(ops, own, groups, glu if gates else None, lap.shrunk[layers[0]], thrown_away, is_unused, into)
        outputs = [*project(how, x, weights, residual if adds else None)]
        for at in apart:  # each layer drops other values of its input
            how = Projection(ops, [operands[at]._replace(weight=None)], groups, None, [])
            (outputs[at],) = project(how, dropouts[layers[at]](x), weights, outputs[at])
        if glu and not gates:
            return [Gated.apply(ops, *(outputs if len(outputs) == 2 else outputs[0].chunk(2, 1)), glu)]
        return outputs if adds or residual is None else [residual + outputs[0]]
