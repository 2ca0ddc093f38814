"""`sgmm_linear` as an operator that `torch.compile` can leave whole."""

import torch
from torch import Tensor

from . import loader
from .reference import Operand


@torch.library.custom_op("peft_adafuse::sgmm_linear", mutates_args=())  # `counters` ends as it began
def sgmm_linear(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    ranks: Tensor | None,
    scale: float,
    ids: Tensor,
    weights: Tensor,
    counters: Tensor,
    residual: Tensor | None,
) -> Tensor:
    layers, route = [Operand(weight, bias, a, b, ranks, scale)], (ids.contiguous(), weights.contiguous())
    residual = None if residual is None else residual.contiguous()
    return loader.load_package().sgmm_linear(x.contiguous(), layers, route, counters, residual=residual)


@sgmm_linear.register_fake
def _shape(x: Tensor, weight: Tensor | None, bias: Tensor | None, a: Tensor, b: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape[0], b.shape[-1])
