"""What a `generate` call that is routed by turn needs beyond pinning: token ids, and a cache of the same experts."""

import warnings
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache

from ..routing.choice import Choice
from ..tuner.state import Selection, State
from ..turns.pinning import leaves_to_turns

_LABEL = "_adafuse_experts"


def can_route_by_turn(state: State, experts: Any, prompts: Any) -> bool:
    if not leaves_to_turns(state, experts):
        return False
    if isinstance(prompts, Tensor) and prompts.ndim == 2 and not prompts.is_floating_point():
        return True
    if state.residency is None:
        warnings.warn("The turn router reads `input_ids`. This call has none, so it is routed by token.", stacklevel=3)
    return False


def label_caches(selection: Choice | Selection, result: Any, kwargs: dict[str, Any]) -> None:
    """Note which experts filled the caches that the caller now holds."""
    for cache in _caches(result if isinstance(result, dict) else {}, kwargs):
        setattr(cache, _LABEL, _label(selection))


def empty_if_stale(state: State, kwargs: dict[str, Any], prompts: Tensor, selection: Choice | Selection) -> None:
    """A chat that has moved to another expert is read again, as that LoRA alone would have read it."""
    for cache in _caches(kwargs):
        if not (length := cache.get_seq_length()) or getattr(cache, _LABEL, None) == _label(selection):
            continue
        mask = kwargs.get("attention_mask")
        if length >= prompts.shape[1] or (isinstance(mask, Tensor) and mask.shape[-1] != prompts.shape[1]):
            raise ValueError(
                "The turn router's choice isn't the one that filled this cache, and `input_ids` lack the cached "
                "tokens. Pass the whole chat, or pass `experts=`."
            )
        if isinstance(cache, DynamicCache):
            vars(cache).update(vars(DynamicCache(config=state.model.config, offloading=cache.offloading)))
        else:
            cache.reset()


def _caches(*holders: dict[str, Any]) -> list[Cache]:
    return [value for holder in holders for value in holder.values() if isinstance(value, Cache)]


def _label(selection: Choice | Selection) -> list[int]:
    """Plain numbers, since users copy their caches. One mix for all rows equals a list of it."""
    rows = [*map(hash, selection.mixes if isinstance(selection, Choice) else selection.identity)]
    return rows[:1] if len(set(rows)) == 1 else rows
