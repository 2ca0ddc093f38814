"""Measures a mixture on a user's examples."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from ..tuner.state import State, find_state
from .calibration import Batch, mean_loss, router_input
from .examples import Encoder, Example, each_example, in_batches
from .features import Name, context_of
from .reports import Evaluation, Scores


def evaluate_experts(model: nn.Module, examples: Mapping[Name, Any], *, tokenizer: Any = None) -> Evaluation:
    """For each set of examples: the loss routed, under each pinned expert and on the bare base, and the routing.

    Args:
        model: A model with an active AdaFuse adapter.
        examples: Sets of examples under any names, each as `fit_router` takes them. A batch is scored on its `labels`,
            a completion or a chat's last answer on itself, and anything else on every token. Chats go through the
            chat template, and the rest is read as it is, up to the model's context.
        tokenizer: The model's, for examples that are text.

    Returns:
        A printable dict, with `routed`, `pinned`, `base` and `routing` for each set.
    """
    state = find_state(model)
    names = state.config(adapter := state.require_adapter())._names
    if not isinstance(examples, Mapping) or not examples:
        raise ValueError('`evaluate_experts` takes a dict of names and examples, such as `{"sql": rows}`.')
    encoder = None if tokenizer is None else Encoder(tokenizer, context_of(state))
    sets = {name: _batches(name, own, encoder) for name, own in examples.items()}
    ready, results = state.router_is_ready(adapter), Evaluation()
    with tqdm(total=len(sets) * (len(names) + 1 + ready), desc="Evaluating", leave=False) as progress:

        def loss(batches: list[Batch], experts: Any) -> float:
            choice = state.choose(experts)
            found = mean_loss(state, [{**batch, "experts": choice} for batch in batches])
            progress.update()
            return found

        for name, batches in sets.items():
            own = functools.partial(loss, batches)
            with _bare(state):
                base = own({})
            routing = _routing(state, adapter, batches) if ready else {}
            results[name] = Scores(own(None) if ready else None, {each: own(each) for each in names}, base, routing)
    return results


def _batches(name: Name, given: Any, encoder: Encoder | None) -> list[Batch]:
    found = list(each_example(name, given, encoder is not None))
    texts = [encoder.as_given(one) for one in found if encoder and isinstance(one, Example)]
    if not (batches := [*(one for one in found if not isinstance(one, Example)), *(b for _, b in in_batches(texts))]):
        raise ValueError(f"The examples hold no tokens for {name!r}.")
    return batches


@contextlib.contextmanager
def _bare(state: State) -> Iterator[None]:
    """Without the adapter's `modules_to_save` and trained tokens, which `experts={}` leaves on."""
    wrappers: list[Any] = [own for own in state.model.modules() if hasattr(type(own), "adapter_state_dict_load_map")]
    if not (wrappers := [wrapper for wrapper in wrappers if not wrapper.disable_adapters]):
        yield
        return
    trainable = {parameter: parameter.requires_grad for parameter in state.model.parameters()}
    with state.guard.hold(exclusive=True):
        try:
            for wrapper in wrappers:
                wrapper.enable_adapters(False)
            yield
        finally:
            for wrapper in wrappers:
                wrapper.enable_adapters(True)
            for parameter, trains in trainable.items():
                parameter.requires_grad = trains


@torch.no_grad()
def _routing(state: State, adapter: str, batches: list[Batch]) -> dict[Name, float]:
    names: list[Name] = [*state.config(adapter)._names]
    if (router := state.router(adapter)) is None:
        return {names[0]: 1.0}
    won: Counter[int] = Counter()
    for batch in batches:
        x, real = router_input(state, batch)
        won.update(router(x[real]).argmax(-1).tolist())
    return {name: won[index] / won.total() for index, name in enumerate([*names, *[None] * router.abstains])}
