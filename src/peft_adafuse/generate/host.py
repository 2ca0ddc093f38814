"""`"gather"` for one row on a CPU, where the time goes into calling PyTorch rather than into arithmetic."""

from typing import Any

import torch
from torch import Tensor

from ..routing.router import Router
from ..tuner.layer import AdaFuseLinear
from .gather import Gather


class HostGather(Gather):
    """The route is at hand, so each layer reads just its chosen experts, where they lie, in two calls each."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._chosen: list[tuple[int, float]] = []
        self._views: dict[tuple[AdaFuseLinear, int], tuple[Tensor, Tensor]] = {}

    def before_step(self) -> None:
        ids, weights = (part[0].tolist() for part in self.route)
        self._chosen = [(expert, weight) for expert, weight in zip(ids, weights, strict=True) if expert >= 0]

    def run_router(self, router: Router, x: Tensor) -> None:
        super().run_router(router, x)
        self.before_step()

    def linear(self, layer: AdaFuseLinear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        operand = self.operands.get(layer)
        if operand is None or operand.weight is None or layer in self.early:
            return super().linear(layer, x, *args, **kwargs)
        a, b = operand.a, operand.b
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return super().linear(layer, x, *args, **kwargs)
        if layer in self.routers:
            self.run_router(self.routers[layer], x.reshape(1, -1))
        y = torch.nn.functional.linear(x, operand.weight, operand.bias)
        row, total = x.reshape(1, -1), y.view(1, -1)
        if narrow := y.dtype != a.dtype or x.dtype != y.dtype:
            row, total = row.to(a.dtype), total.to(a.dtype)
        for expert, weight in self._chosen:
            if (views := self._views.get((layer, expert))) is None:
                rank = None if operand.ranks is None else int(operand.ranks[expert])
                views = self._views[layer, expert] = (a.data[expert, :rank].T, b.data[expert, :rank])
            total.addmm_(row.mm(views[0]), views[1], alpha=weight * operand.scale)
        return total.to(y.dtype).view(y.shape) if narrow else y
