"""The router from the first block alone: fitting it to examples, and asking it once for a whole prompt."""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..routing.router import Router
from ..routing.summary import Summary
from ..tuner.state import State, find_state
from .calibration import prompts_of, router_input
from .features import Features, Name, Reader, most_tokens
from .own_text import written_examples
from .regression import Linear, classifier, with_new_row
from .reports import FitReport
from .reshaping import changing, set_router

DRAWS = 2048
"""Tokens that are drawn from a summary."""


def fit_router(
    model: nn.Module, examples: Mapping[Name, Any] | None = None, *, tokenizer: Any = None, abstain: bool = False
) -> FitReport:
    """Set the router anew, to send each expert's kind of text to that expert. A failure changes nothing.

    A few dozen examples for each expert are enough, and for those only the first block runs. An expert without any
    writes its own, which takes longer and routes less well.

    Args:
        model: A model with an active AdaFuse adapter.
        examples: For some experts' names, whole examples: prompt and answer. The key `None` holds text for which the
            router should choose no expert. With a tokenizer, a value is a list or a data set of strings, or of rows
            with `text`, with `prompt` and `completion`, or with chat `messages`. Each is read both plain and as a chat
            turn. A value may also be one or more tokenized batches, which are read only as they are. **A router
            fitted on plain batches alone can misroute the same prompts inside a chat template.**
        tokenizer: The model's. Without it, every expert needs batches.
        abstain: Whether the router may choose no expert. Unless `examples` has the key `None`, the base model writes
            the text for that.

    Returns:
        A printable report on held-out examples, with each expert's `accuracy`, and the `confusion` between experts.
    """
    state = find_state(model)
    names = state.config(adapter := state.require_adapter())._names
    examples = {} if examples is None else examples
    if not isinstance(abstain, bool):
        raise TypeError(f"`abstain` must be True or False; got {abstain!r:.80}. Its text goes under the key None.")
    if not isinstance(examples, Mapping) or examples.keys() - {*names, None}:
        given = list(examples) if isinstance(examples, Mapping) else type(examples).__name__
        raise ValueError(f"`fit_router` takes a dict with examples for some or each of {names}; got {given}.")
    if tokenizer is None and not examples.keys() >= set(needed := [*names, *[None] * abstain]):
        raise ValueError(f"`fit_router` needs `tokenizer=`, or batches for each of {needed}; got {list(examples)}.")
    reader = Reader(state, tokenizer)
    taken = {name: reader.take(name, own) for name, own in examples.items()}
    with changing(state, adapter):
        router = state.router(adapter)
        if (abstains := abstain or None in examples) != bool(router and router.abstains):
            set_router(state, adapter, [None] * len(names), abstains)
        return FitReport({}) if state.router(adapter) is None else fit_all(reader, adapter, taken)


def fit_all(reader: Reader, adapter: str, examples: Mapping[Any, list[Any]]) -> FitReport:
    router, names = _router_and_names(reader.state, adapter)
    features = _features(reader, adapter, names, examples)
    learn = functools.partial(classifier, shared=reader.preamble())
    written = [name for name in names if name not in examples]
    report = _fit(router, {name: features[name] for name in names}, learn, {}, written)
    reader.state.config(adapter).router_ready = True
    return report


def teach_one(reader: Reader, adapter: str, name: str, examples: list[Any] | None) -> FitReport:
    """Fit one expert's row of a ready router. Summaries stand in for the other experts' examples."""
    router, names = _router_and_names(reader.state, adapter)
    known = {own: summary for own, summary in zip(names, router.summaries, strict=True) if summary and own != name}
    if unknown := [own for own in names if own not in known and own != name]:
        warnings.warn(
            f"The router has no summary of the examples of {len(unknown)} of its experts, such as {unknown[0]!r}, so "
            "they write their own. `fit_router` with examples for all routes better, and keeps summaries.",
            stacklevel=3,
        )
    features = _features(reader, adapter, [name, *unknown], {} if examples is None else {name: examples})
    features |= {own: _drawn(router, summary, seed) for seed, (own, summary) in enumerate(known.items())}
    values = Linear(router.weight.detach().float(), router.bias.detach().float())
    learn = functools.partial(with_new_row, values, names.index(name), shared=reader.preamble())
    written = [name] * (examples is None) + unknown
    return _fit(router, {own: features[own] for own in names}, learn, known, written)


def estimate(state: State) -> FitReport:
    """A report on the router as it is, for the experts of which it has summaries."""
    if state.router(adapter := state.require_adapter()) is None:
        return FitReport({})
    router, names = _router_and_names(state, adapter)
    known = {name: summary for name, summary in zip(names, router.summaries, strict=True) if summary}
    with torch.no_grad():
        winners = {name: router(_drawn(router, summary, 0).split()[1]).argmax(1) for name, summary in known.items()}
    return FitReport.of(dict.fromkeys(names, torch.zeros(0)) | winners, names, estimated=list(known))


def _fit(
    router: Router,
    features: dict[Name, Features],
    learn: Callable[[list[Tensor]], Linear],
    known: Mapping[Name, Summary],
    written: list[Name],
) -> FitReport:
    """Learn without the held-out examples for the report, and then with them. The router changes last of all."""
    with torch.enable_grad(), torch.autocast(router.weight.device.type, enabled=False):
        kept, held = zip(*(own.split() for own in features.values()), strict=True)
        trial = learn(list(kept))
        winners = {name: trial(own).argmax(1) for name, own in zip(features, held, strict=True)}
        del kept, held
        found = learn([own.x for own in features.values()])
        summaries: list[Summary | None] = [known.get(name) or Summary.of(own.x) for name, own in features.items()]
    if not (found.weight.isfinite().all() and found.bias.isfinite().all()):
        raise ValueError("The fit gave NaN or infinite values, so the router is left as it was.")
    report = FitReport.of(winners, list(features), written, list(known))
    if problem := report.problem():
        warnings.warn(problem, stacklevel=4)
    with torch.no_grad():
        router.weight.copy_(found.weight)
        router.bias.copy_(found.bias)
    router.summaries = summaries
    return report


def _drawn(router: Router, summary: Summary, seed: int) -> Features:
    count = min(DRAWS, most_tokens(router.num_experts))
    return Features(summary.draw(count, seed).to(router.weight.device), torch.arange(count))


def _router_and_names(state: State, adapter: str) -> tuple[Router, list[Name]]:
    """The name for each of the router's scores."""
    router = state.router(adapter)
    assert router is not None
    return router, [*state.config(adapter)._names, *[None] * router.abstains]


def _features(reader: Reader, adapter: str, names: list[Name], examples: Mapping[Any, Any]) -> dict[Name, Features]:
    """Those with examples come first, so that a bad one is found before any text is written."""
    most = most_tokens(reader.state.config(adapter).num_experts)
    written = written_examples(reader, adapter, [name for name in names if name not in examples])
    return {name: reader.features(name, own, most) for name, own in itertools.chain(examples.items(), written)}


def choose_experts(model: nn.Module, **inputs: Any) -> list[dict[str, float]]:
    """One mix for each prompt, heaviest expert first, ready for `experts=`. Only the first block runs.

    The mix is the router's choice for the mean of its scores over the prompt's tokens, without padding. It is `{}` if
    that choice is no expert.
    """
    state = find_state(model)
    names = state.config(adapter := state.require_adapter())._names
    if (router := state.router(adapter)) is None:
        return [{names[0]: 1.0} for _ in prompts_of(inputs)]
    state.require_ready_router(adapter)
    x, real = router_input(state, inputs)
    if not real.any(1).all():
        raise ValueError(f"Row {int(real.any(1).int().argmin())} is all padding, so there is nothing to choose from.")
    with torch.no_grad():
        scores = torch.where(real[..., None], router(x), 0).sum(1) / real.sum(1, keepdim=True)
    ids, weights = (part.tolist() for part in router.pick(scores))
    return [
        {names[expert]: weight for expert, weight in zip(*row, strict=True) if expert >= 0 and row[0][0] >= 0}
        for row in zip(ids, weights, strict=True)
    ]
