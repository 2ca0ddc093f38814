"""Who would answer a request in `generate`, under either router."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..tuner.passes.balance import IGNORED_LABEL
from ..tuner.state import State, find_state
from ..turns.pinning import choose_for_prompts, turn_router, unpadded
from ..turns.router import Question, TurnRouter
from .calibration import prompts_of, router_input
from .examples import Tokens, in_batches
from .reports import Name

Judge = Callable[[Sequence[Tokens]], list[Name]]
"""Takes requests whose answers begin at `start`. With 0 there, the whole text is a prompt."""


def by_turn(router: TurnRouter) -> Judge:
    def judge(requests: Sequence[Tokens]) -> list[Name]:
        questions = [Question(router.finder.in_ids(request.prompt)) for request in requests]
        return [next(iter(mix), None) for mix in router.choose(questions)]

    return judge


def by_token(state: State, scores: Callable[[Tensor], Tensor]) -> Judge:
    """The expert that wins most tokens of the answer, or of the prompt if there is none."""
    names: list[Name] = [*state.config(state.require_adapter())._names, None]

    @torch.no_grad()
    def judge(requests: Sequence[Tokens]) -> list[Name]:
        found: list[Name] = [None] * len(requests)
        writers = [Tokens(ids, min(max(start - 1, 0), len(ids) - 1)) for ids, start in requests]
        for indices, batch in in_batches(writers):
            winners = scores(router_input(state, batch)[0]).argmax(-1).cpu()
            for index, row, labels in zip(indices, winners, batch["labels"], strict=True):
                found[index] = names[int(row[labels != IGNORED_LABEL].mode().values)]
        return found

    return judge


def choose_experts(model: nn.Module, **inputs: Any) -> list[dict[str, float]]:
    """One value of `experts=` for each prompt, with `{}` for the bare base. Only the first blocks run.

    With a turn router it is that router's choice, which `generate` would pin. Otherwise it is the
    token router's mix for the mean of its scores over the prompt, heaviest expert first.

    Args:
        model: A model with an active AdaFuse adapter, or an `ExpertPool` with a router.
        **inputs: As a tokenizer or its chat template returns them.
    """
    state, prompts, mask = find_state(model), prompts_of(inputs), inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.any(1).all():
        raise ValueError(f"Row {int(mask.any(1).int().argmin())} is all padding, so there is nothing to choose from.")
    if turn_router(state) is not None and not prompts.is_floating_point():
        return choose_for_prompts(state, unpadded(prompts, mask))
    if state.residency is not None:
        raise ValueError("A pool needs `input_ids`, and a router from `fit_router` or `load_router`.")
    names = state.config(adapter := state.require_adapter())._names
    if (router := state.router(adapter)) is None:
        return [{names[0]: 1.0} for _ in prompts]
    state.require_ready_router(adapter)
    x, real = router_input(state, inputs)
    with torch.no_grad():
        scores = torch.where(real[..., None], router(x), 0).sum(1) / real.sum(1, keepdim=True)
    ids, weights = (part.tolist() for part in router.pick(scores))
    return [
        {names[expert]: weight for expert, weight in zip(*row, strict=True) if expert >= 0 and row[0][0] >= 0}
        for row in zip(ids, weights, strict=True)
    ]
