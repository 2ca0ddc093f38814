"""What the plug-in adds to a model: one router, and experts on joined linear layers. None of it needs vLLM.

It works on a flat list of tokens, never waits for the device, and has no branch on the number of tokens.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engine.executors.linears import HALF_TYPES, SMALL_STEP
from ..ops import loader
from ..ops.masked import add_masked_experts
from ..routing.router import Router
from . import operators

MOST_PARTS = 4
"""Of a joined layer, in one launch of the kernels."""


class Banks(NamedTuple):
    """The experts of one of the layers that a joined layer holds side by side. Their scale is folded into `b`.

    Attributes:
        a: `[experts, rank, in]`.
        b: `[experts, rank, out]`.
        ranks: The part of each expert that isn't zero padding.
    """

    a: Tensor
    b: Tensor
    ranks: Sequence[int]

    @classmethod
    def blank(cls, experts: int, inputs: int, outputs: int) -> "Banks":
        """For a part without experts."""
        return cls(torch.zeros(experts, 1, inputs), torch.zeros(experts, 1, outputs), [0] * experts)


def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if not loader.may_have_kernels(device):
        return "the kernels need a CUDA GPU"
    if dtype not in HALF_TYPES:
        return f"the kernels take bf16 or fp16, and the model is in {dtype}"
    return found if isinstance(found := loader.kernels_for(device), str) else None


class Routing(nn.Module):
    """The source of a model's route: its router, or without one, a single expert that every token uses.

    Attributes:
        current: The ids, weights and packed groups of the pass in progress, and `None` between passes. A compiler sees
            the router's layer write this and the later layers read it, so in a graph it is an intermediate value.
    """

    ids: Tensor
    weights: Tensor

    def __init__(self, router: Router | None, device: torch.device, dtype: torch.dtype, kernels: bool) -> None:
        super().__init__()
        self.device, self.dtype, self.kernels = device, dtype, kernels
        self.router = copy.deepcopy(router)
        if self.router is not None:  # vLLM expects every parameter in the base's checkpoint, but looks after buffers
            for name, parameter in list(self.router.named_parameters()):
                delattr(self.router, name)
                self.router.register_buffer(name, parameter.detach().to(device), persistent=False)
        self.current: tuple[Tensor, Tensor, Tensor | None] | None = None
        self._decided_in: tuple[str, torch.cuda.Stream] | None = None
        self.register_buffer("ids", torch.zeros(SMALL_STEP, 1, dtype=torch.int32, device=device), persistent=False)
        self.register_buffer("weights", torch.ones(SMALL_STEP, 1, dtype=torch.float32, device=device), persistent=False)

    def decide(self, x: Tensor, layer: str = "") -> None:
        """Route the tokens `x`, `[tokens, in]`, which are the input of `layer`."""
        assert self.router is not None
        if _has_streams(x):
            self._decided_in = layer.rpartition(".")[0], torch.cuda.current_stream(x.device)
        if self.kernels:
            router = self.router
            self.current = operators.route(x, router.weight, router.bias, router.top_k, router.abstains, router.shared)
        else:
            self.current = (*self.router.pick(self.router(x)), None)

    def route_for(self, x: Tensor, layer: str) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.router is None:
            return self.ids, self.weights, None
        if self.current is None:
            raise RuntimeError(
                f"`{layer}` has routed experts, but this model runs it before the router, or outside the compiled "
                "graph that holds the route. `--enforce-eager` cures the latter."
            )
        if self.current[0].shape[0] != x.shape[0]:
            raise RuntimeError(f"`{layer}` has routed experts, but this model gives it other tokens than the router.")
        if _has_streams(x) and self._decided_in is not None:
            module, stream = self._decided_in  # later modules start after all of this one's streams have joined
            if layer.rpartition(".")[0] == module and torch.cuda.current_stream(x.device) != stream:
                raise RuntimeError(
                    f"`{layer}` has routed experts, but this model runs it beside the router, on another stream. Use "
                    'an adapter with `router_input="context"`.'
                )
        return self.current


def _has_streams(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling()


class JoinedExperts(nn.Module):
    """The experts of a linear layer whose output is that of one or more parts side by side, such as q, k and v."""

    ranks: Tensor | None
    counters: Tensor | None

    def __init__(self, name: str, parts: Sequence[Banks], routing: Routing) -> None:
        super().__init__()
        self.name, self.sizes, device = name, [part.b.shape[-1] for part in parts], routing.device
        self.kernels = routing.kernels and len(parts) <= MOST_PARTS
        for index, part in enumerate(parts):
            for factor, bank in (("a", part.a), ("b", part.b)):
                own = bank.to(device, routing.dtype, copy=True, memory_format=torch.contiguous_format)
                if not own.isfinite().all():
                    raise ValueError(f"The experts of `{name}` have values too large for {routing.dtype}.")
                self.register_buffer(f"{factor}{index}", own, persistent=False)
        padded = any(min(part.ranks) < part.a.shape[1] for part in parts)
        ranks = torch.tensor([part.ranks for part in parts], dtype=torch.int32, device=device) if padded else None
        self.register_buffer("ranks", ranks, persistent=False)
        # Each layer has its own, since a model may run two layers at once on two streams.
        counters = loader.load_package().new_counters(device) if self.kernels else None
        self.register_buffer("counters", counters, persistent=False)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
        """The layer's whole output, from its plain `weight`. A small step then takes one launch."""
        if not self.kernels:
            return self.add(x, functional.linear(x, weight, bias), routing)
        return self._launch(x, weight, bias, None, routing)

    def add(self, x: Tensor, base: Tensor, routing: Routing) -> Tensor:
        """Add the experts to `base`, the output of a layer that does its own product, as a quantized one does."""
        if self.kernels:
            return self._launch(x, None, None, base, routing)
        (ids, weights, _), (downs, ups) = routing.route_for(x, self.name), self._banks()
        if routing.router is None:
            gates = weights[:1]
        else:
            gates = weights.new_zeros(x.shape[0], downs[0].shape[0]).scatter_add(1, ids.long().clamp(min=0), weights)
        parts = zip(base.split(self.sizes, 1), downs, ups, strict=True)
        outputs = [add_masked_experts(y, x, a, b, gates[:, None], 1.0) for y, a, b in parts]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def _launch(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, base: Tensor | None, routing: Routing
    ) -> Tensor:
        route = routing.route_for(x, self.name)
        return operators.adapted_linear(x, weight, bias, base, *self._banks(), self.ranks, *route, self.counters)

    def _banks(self) -> tuple[list[Tensor], list[Tensor]]:
        parts = range(len(self.sizes))
        return [getattr(self, f"a{index}") for index in parts], [getattr(self, f"b{index}") for index in parts]
