"""How a step applies its route: each linear layer reads its base weight and the routed experts, and writes neither."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import compiled, reference
from ...ops.paged import Paging
from ...ops.reference import Operand
from ...routing.choice import FUSED, Choice
from ...routing.route import choose_by_row
from ...routing.router import NORM_EPS, Router
from ...tuner.layers.edited import edits_of_step, is_edited
from ...tuner.layers.linear import AdaFuseLinear
from ...tuner.state import State
from ..families.description import Layers, Norm
from ..graphs import Branch
from ..routes import Places, Routes, fill
from ..storage.weights import can_multiply, kernel_weight, large_product, storage_of
from .shared_input import Group, SharedInputs

HALF_TYPES = (torch.bfloat16, torch.float16)
SMALL_STEP = 64
"""`sgmm_linear` reads the weights once for every 64 tokens. Larger steps hand the base products to cuBLAS."""
BRANCHED_STEP = 256
"""Up to so many tokens, those products leave the GPU room to work on `A x` beside them."""


class Linears:
    """The `"gather"` strategy, for one adapter. One step uses it at a time.

    Attributes:
        ops: The kernel package, or its PyTorch reference.
        routes: Those of the step in progress.
        counters: The memory through which the blocks of a launch meet.
        large: Whether the step in progress hands its base products to cuBLAS.
        repeatable: Whether a token's bits must not depend on the rest of its step.
        launched: Whether a CUDA kernel has been launched.
        outputs: The tokens of the step that the head is given; `None` for all. The executor sets it.
        edited: The experts whose edits the step applies, each with a stamp that tells where those lie.
    """

    strategy, repeatable = "gather", False
    routes: Routes

    def __init__(self, state: State, adapter: str | None, ops: ModuleType) -> None:
        self.state, self.adapter, self.ops, self.device = state, adapter, ops, state.model.device
        self.operands = {layer: _operand(layer, adapter, ops) for layer in state.layers if layer.acts(adapter)}
        self.routers = {layer: router for layer in state.layers if (router := layer.router(adapter)) is not None}
        self.early = {layer for layer in self.operands if layer.setup(adapter).early}
        self.top_k = 1 if adapter is None else state.config(adapter).top_k
        self.has_kernels, self.launched = ops is not reference, False
        own_product = {layer for layer, operand in self.operands.items() if operand.weight is None}
        own_product -= {layer for layer, operand in self.operands.items() if has_vectors(operand) or layer.is_head}
        self._shared_inputs = SharedInputs(state.blocks, own_product - self.early)
        self.counters = ops.new_counters(self.device)
        self._arranged: dict[int, Any] = {}
        self.outputs: Tensor | None = None
        self.edited: tuple[tuple[int, Hashable], ...] = ()
        self._alone: dict[int, Tensor] = {}
        self._head_route: Places | None = None
        self._unfused: Places | None = None
        self._mlp_input: Tensor | None = None
        self._chained = self._prompts = self.large = False

    @property
    def held_bytes(self) -> int:
        return 0

    def begin(self, choice: Choice) -> None:
        """Start a call."""

    def before_step(self, choices: Iterable[Choice]) -> None:
        """The host's work for a step, which a graph doesn't replay. `choices` are those of its sequences."""
        self.edited = edits_of_step(self.state, self.adapter, choices)

    def replayed(self, routes: Routes) -> Routes:
        """`routes`, for one token of each row. If a route is being replayed, they take its next."""
        if (replay := self.state.channel.scope.replay) is not None and self.adapter is not None:
            routes.force(replay.take_one(self.device))
        return routes

    def edits(self, module: nn.Module) -> bool:
        """Whether the step changes `module`, which must then be called."""
        return bool(self.edited) and is_edited(module, self.adapter, dict(self.edited))

    def alone(self, expert: int, at_head: bool) -> Tensor:
        """bool `[tokens]`: where `expert` is pinned with weight 1, and no other."""
        if expert not in self._alone:
            ids, weights = self.routes.pinned
            self._alone[expert] = (ids[:, 0] == expert) & (weights[:, 0] == 1) & (ids[:, 1:] < 0).all(1)
        return self._alone[expert][self.outputs] if at_head and self.outputs is not None else self._alone[expert]

    def finish(self) -> None:
        """End a call, however it went."""

    @contextmanager
    def applying(self, routes: Routes, prompts: bool = False) -> Iterator[None]:
        """Run a step: the model's adapted layers call `linear` meanwhile.

        Steps with prompts count as large whatever their size, so that a new prompt length compiles no new kernel.
        """
        self.routes, self._chained, self._prompts = routes, False, prompts
        self.large = prompts or len(routes.routed) > SMALL_STEP
        try:
            with self.state.channel.driving(self):
                yield
        finally:
            self._arranged.clear()
            self._alone.clear()
            self.outputs = self._head_route = self._unfused = None

    def linear(self, layer: AdaFuseLinear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if layer in self.routers:
            self.run_router(self.routers[layer], x.reshape(-1, x.shape[-1]))
        if (setup := layer.setup(self.adapter)).opens_mlp:
            self._mlp_input = x
        if (operand := self.operands.get(layer)) is None:
            return layer.base_layer(x, *args, **kwargs)
        if setup.bottleneck:
            return self._bottleneck(layer, operand, layer.base_layer(x, *args, **kwargs))
        return self._adapted(layer, operand, x, *args, **kwargs)

    def fused(self, x: Tensor, layers: Layers, norm: Norm | None = None, **options: Any) -> Tensor:
        """The outputs of plain linear layers that share the input `x`, side by side. Options are `sgmm_linear`'s."""
        if layers[0] in self.routers:
            self.run_router(self.routers[layers[0]], self.normalised(x, norm))  # type: ignore[index]
        operands = [self.operands.get(layer) or self._without_experts(layer) for layer in layers]  # type: ignore[call-overload]
        operands = _halves(*operands) if options.get("glu") and len(operands) == 1 else operands
        route = self._route_of(*layers)
        launches = [list(alike) for _, alike in itertools.groupby(operands, lambda one: storage_of(one.weight))]
        if (self.large and not self.repeatable) or len(launches) == 1:
            return self._launch(x, operands, route, norm=norm, **options)
        outputs: list[Tensor] = []
        for alike in launches:  # a quantized Qwen3.5, for one, keeps two of four in 16 bits
            outputs += self._launch(x, alike, route, norm=norm).split([len(one.weight) for one in alike], 1)  # type: ignore[arg-type]
        return self.ops.sgmm_expand(outputs, [Operand(None, None)] * len(outputs), None, **options)

    def normalised(self, x: Tensor, norm: Norm | None, **options: Any) -> Tensor:
        """On the kernel, whose options these are."""
        return x if norm is None else self.ops.rms_norm(x, *norm, chained=True, **options)

    def attend(self, qkv: Tensor, cache: Tensor, paging: Paging, **options: Any) -> Tensor:
        """The attention kernels, which share the linears' counters."""
        self.launched = True
        return self.ops.attend(qkv, cache, paging, self.counters, repeatable=self.repeatable, **options)

    def run_router(self, router: Router, x: Tensor) -> None:
        route, routed = self.routes.route, self.routes.routed
        if self._takes(x) and not torch.compiler.is_compiling():
            weight, bias = router.weight.float(), router.bias.float()
            options = {"abstains": router.abstains, "shared": router.shared}
            self.ops.route(x.contiguous(), weight, bias, router.top_k, NORM_EPS, routed, route, **options)
        else:
            fill(route, choose_by_row(routed[:, None], router.pick(router(x)), route))
        self._chained = False  # a chained kernel reads the route before the kernel ahead of it has ended

    def _route_of(self, *layers: nn.Module) -> Places:
        if self.early.intersection(layers):
            return self.routes.pinned
        if self.outputs is None or layers[0] not in self.operands or not layers[0].is_head:
            return self.routes.route
        ids, weights = (torch.index_select(part, 0, self.outputs) for part in self.routes.route)
        self._head_route, self._chained = (ids, weights), False  # kept, because `_arranged` goes by its `id`
        return self._head_route

    def _without_experts(self, layer: nn.Module) -> Operand:
        found = kernel_weight(layer.base_layer if isinstance(layer, AdaFuseLinear) else layer, self.ops)
        assert found is not None
        return Operand(*found)

    def _launch(self, x: Tensor, operands: Sequence[Operand], route: Places, **options: Any) -> Tensor:
        self.launched = True
        if self.large or getattr(operands[0].weight, "dtype", None) == torch.float32:  # a widened base's
            return self._launch_large(x, operands, route, **options)
        chained, self._chained = self._chained, True
        return self.ops.sgmm_linear(x, operands, route, self.counters, chained=chained, **options)

    def _launch_large(
        self, x: Tensor, operands: Sequence[Operand], route: Places, norm: Norm | None = None, **options: Any
    ) -> Tensor:
        """cuBLAS does the base products, and `sgmm_expand` adds it all up."""
        x, gelu = self.normalised(x, norm), options.pop("gelu", False)
        has_experts = any(operand.a is not None for operand in operands)
        with Branch(x.device, wanted=has_experts and len(x) <= BRANCHED_STEP) as branch:
            shrunk = self._shrink(x, operands, route, gelu) if has_experts else None
        if operands[0].weight is None:
            bases = [options.pop("residual")]
        else:
            bases = [large_product(x, operand.weight, operand.bias, self.ops) for operand in operands]  # type: ignore
        branch.join()
        if not has_experts and len(bases) == 1 and options.get("residual") is None and options.get("factor", 1) == 1:
            return bases[0]
        return self.ops.sgmm_expand(bases, operands, shrunk, chained=has_experts, **options)

    def _shrink(self, x: Tensor, operands: Sequence[Operand], route: Places, gelu: bool) -> object:
        if id(route) not in self._arranged:
            experts = next(operand.a.shape[0] for operand in operands if operand.a is not None)
            self._arranged[id(route)] = self.ops.group_tokens(route, experts)
        return self.ops.sgmm_shrink(x, operands, self._arranged[id(route)], gelu)

    def _in_pytorch(self, x: Tensor, operand: Operand, route: Places, **options: Any) -> Tensor:
        if (repeats := len(x) // len(route[0])) > 1:  # as in Doge, the layer reads its row's cached tokens again
            route = route[0].repeat_interleave(repeats, 0), route[1].repeat_interleave(repeats, 0)
        elif self._prompts and operand.a is not None and operand.b is not None:
            if id(route) not in self._arranged:  # the host waits for this, but no such step is captured
                self._arranged[id(route)] = route[0].clamp(min=0).unique(return_inverse=True)
            used, ids = self._arranged[id(route)]
            if len(used) < operand.a.shape[0]:
                parts = {name: getattr(operand, name) for name in ("a", "b", "gains", "biases")}
                operand = operand._replace(**{name: part[used] for name, part in parts.items() if part is not None})
                route = ids, route[1]
        return reference.sgmm_linear(x, [operand], route, **options)

    def _adapted(self, layer: AdaFuseLinear, operand: Operand, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        flat, base, compiling = x.reshape(-1, x.shape[-1]), None, torch.compiler.is_compiling()
        if torch.is_autocast_enabled(x.device.type):
            flat = flat.to(torch.get_autocast_dtype(x.device.type))
        route, vectors = self._route_of(layer), has_vectors(operand)
        weight = None if layer.is_head and self.edits(layer.base_layer) else operand.weight
        if not can_multiply(weight, operand.bias, flat.dtype, self._takes(flat, route) and not compiling):
            if self._takes(flat, route) and not (args or kwargs or compiling or self.large or vectors):
                experts = functools.partial(self._experts_only, flat.contiguous(), route)
                return self._shared_inputs.output(layer, x, experts)
            base = layer.base_layer(x, *args, **kwargs).reshape(len(flat), -1)
            bias = None if operand.gains is None else getattr(layer.base_layer, "bias", None)  # gains leave it out
            flat, operand = flat.to(base.dtype), Operand(None, None if bias is None else bias.to(base), *operand[2:])
        if not self._takes(flat, route) or (compiling and (vectors or not isinstance(operand.a, Tensor))):
            y = self._in_pytorch(flat, operand, route, residual=base)
        elif vectors and base is not None:  # the experts-only form of `sgmm_linear` takes none
            y = self._launch_large(flat.contiguous(), [operand], route, residual=base.contiguous())
            self.launched, self._chained = True, False
        elif compiling:
            y = compiled.sgmm_linear(flat, *operand[:6], *route, self.counters, base)
            self.launched = True
        else:
            y = self._launch(flat.contiguous(), [operand], route, residual=None if base is None else base.contiguous())
        return y.view(*x.shape[:-1], -1)

    def _bottleneck(self, layer: AdaFuseLinear, operand: Operand, output: Tensor) -> Tensor:
        """Down, GELU and up add to the base layer's `output`. A graph has no branch, so a fusion always runs."""
        y, beside, self._mlp_input = output.reshape(-1, output.shape[-1]).contiguous(), self._mlp_input, None
        beside = None if beside is None else beside.reshape(y.shape).to(y.dtype).contiguous()
        first = ids, weights = self.routes.route
        if self.adapter is not None and layer.fusion(self.adapter) is not None:
            y = layer.add_fused(y, y if beside is None else beside, self.adapter, ids[:, :1] == FUSED)
            first = self._unfused = self._unfused or (ids.clamp(min=-1), weights)
            self._chained = False
        for route in (first, *self.routes.stacked):
            x = y if beside is None else beside
            if self._takes(x) and not torch.compiler.is_compiling():
                y = self._launch(x, [operand], route, gelu=True, residual=y)
            else:
                y = self._in_pytorch(x, operand, route, gelu=True, residual=y)
        return y.view(output.shape)

    def _experts_only(self, x: Tensor, route: Places, group: Group) -> Tensor:
        self._chained = False
        shares = self._launch(x, [Operand(None, None, *self.operands[layer][2:]) for layer in group], route)
        self._chained = False
        return shares

    def _takes(self, x: Tensor, route: Places | None = None) -> bool:
        return self.has_kernels and x.dtype in HALF_TYPES and len(x) == len((route or self.routes.route)[0])


def has_vectors(operand: Operand) -> bool:
    return operand.gains is not None or operand.biases is not None


def _operand(layer: AdaFuseLinear, adapter: str | None, ops: ModuleType) -> Operand:
    """Without a weight if the base layer has to do its own product, as a transposed one does."""
    a, b = (bank.stack for bank in layer.banks(adapter))
    setup = layer.setup(adapter)
    if (ranks := setup.live_ranks) is None and setup.ranks is not None:
        ranks = torch.tensor(setup.ranks, dtype=torch.int32, device=a.device)
    base = None if setup.bottleneck else kernel_weight(layer.base_layer, ops)
    (weight, bias), vectors = base or (None, None), layer.banks(adapter)[1].vectors
    return Operand(weight, bias, a, b, ranks, setup.scale, 0, vectors.get("gains"), vectors.get("biases"))


def _halves(joined: Operand) -> list[Operand]:
    """The gate and the up projection of a layer that holds both."""
    assert joined.weight is not None
    size, halves = len(joined.weight) // 2, []
    for first in (0, size):
        bias = None if joined.bias is None else joined.bias[first : first + size]
        halves.append(joined._replace(weight=joined.weight[first : first + size], bias=bias, b_first=first))
    return halves
