"""What the training logs say about the router."""

from typing import Any

import torch
from torch import Tensor

from ..routing.sampled import SampledRoutes
from ..tuner.passes.balance import Load

_MOST_EXPERTS_LOGGED = 32


class RoutingMetrics:
    """Sums over the passes since the last log."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None  # passes, balance loss, tokens, entropy, choices, weights

    @torch.no_grad()
    def add(self, load: Load, device: torch.device) -> None:
        totals = torch.stack([torch.ones_like(load.entropy), load.loss, load.tokens, load.entropy])
        sums = torch.cat([totals, load.choices, load.weights]).float().to(device)
        self._sums = sums if self._sums is None else self._sums + sums

    def take(self, names: list[str], accelerator: Any) -> dict[str, float]:
        """The means over all ranks, each of which must call this."""
        sums, self._sums = self._sums, None
        sums = torch.zeros(4 + 2 * len(names), device=accelerator.device) if sums is None else sums
        passes, balance, tokens, entropy, *by_expert = accelerator.reduce(sums, "sum").tolist()
        if not tokens:
            return {}
        choices, weights = by_expert[: len(names)], by_expert[len(names) :]
        shares = {f"expert_weight/{name}": weight / sum(weights) for name, weight in zip(names, weights, strict=True)}
        loads = {f"expert_load/{name}": count / tokens for name, count in zip(names, choices, strict=True)}
        return {
            "router_balance_loss": balance / passes,
            "router_entropy": entropy / tokens,
            "expert_load_min": min(loads.values()),
            "expert_load_max": max(loads.values()),
            **(loads | shares if len(loads) <= _MOST_EXPERTS_LOGGED else {}),
        }


def flips_since_last(sampled: SampledRoutes, accelerator: Any) -> dict[str, float]:
    """The share of sampled tokens that the router would have sent to other experts. Each rank must call this."""
    counts, sampled.counts = torch.zeros(2, dtype=torch.long) if sampled.counts is None else sampled.counts, None
    tokens, flipped = accelerator.reduce(counts.to(accelerator.device), "sum").tolist()
    return {"route_flips": flipped / tokens} if tokens else {}
