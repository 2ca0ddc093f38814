"""What limits routing from scratch: the router's choices, the experts' capacity, or the amount of data. One seed."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch

from peft_adafuse.tuner.passes.recording import replay_routing

from .corpus import Row
from .lab import Lab, Losses, train
from .scratch import EXPERTS, TOP_K, Recipe, fresh, train_and_score


def compare(lab: Lab, best: Recipe, lora: Recipe) -> dict[str, Losses]:
    def by_domain() -> Losses:
        model = fresh(lab, best, num_experts=TOP_K * len(lab.corpus.domains))
        route = functools.partial(own_experts, model, lab.corpus.domains)
        train(model, lab.corpus.rows("mix"), best.seed, around=route)
        return lab.score(model, around=route)

    def all_active() -> Losses:
        train(model := fresh(lab, best, top_k=EXPERTS), lab.corpus.rows("mix"), best.seed)
        return lab.score(model)

    longer = {"AdaFuse": best, "LoRA": lora, "a router in every layer": best._replace(method="per-layer")}
    return lab.run(
        {
            "Two experts pinned to each domain": by_domain,
            "All experts active": all_active,
            **{f"More rows, {name}": functools.partial(train_and_score, lab, r, "long") for name, r in longer.items()},
        }
    )


def own_experts(model: Any, domains: list[str], rows: list[Row], each: int = TOP_K) -> AbstractContextManager:
    """Packed rows share one row of the batch, so `experts=` can't tell them apart."""
    owners = torch.tensor([domains.index(row.domain) for row in rows for _ in row.prompt + row.completion])
    ids = each * owners[None, :, None] + torch.arange(each)
    return replay_routing(model, ids, torch.full(ids.shape, 1 / each))
