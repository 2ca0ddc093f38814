"""Linear layers whose bits for a token depend on nothing else in the step."""

from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.reference import Operand
from ...tuner.layers.linear import AdaFuseLinear
from ...tuner.state import State
from ..families.description import Architecture, GatedDelta, Mixture, Norm
from ..routes import Places
from ..storage.weights import is_kernel_linear
from .linears import SMALL_STEP, Linears

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def why_not_together(state: State, decoder: Architecture, ops: ModuleType) -> str | None:
    """What keeps the fused step from giving a sequence the same bits among others as alone."""
    if any(isinstance(part.body, Mixture | GatedDelta) for block in decoder.blocks for part in block.parts):
        return "its blocks have a mixture of experts or a recurrent layer"
    if state.edited:
        return "an imported LoRA replaces some of its modules"
    head = decoder.head.base_layer if isinstance(decoder.head, AdaFuseLinear) else decoder.head
    if decoder.copies is not None or not is_kernel_linear(head, ops, decoder.norm.gain.dtype):
        return "its head or its norms aren't in the dtype of its steps"
    return None


class RepeatableLinears(Linears):
    """Every step runs on `sgmm_linear`. A large one takes its base products from cuBLAS where those have the same bits.

    They do unless cuBLAS splits the sums, which it may for any shape. So each shape is tried once.
    """

    repeatable = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._products: dict[Hashable, Product | None] = {}

    def _launch(
        self, x: Tensor, operands: Sequence[Operand], route: Places, norm: Norm | None = None, **options: Any
    ) -> Tensor:
        if getattr(weight := operands[0].weight, "dtype", None) == torch.float32:
            return super()._launch(x, operands, route, norm=norm, **options)
        x, chained, self._chained, self.launched = self.normalised(x, norm), self._chained, True, True
        if len(x) > SMALL_STEP and isinstance(weight, Tensor):
            ways: list[Any] = [self._product_for(x, one) for one in operands]
            if all(ways):
                options["products"] = [way(x, *one[:2]) for way, one in zip(ways, operands, strict=True)]
        return self.ops.sgmm_linear(x, operands, route, self.counters, repeatable=True, chained=chained, **options)

    def _product_for(self, x: Tensor, operand: Any) -> Product | None:
        weight, bias = operand[:2]
        if (key := (len(x), weight.shape, weight.data_ptr() % 256, bias is None)) not in self._products:
            trial = torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(0))
            ours = self.ops.sgmm_linear(trial, [Operand(weight, bias)], None, self.counters, repeatable=True)
            ways: list[Product] = [functional.linear, *[_in_halves] * (len(x) % 2 == 0)]
            self._products[key] = next((way for way in ways if torch.equal(way(trial, weight, bias), ours)), None)
            if self._products[key] is None:
                self.state.kept.warn_once("cuBLAS doesn't give a repeatable step's bits for some sizes")
        return self._products[key]


def _in_halves(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """cuBLAS doesn't split the sums of a batched product."""
    halves, weights = x.unflatten(0, (2, -1)), weight.T.expand(2, -1, -1)
    return (torch.bmm(halves, weights) if bias is None else torch.baddbmm(bias, halves, weights)).flatten(0, 1)
