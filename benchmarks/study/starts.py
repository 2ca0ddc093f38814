"""Two ways to start a router that learns from scratch. Each gives what `train` needs around its passes."""

import contextlib
import itertools
import warnings
from typing import Any

import torch

from peft_adafuse import fit_router
from peft_adafuse.experts.calibration import router_input
from peft_adafuse.routing.router import normalise
from peft_adafuse.tuner.passes.recording import replay_routing
from peft_adafuse.tuner.state import find_state

from .corpus import BATCH_ROWS, Row
from .lab import Around

SOFTER = 0.5
"""A fitted router gives its second choice next to no weight, which would leave one expert to each token."""
TIED_SHARE = 0.3


def clusters(model: Any, rows: list[Row]) -> Around:
    """Fit the router to clusters of the rows, by k-means on each row's mean input."""
    state = find_state(model)
    batches = [{"input_ids": torch.tensor([row.prompt + row.completion])} for row in rows]
    points = torch.stack([normalise(router_input(state, batch)[0][0]).mean(0) for batch in batches])
    router = state.router("default")
    owners = min((_k_means(points, router.num_experts) for _ in range(10)), key=lambda found: found[1])[0]
    with warnings.catch_warnings(action="ignore"):  # clusters of one domain are hard to tell apart
        clusters = {str(k): list(itertools.compress(batches, owners == k)) for k in range(router.num_experts)}
        fit_router(model, clusters, route_by="token")
    for weight in router.parameters():
        weight.data *= SOFTER
    return contextlib.nullcontext


def _k_means(points: torch.Tensor, count: int) -> tuple[torch.Tensor, float]:
    """Each point's cluster, and the sum of squared distances. That is infinite if a cluster is empty."""
    centres = points[torch.randperm(len(points))[:count]]
    for _ in range(30):
        distances, owners = torch.cdist(points, centres).min(1)
        centres = centres.index_reduce(0, owners, points, "mean", include_self=False)
    return owners, distances.square().sum().item() if len(owners.unique()) == count else torch.inf


def copied(model: Any, rows: list[Row]) -> Around:
    """Train one LoRA for the first steps, and go on from its copies. Equal experts on an even mix are one LoRA."""
    for name, weight in model.named_parameters():
        if ".adafuse_A." in name:
            weight.data.copy_(weight[0].clone())
    experts, steps = model.peft_config["default"].num_experts, itertools.count()

    def around(own: list[Row]) -> contextlib.AbstractContextManager:
        if next(steps) >= TIED_SHARE * len(rows) / BATCH_ROWS:
            return contextlib.nullcontext()
        ids = torch.arange(experts).expand(1, sum(len(row.prompt + row.completion) for row in own), -1)
        return replay_routing(model, ids, torch.full(ids.shape, 1 / experts))

    return around


STARTS = {"clusters": clusters, "copied": copied}
