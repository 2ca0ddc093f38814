"""AdapterDrop (Rücklé et al., 2021): skips the experts of whole blocks."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real

from torch import nn
from tqdm.auto import tqdm

from ..tuner.state import State, find_state
from .calibration import Batch, each_batch, mean_loss


def adapter_drop(
    model: nn.Module,
    layers: Iterable[int] | None = None,
    *,
    batches: Iterable[Batch] | Batch | None = None,
    max_loss_increase: float | None = None,
) -> list[int]:
    """Skip the active adapter's experts in some blocks. Each call replaces the set, so `[]` undoes it.

    The experts stay in the adapter, and the set is saved with it. The router still runs.

    Args:
        model: A model with an active AdaFuse adapter.
        layers: The indices of the blocks.
        batches: In place of `layers`, tokenized examples on which to measure each block's effect. They may hold
            `labels` and `experts`.
        max_loss_increase: With `batches`, how far the loss per token may rise over that of the whole adapter, in nats.

    Returns:
        The dropped blocks, in order.
    """
    state = find_state(model)
    config = state.config(adapter := state.require_adapter())
    if (layers is None) == (batches is None) or (batches is None) != (max_loss_increase is None):
        raise ValueError("`adapter_drop` takes either `layers`, or both `batches` and `max_loss_increase`.")
    if isinstance(layers, str | bytes | Mapping) or not isinstance(layers, Iterable | None):
        raise TypeError(f"`layers` takes a list of the indices of blocks; got {layers!r}.")
    with state.guard.hold(exclusive=True):
        try:
            if batches is not None:
                layers = _calibrate(state, adapter, list(each_batch(batches)), max_loss_increase)
            state.drop(adapter, blocks := list(() if layers is None else layers))
            config._record(dropped_layers=sorted(set(blocks)))
        finally:
            state.drop(adapter, config.dropped_layers)
    return list(config.dropped_layers)


def _calibrate(state: State, adapter: str, batches: list[Batch], budget: float | None) -> list[int]:
    """Try the blocks from the least to the most harmful alone, and go round again until none fits the budget."""
    if not isinstance(budget, Real) or budget is True or not budget >= 0:
        raise ValueError(f"`max_loss_increase` must be a number, 0 or more; got {budget!r}.")
    if any(state.choose(batch.get("experts")).needs_router for batch in batches if hasattr(batch, "get")):
        state.require_ready_router(adapter)
    by_block = state.layers_by_block()
    kept = [index for index, layers in enumerate(by_block) if any(layer.has_experts(adapter) for layer in layers)]
    losses: dict[frozenset[int], float] = {}

    def loss(*blocks: int) -> float:
        if (key := frozenset(blocks)) not in losses:
            state.drop(adapter, list(blocks))
            losses[key] = mean_loss(state, batches)
        return losses[key]

    if not math.isfinite(loss()):
        raise ValueError(f"The loss on the batches is {loss()} with nothing dropped.")
    effects = {block: loss(block) for block in tqdm(kept, "Measuring blocks", leave=False)}
    kept.sort(key=effects.__getitem__)
    dropped: list[int] = []
    while True:
        for block in tqdm(kept, f"Dropping blocks ({len(dropped)} so far)", leave=False):
            if loss(*dropped, block) <= loss() + budget:
                dropped.append(block)
        if not set(kept) & set(dropped):
            return dropped
        kept = [block for block in kept if block not in dropped]
