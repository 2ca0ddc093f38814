"""The paper's strategies: add the routed experts into the weights with one launch, then run plain linears."""

import functools
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engine.executors.linears import HALF_TYPES, Linears, has_vectors
from ..engine.routes import Places, Routes
from ..ops import reference
from ..ops.quantized import Quantized
from ..ops.reference import Operand
from ..routing.choice import Choice
from ..routing.router import Router
from ..tuner.layers.linear import AdaFuseLinear
from ..tuner.state import State

SWITCHES_PER_ANCHOR = {torch.bfloat16: 32, torch.float16: 1024}
"""Each switch rounds every weight once, by 0.17% in bf16 and 0.02% in fp16, and the errors add in squares. These
counts keep the sum under 1%."""


class Merge(Linears):
    """`"merge"`: a working copy of each weight is set to the original plus the routed experts.

    Three kinds of layer gather their experts instead: early ones; those with vectors, which are no sum of products; and
    the head, whose weight may be the embedding's too.
    """

    strategy = "merge"
    _subtracts = False

    def __init__(self, state: State, adapter: str | None, ops: ModuleType, width: int) -> None:
        super().__init__(state, adapter, ops)
        self._new_route = functools.partial(Routes.empty, 1, width, 0, self.device, state.model.dtype)
        self._sources: dict[AdaFuseLinear, Operand] = {}
        self._targets: dict[AdaFuseLinear, Tensor] = {}
        self._expanded: list[tuple[Quantized, Tensor]] = []
        gathered = {layer for layer, operand in self.operands.items() if layer.is_head or has_vectors(operand)}
        for layer in [layer for layer in self.operands if layer not in self.early and layer not in gathered]:
            base: Any = layer.base_layer
            weight, (a, b, ranks, scale) = base.weight.data, self.operands[layer][2:6]
            if isinstance(a, Quantized) and isinstance(b, Quantized):  # `sgmm_merge` reads plain banks only
                self._expanded += [(a, a.expand()), (b, b.expand())]
                a, b = (values for _, values in self._expanded[-2:])
            stored_as_is = isinstance(base, nn.Linear)
            self._sources[layer] = Operand(weight, None, *((a, b) if stored_as_is else (b, a)), ranks, scale)
            self._targets[layer] = target = weight if self._subtracts else torch.empty_like(weight)
            self.operands[layer] = Operand(target if stored_as_is else target.T, base.bias)
        sources, targets = list(self._sources.values()), list(self._targets.values())
        suits_kernel = len({t.dtype for t in targets}) == 1 and targets[0].dtype in HALF_TYPES
        self._merger = self.ops if suits_kernel else reference
        self._table = self._merger.SegmentTable(sources, targets, width, self._subtracts)
        self._every_step = False

    @property
    def held_bytes(self) -> int:
        copies = () if self._subtracts else self._targets.values()
        return sum(tensor.nbytes for tensor in (*copies, *(values for _, values in self._expanded)))

    def begin(self, choice: Choice) -> None:
        for bank, values in self._expanded:
            values.copy_(bank.expand())
        self._every_step = choice.needs_router
        if not self._every_step:
            (pinned := self._new_route()).follow(choice.row(0))
            self._merge(pinned.route)

    def run_router(self, router: Router, x: Tensor) -> None:
        if self._every_step:
            super().run_router(router, x)
            self._merge(self.routes.route)

    def _merge(self, route: Places, old: Places | None = None) -> None:
        self._merger.sgmm_merge(self._table, (route[0][0], route[1][0]), old)
        self.launched |= self._merger is not reference

    def _adapted(self, layer: AdaFuseLinear, operand: Operand, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if layer in self._targets and operand.weight is not None:
            return functional.linear(x, operand.weight, operand.bias)
        return super()._adapted(layer, operand, x, *args, **kwargs)


class MergeInPlace(Merge):
    """`"merge_inplace"`: `W += new - old` in the base weights themselves, which a copy on the host restores."""

    strategy = "merge_inplace"
    _subtracts = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        ids, weights = self._new_route().route
        self._merged = (ids[0], weights[0])
        self._originals: list[tuple[Tensor, Tensor]] = []
        self._switches = 0
        self._interval = min([4096, *(SWITCHES_PER_ANCHOR.get(t.dtype, 4096) for t in self._targets.values())])

    def begin(self, choice: Choice) -> None:
        self._originals = [
            (weight, torch.empty_like(weight, device="cpu", pin_memory=weight.is_cuda).copy_(weight))
            for weight in self._targets.values()
        ]
        self._forget()
        self.state.guard.rewritten = bool(self._originals)  # there are none if every block is dropped
        self.state.guard.switches += 1
        super().begin(choice)

    def before_step(self, choices: Iterable[Choice]) -> None:
        super().before_step(choices)
        if self._every_step and self._switches == self._interval:
            self._anchor()
        self._switches += 1

    def finish(self) -> None:
        interrupt = None
        while self._originals:
            try:
                self._anchor()
                if self.device.type == "cuda":
                    torch.cuda.current_stream(self.device).synchronize()
                self.state.guard.rewritten, self._originals = False, []
            except KeyboardInterrupt as error:  # a second Ctrl-C must not leave the weights half restored
                interrupt = error
        if interrupt is not None:
            raise interrupt

    def _anchor(self) -> None:
        for weight, original in self._originals:
            weight.copy_(original, non_blocking=weight.is_cuda)
        self._forget()

    def _forget(self) -> None:
        self._merged[0].fill_(-1)
        self._merged[1].zero_()
        self._switches = 0

    def _merge(self, route: Places, old: Places | None = None) -> None:
        super()._merge(route, self._merged)
        for merged, new in zip(self._merged, route, strict=True):
            merged.copy_(new[0])
