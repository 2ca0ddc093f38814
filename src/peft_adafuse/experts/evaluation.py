"""Measures a mixture on a user's examples."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from ..tuner.passes.balance import IGNORED_LABEL
from ..tuner.state import State, find_state
from ..turns.pinning import pinned as pinned_by_turn
from ..turns.pinning import routes_by_turn, trunk_of, unpadded
from ..turns.router import TurnRouter
from ..turns.trunk import context_of
from .calibration import Batch, mean_loss
from .examples import Encoder, Example, Tokens, each_example, in_batches
from .judging import Judge, by_token, by_turn
from .reports import Evaluation, Name, Scores


def evaluate_experts(model: nn.Module, examples: Mapping[Name, Any], *, tokenizer: Any = None) -> Evaluation:
    """For each set of examples: the loss routed, under each pinned expert and on the bare base, and the routing.

    Each example is a request, and is routed as `generate` would route it.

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
    encoder = None if tokenizer is None else Encoder(tokenizer, context_of(state.model))
    sets = {name: _batches(name, own, encoder) for name, own in examples.items()}
    judge, results = _judge(state, adapter), Evaluation()
    with tqdm(total=len(sets) * (len(names) + 2), desc="Evaluating", leave=False) as progress:

        def loss(batches: list[Batch], experts: Iterable[Any]) -> float:
            found = mean_loss(state, [{**batch, "experts": own} for batch, own in zip(batches, experts, strict=False)])
            progress.update()
            return found

        for name, batches in sets.items():
            with _bare(state):
                base = loss(batches, itertools.repeat({}))
            pinned = {each: loss(batches, itertools.repeat(each)) for each in names}
            if judge is None:
                results[name] = Scores(None, pinned, base, {})
                continue
            requests = [*map(_requests, batches)]
            won = Counter(itertools.chain(*map(judge, requests)))
            prompts = ([request.prompt for request in own] for own in requests)
            routed = loss(batches, (pinned_by_turn(state, None, own) for own in prompts))
            results[name] = Scores(routed, pinned, base, {one: won[one] / won.total() for one in (*names, None)})
    return results


def _batches(name: Name, given: Any, encoder: Encoder | None) -> list[Batch]:
    found = list(each_example(name, given, encoder is not None))
    texts = [] if encoder is None else encoder.for_loss(name, [one for one in found if isinstance(one, Example)])
    if not (batches := [*(one for one in found if not isinstance(one, Example)), *(b for _, b in in_batches(texts))]):
        raise ValueError(f"The examples hold no tokens for {name!r}.")
    return batches


def _judge(state: State, adapter: str) -> Judge | None:
    if routes_by_turn(state):
        return by_turn(TurnRouter(trunk_of(state), state.require_turn_fit(adapter), replays=False))
    if (router := state.router(adapter)) is None:
        return lambda requests: [state.config(adapter)._names[0] for _ in requests]
    return by_token(state, router) if state.router_is_ready(adapter) else None


def _requests(batch: Batch) -> list[Tokens]:
    """Each row's answer starts at its first label. A row that is scored from its start is all prompt."""
    if (ids := batch.get("input_ids")) is None:
        raise ValueError("`evaluate_experts` needs `input_ids` in each batch, to tell where its requests go.")
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    labels = labels if labels is not None and labels.shape == ids.shape else ids
    starts = [int((row != IGNORED_LABEL).argmax()) if len(row) else 0 for row in unpadded(labels, mask)]
    return [Tokens(row.tolist(), start * (start > 1)) for row, start in zip(unpadded(ids, mask), starts, strict=True)]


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
