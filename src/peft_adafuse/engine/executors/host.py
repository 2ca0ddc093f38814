"""`"gather"` for one row on a CPU, where the time goes into calling PyTorch rather than into arithmetic."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...routing.router import Router
from ...tuner.layers.linear import AdaFuseLinear
from ..routes import Routes
from .linears import Linears, has_vectors


class HostLinears(Linears):
    """In a step of one token the route is at hand, so each layer reads just its chosen experts, where they lie."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._chosen: list[tuple[int, float]] | None = None
        self._views: dict[tuple[AdaFuseLinear, int, int | None], tuple[Tensor, Tensor]] = {}

    def applying(self, routes: Routes, prompts: bool = False) -> AbstractContextManager[None]:  # type: ignore[override]
        self._read(routes)
        return super().applying(routes, prompts)

    def run_router(self, router: Router, x: Tensor) -> None:
        super().run_router(router, x)
        self._read(self.routes)

    def _read(self, routes: Routes) -> None:
        places = zip(*(part[0].tolist() for part in routes.route), strict=True)
        self._chosen = [place for place in places if place[0] >= 0] if len(routes.routed) == 1 else None

    def linear(self, layer: AdaFuseLinear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        operand = self.operands.get(layer)
        if self._chosen is None or operand is None or operand.weight is None or layer in self.early or self.edited:
            return super().linear(layer, x, *args, **kwargs)
        a, b = operand.a, operand.b
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or x.numel() > x.shape[-1] or has_vectors(operand):
            return super().linear(layer, x, *args, **kwargs)
        if layer in self.routers:
            self.run_router(self.routers[layer], x.reshape(1, -1))
        y = torch.nn.functional.linear(x, operand.weight, operand.bias)
        row, total = x.reshape(1, -1), y.view(1, -1)
        if narrow := y.dtype != a.dtype or x.dtype != y.dtype:
            row, total = row.to(a.dtype), total.to(a.dtype)
        ranks = layer.setup(self.adapter).ranks
        for expert, weight in self._chosen:
            rank = None if ranks is None else ranks[expert]
            if (views := self._views.get((layer, expert, rank))) is None:
                views = self._views[layer, expert, rank] = (a.data[expert, :rank].T, b.data[expert, :rank])
            total.addmm_(row.mm(views[0]), views[1], alpha=weight * operand.scale)
        return total.to(y.dtype).view(y.shape) if narrow else y
