"""Fits the token router, from the first block alone."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...routing.router import Router, normalise
from ...routing.summary import Summary
from ...tuner.state import State
from ..examples import Tokens
from ..judging import Judge, by_token
from ..reports import Name
from .features import Features, most_tokens, read_features
from .lessons import LONGEST, Lesson
from .regression import Linear, classifier, with_new_row

DRAWS = 2048
"""Tokens that are drawn from a summary."""


class TokenFit:
    """New values for an adapter's token router, which changes only in `apply`.

    Args:
        preamble: The tokens that start every chat.
        only: The one expert whose row is learned. Summaries then stand in for the examples that `lessons` lack.
    """

    def __init__(
        self, state: State, lessons: Mapping[Name, Lesson], preamble: list[int] | None, only: str | None = None
    ) -> None:
        self._state, (self._router, self._names) = state, router_and_names(state)
        router, most = self._router, most_tokens(self._router.num_experts)
        known = {name: own for name, own in zip(self._names, router.summaries, strict=True) if name not in lessons}
        drawn = {name: _drawn(router, own, seed) for seed, (name, own) in enumerate(known.items()) if own}
        self._features = [
            drawn[name] if name in drawn else read_features(state, name, lessons[name], most) for name in self._names
        ]
        shared = None
        if preamble:
            shared = read_features(state, "the chat template", Lesson([[Tokens(preamble)]], [], []), LONGEST).x
        self._learn: Callable[[list[Tensor]], Linear] = functools.partial(classifier, shared=shared)
        if only is not None:
            values = Linear(router.weight.detach().float(), router.bias.detach().float())
            self._learn = functools.partial(with_new_row, values, self._names.index(only), shared=shared)
        self._values = self._learned([own.x for own in self._features])
        if not all(part.isfinite().all() for part in self._values):
            raise ValueError("The fit gave NaN or infinite values, so the router is left as it was.")
        with torch.autocast(router.weight.device.type, enabled=False):
            pairs = zip(self._names, self._features, strict=True)
            self._summaries: list[Summary | None] = [known.get(name) or Summary.of(own.x) for name, own in pairs]

    def trial(self) -> Judge:
        """A router that has learned without the held-out examples."""
        values = self._learned([own.kept() for own in self._features])
        return by_token(self._state, lambda x: values(normalise(x.to(values.weight))))

    @torch.no_grad()
    def apply(self) -> None:
        self._router.weight.copy_(self._values.weight)
        self._router.bias.copy_(self._values.bias)
        self._router.summaries = self._summaries
        self._state.config(self._state.require_adapter()).router_ready = True

    def _learned(self, classes: list[Tensor]) -> Linear:
        with torch.enable_grad(), torch.autocast(self._router.weight.device.type, enabled=False):
            return self._learn(classes)


def router_and_names(state: State) -> tuple[Router, list[Name]]:
    """The name for each of the router's scores."""
    router = state.router(adapter := state.require_adapter())
    assert router is not None
    return router, [*state.config(adapter)._names, *[None] * router.abstains]


def _drawn(router: Router, summary: Summary, seed: int) -> Features:
    count = min(DRAWS, most_tokens(router.num_experts))
    return Features(summary.draw(count, seed).to(router.weight.device), torch.arange(count))
