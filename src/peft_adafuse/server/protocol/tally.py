"""What a request has used: for its response, the metrics and the log."""

import time
from collections import defaultdict
from typing import NamedTuple

from ..link import Shares
from ..metrics import Metrics
from .choices import BaseChoice
from .planning import PlannedRequest


class Usage(NamedTuple):
    """In tokens. The prompt's include the cached ones, and the answer's those of its reasoning."""

    prompt: int
    cached: int
    answer: int
    reasoning: int


class Tally:
    """Counts for one plan.

    Args:
        candidates: The experts that a router could choose; `None` if the request named its own.
    """

    def __init__(self, plan: PlannedRequest, metrics: Metrics, candidates: list[str] | None) -> None:
        self._plan, self._metrics, self._candidates = plan, metrics, candidates
        self._began: dict[int, float] = {}  # by the choices' indices, as is the next
        self._cached: dict[int, int] = {}
        self._routed: dict[int, float] = defaultdict(float)  # what the token router gave each expert, in tokens

    @property
    def is_routed(self) -> bool:
        return self._candidates is not None

    def add(self, choice: BaseChoice, route: Shares | None, cached: int) -> bool:
        """Count a row. Returns whether it is its choice's first."""
        if is_first := choice.index not in self._began:
            self._began[choice.index], self._cached[choice.index] = time.monotonic(), cached
        for expert, weight in route or ():
            self._routed[expert] += weight
        return is_first

    def finish(self, choice: BaseChoice) -> None:
        if choice.tokens > 1:
            self._metrics.per_token.observe((time.monotonic() - self._began[choice.index]) / (choice.tokens - 1))

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        jobs, choices = self._plan.jobs, self._plan.choices
        firsts = range(0, len(jobs), self._plan.body.n or 1)
        return Usage(
            sum(len(jobs[index].prompt) for index in firsts),
            sum(self._cached.get(index, 0) for index in firsts),
            sum(choice.tokens for choice in choices),
            sum(choice.reasoning_tokens for choice in choices),
        )

    def experts(self) -> dict[str, dict[str, float]]:
        """The field in which a routed response says who wrote it."""
        if self._candidates is None:
            return {}
        tokens, found = max(self.usage().answer, 1), self._expert_tokens()
        return {"experts": {name: found.get(name, 0.0) / tokens for name in self._candidates}}

    def account(self, arrived: float) -> str:
        """Add the request to the metrics, and return its part of the log's line."""
        if not self._began:
            return ""
        usage, metrics, wait = self.usage(), self._metrics, min(self._began.values()) - arrived
        metrics.first_token.observe(wait)
        metrics.prompt_tokens.inc(usage.prompt)
        metrics.completion_tokens.inc(usage.answer)
        for name, tokens in (shares := self._expert_tokens()).items():
            metrics.expert_tokens.labels(name).inc(tokens)
        metrics.base_tokens.inc(max(0, usage.answer - sum(shares.values())))
        if self.is_routed:
            metrics.abstentions.inc(sum(job.experts == {} for job in self._plan.jobs[:: self._plan.body.n or 1]))
        finishes = "/".join(sorted({choice.finish or "unfinished" for choice in self._plan.choices}))
        return f", {usage.prompt} + {usage.answer} tokens, the first after {wait:.3f} s, {finishes}"

    def _expert_tokens(self) -> dict[str, float]:
        """A token counts for each expert by its weight, and for one token at most. The rest is the base's."""
        found = defaultdict(float, {(self._candidates or [])[index]: own for index, own in self._routed.items()})
        for job, choice in zip(self._plan.jobs, self._plan.choices, strict=True):
            for name, weight in (mix := job.experts or {}).items():
                found[name] += choice.tokens * abs(weight) / max(1, sum(map(abs, mix.values())))
        return found
