"""Puts the turn router's choices in the place of `experts=None`, before a request runs."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from ..engine.inspection import inspect_model
from ..routing.choice import Choice
from ..tuner.state import State
from .router import NamedMix, Question, TurnRouter
from .trunk import Trunk


def install_trunk(state: State) -> None:
    objection = functools.partial(_objection, state)  # a model can be pickled, and a closure can't
    state.trunk = Trunk(state.model, state.decoder, state.blocks, state.channel, state.kept, objection)


def trunk_of(state: State) -> Trunk:
    assert isinstance(state.trunk, Trunk)
    return state.trunk


def _objection(state: State) -> str | None:
    return inspect_model(state).objection


def turn_router(state: State, alone: bool = False) -> TurnRouter | None:
    """A pool's or the active adapter's, whether or not it is the one that serves requests."""
    if state.residency is not None:  # its LoRAs are unread, and may have whole modules or chat templates
        return None if (fit := state.residency.turn_fit) is None else TurnRouter(trunk_of(state), fit, alone=alone)
    if (adapter := state.active_adapter()) is None or (fit := state.turn_fit(adapter)) is None:
        return None
    return TurnRouter(trunk_of(state), fit, mixes=not state.config(adapter).expert_edits, alone=alone)


def routes_by_turn(state: State) -> bool:
    if state.residency is not None:
        return state.residency.turn_fit is not None
    if (adapter := state.active_adapter()) is None or state.config(adapter).route_by != "turn":
        return False
    return not state.in_training_run and state.require_turn_fit(adapter) is not None


def choose(state: State, router: TurnRouter, questions: Sequence[Question]) -> list[NamedMix]:
    """A pool's router may know LoRAs that the pool doesn't have now."""
    if state.residency is not None:
        present: Collection[str] = state.residency.catalogue
        questions = [
            one._replace(among=present if one.among is None else {name for name in one.among if name in present})
            for one in questions
        ]
    with state.guard.hold(exclusive=False):
        return router.choose(questions)


def choose_for_prompts(state: State, prompts: Sequence[Sequence[int]], alone: bool = False) -> list[NamedMix]:
    """A value of `experts=` for each."""
    router = turn_router(state, alone)
    assert router is not None
    return choose(state, router, [Question(router.finder.in_ids(prompt)) for prompt in prompts])


def leaves_to_turns(state: State, experts: Any) -> bool:
    """Whether `experts=` has rows for the turn router."""
    entries = experts if isinstance(experts, list) else [experts]
    return not isinstance(experts, Choice) and any(entry is None for entry in entries) and routes_by_turn(state)


def pinned(state: State, experts: Any, prompts: Sequence[Sequence[int]], alone: bool = False) -> Any:
    """`experts=`, with an entry for each prompt if the turn router has any. A list of the wrong length stays."""
    if not leaves_to_turns(state, experts) or not prompts:
        return experts
    if len(entries := experts if isinstance(experts, list) else [None] * len(prompts)) != len(prompts):
        return [{} if entry is None else entry for entry in entries]
    rows = [row for row, entry in enumerate(entries) if entry is None]
    chosen = dict(zip(rows, choose_for_prompts(state, [prompts[row] for row in rows], alone), strict=True))
    return [chosen.get(row, entry) for row, entry in enumerate(entries)]


def unpadded(ids: Tensor, mask: Any) -> list[Any]:
    """Each row's real tokens."""
    rows = ids.cpu().numpy()
    if not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != len(ids) or mask.shape[1] < ids.shape[1]:
        return list(rows)
    real = mask[:, mask.shape[1] - ids.shape[1] :].bool().cpu().numpy()
    return [row[own] for row, own in zip(rows, real, strict=True)]
