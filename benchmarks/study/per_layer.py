"""The baseline that AdaFuse replaces: the same experts, with a router of its own on every linear layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class RoutedLinear(nn.Module):
    def __init__(self, base: nn.Linear, experts: int, top_k: int, rank: int, alpha: float) -> None:
        super().__init__()
        self.base, self.top_k, self.rank, self.scale = base, top_k, rank, alpha / rank
        self.router = nn.Linear(base.in_features, experts)
        self.down = nn.Linear(base.in_features, experts * rank, bias=False)
        self.up = nn.Linear(experts * rank, base.out_features, bias=False)
        nn.init.zeros_(self.router.bias)
        nn.init.zeros_(self.up.weight)
        self.balance = torch.zeros(())

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(functional.rms_norm(x, x.shape[-1:], eps=1e-6))
        best, ids = logits.topk(self.top_k)
        gates = torch.zeros_like(logits).scatter(-1, ids, best.softmax(-1))
        chosen = torch.zeros_like(logits).scatter(-1, ids, 1 / self.top_k)
        self.balance = logits.shape[-1] * (chosen.mean((0, 1)) * logits.softmax(-1).mean((0, 1))).sum()
        return self.base(x) + self.up(self.down(x) * (self.scale * gates).repeat_interleave(self.rank, -1))


def route_every_layer(model: Any, **options: Any) -> list[RoutedLinear]:
    decoder, layers = model.get_decoder(), []
    for name, module in list(decoder.named_modules()):
        if isinstance(module, nn.Linear):
            layers.append(RoutedLinear(module, **options))
            decoder.set_submodule(name, layers[-1])
    return layers
