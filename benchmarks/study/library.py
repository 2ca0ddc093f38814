"""A mixture as a library, on prompts without templates: few examples or none, changed experts, and both routers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from peft_adafuse import add_expert, choose_experts, fit_router, from_loras

from . import imported
from .corpus import Row, packed
from .lab import Lab, Losses


def compare(lab: Lab) -> dict[str, Losses]:
    """Test losses on bare questions, by their label in the table."""
    imported.train_loras(lab, "bare")
    score, pinned = functools.partial(lab.score, style="bare"), _Pinned(lab)

    def by_turn(model: Any) -> Losses:
        return pinned.losses(lambda row: choose_experts(model, input_ids=torch.tensor([row.prompt]))[0])

    return lab.run(
        {
            "Bare, the right LoRA pinned": lambda: pinned.losses(lambda row: {row.domain: 1.0}),
            "Bare, by turn": lambda: by_turn(_fitted(lab)),
            "Bare, by turn, never abstaining": lambda: by_turn(_fitted(lab, abstain=False)),
            "Bare, by turn, on more rows": lambda: by_turn(_fitted(lab, "long fit")),
            "Bare, by turn, one added and one replaced": lambda: by_turn(_changed(lab)),
            "Bare, by turn, no examples": lambda: by_turn(imported.without_examples(lab, "bare")),
            "Bare, by token": lambda: score(_fitted(lab)),
            "Bare, PEFT's Arrow": lambda: score(imported.arrow(lab, "bare")),
        }
    )


class _Pinned:
    """Every fit chooses among the same LoRAs, so each row is scored once under each."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._known = lab, {}

    @functools.cached_property
    def _model(self) -> Any:
        return imported.mixture(self._lab, "bare").eval()

    def losses(self, expert: Callable[[Row], dict[str, float]]) -> Losses:
        sets = {domain: self._lab.corpus.rows("test", domain, "bare") for domain in self._lab.corpus.domains}
        totals = {domain: sum(self._total(row, expert(row)) for row in rows) for domain, rows in sets.items()}
        return {domain: total / sum(len(row.completion) for row in sets[domain]) for domain, total in totals.items()}

    @torch.no_grad()
    def _total(self, row: Row, expert: dict[str, float]) -> float:
        if (key := repr((row, expert))) not in self._known:
            self._known[key] = self._model(**next(packed([row])), experts=expert).loss.item()
        return self._known[key] * len(row.completion)


def _examples(lab: Lab, domains: list[str], split: str = "fit") -> dict[Any, Any]:
    return {domain: lab.corpus.examples(split, domain, "bare") for domain in domains}


def _fitted(lab: Lab, split: str = "fit", **options: Any) -> Any:
    model = imported.mixture(lab, "bare")
    fit_router(model, _examples(lab, lab.corpus.domains, split), tokenizer=lab.corpus.tokenizer, **options)
    return model


def _changed(lab: Lab) -> Any:
    """The last domain comes late. The first is fitted on prompts with their template, and then replaced."""
    first, *middle, last = lab.corpus.domains
    sources, tokenizer = imported.loras(lab, "bare"), lab.corpus.tokenizer
    model = from_loras(lab.base(), {name: sources[name] for name in (first, *middle)})
    fit_router(model, {first: lab.corpus.examples("fit", first), **_examples(lab, middle)}, tokenizer=tokenizer)
    for name, own in _examples(lab, [last, first]).items():
        add_expert(model, name, sources[name], examples=own, tokenizer=tokenizer, replace=name == first)
    return model
