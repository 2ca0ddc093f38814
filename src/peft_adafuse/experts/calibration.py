"""Runs a model on a user's example batches: as far as the router, or for their loss."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..tuner.modes import evaluating
from ..tuner.passes.balance import IGNORED_LABEL
from ..tuner.passes.forward_pass import RouterReached
from ..tuner.state import State

Batch = Mapping[str, Any]


def each_batch(batches: Iterable[Batch] | Batch) -> Iterable[Batch]:
    return [batches] if isinstance(batches, Mapping) else batches


def prompts_of(batch: Any) -> Tensor:
    prompts = batch.get("input_ids", batch.get("inputs_embeds")) if isinstance(batch, Mapping) else None
    if not isinstance(prompts, Tensor) or prompts.ndim < 2:
        raise TypeError(
            "A batch must hold `input_ids` as a tensor `[rows, tokens]`, as "
            '`tokenizer(texts, padding=True, return_tensors="pt")` gives.'
        )
    return prompts


def router_input(state: State, batch: Batch) -> tuple[Tensor, Tensor]:
    """Run the model as far as the router. Returns its input `[rows, tokens, features]`, and which tokens are real."""
    inputs = _inputs(state, batch)
    inputs.pop("labels", None)
    try:
        with evaluating(state.model), state.channel.scoped(default_choice=None, stops_at_router=True):
            state.model(**inputs)
    except RouterReached as reached:
        return reached.args
    raise RuntimeError("The forward pass never reached the router.")


def mean_loss(state: State, batches: list[Batch]) -> float:
    """Per token. A batch without `labels` is scored on every token that follows a real one."""
    total, count = 0.0, 0
    with evaluating(state.model):
        for batch in batches:
            inputs = _inputs(state, batch)
            if "labels" not in inputs:
                real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
                inputs["labels"] = inputs["input_ids"].masked_fill(~(real & real.roll(1, 1)), IGNORED_LABEL)
            if tokens := int((inputs.get("shift_labels", inputs["labels"][:, 1:]) != IGNORED_LABEL).sum()):
                total += tokens * state.model(**inputs, experts=batch.get("experts")).loss.item()
                count += tokens
    if not count:
        raise ValueError("The batches hold no token to take a loss on.")
    return total / count


def _inputs(state: State, batch: Batch) -> dict[str, Any]:
    prompts_of(batch)
    for key in ("attention_mask", "position_ids", "labels", "shift_labels"):
        if not isinstance(value := batch.get(key), Tensor | None):
            raise TypeError(f"A batch's `{key}` must be a tensor, like its `input_ids`; got a {type(value).__name__}.")
    inputs = {key: value.to(state.model.device) for key, value in batch.items() if isinstance(value, Tensor)}
    inputs.pop("experts", None)
    if "attention_mask" in inputs and "position_ids" in inspect.signature(state.model.forward).parameters:
        inputs.setdefault("position_ids", (inputs["attention_mask"].long().cumsum(-1) - 1).clamp(min=0))
    return {**inputs, "use_cache": False}
