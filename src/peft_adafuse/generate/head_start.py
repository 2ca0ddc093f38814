"""Launches a lone prompt first, so that the GPU works during the milliseconds in which the host checks the call.

It is a bet that the call is like the one before. The result counts only if the checks lead to the same engine and the
same step.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from ..engine.cache import PAGE_MULTIPLE
from ..engine.engine import Engine, Result
from ..engine.inspection import tensors_are_in_place
from ..engine.step import Run, Step
from ..routing.choice import Choice
from ..tuner.state import State


class _Precedent(NamedTuple):
    """A call that would have won the bet. Its graphs are safe to replay for its experts and its vocabulary."""

    form: tuple[Any, ...]
    key: Hashable
    vocabulary: int


class HeadStart:
    """One call's bet. It holds an idle engine from `launch` until `take` or `close`."""

    def __init__(self, state: State, strategy: str, choice: Choice, prompts: Any, kwargs: dict[str, Any]) -> None:
        self._state, self._kept, self._memory = state, state.kept, state.kept.memory
        self._form = state.active_adapter(), strategy, choice, set(kwargs)
        self._expected: Run | None = None
        self._held: tuple[Hashable, Engine] | None = None
        self._result: Result | None = None
        if _is_lone(prompts) and not any(isinstance(value, Cache) for value in kwargs.values()):
            tokens, choice = prompts[0].tolist(), choice.row(0) if choice.per_row else choice
            pages = list(range(1, 1 + math.ceil(len(tokens) / PAGE_MULTIPLE)))
            self._expected = Run(tokens, 0, pages, choice, 1, list(range(len(tokens))), None, pages, 1)

    def launch(self) -> None:
        last, self._kept.precedent, run = self._kept.precedent, None, self._expected
        if run is None or not isinstance(last, _Precedent) or last.form != self._form:
            return
        if min(run.tokens) < 0 or max(run.tokens) >= last.vocabulary or not tensors_are_in_place(self._state):
            return
        if (engine := self._kept.take(last.key)) is not None:
            self._held = last.key, engine
            if len(run.pages) < min(engine.cache.sizes.pages, engine.cache.sizes.sliding_pages):
                self._result = engine.replay(Step([run]))

    def take(self, key: Hashable) -> Engine | None:
        """Like `Kept.take`."""
        if self._held is not None and self._held[0] == key:
            (_, engine), self._held = self._held, None
            return engine
        self.close()
        return self._kept.take(key)

    def read(self, engine: Engine, key: Hashable, runs: Sequence[Run]) -> Result:
        """Run a step of the call's prompts on the engine that it took, unless that is done."""
        early, self._result, expected = self._result, None, self._is_expected(runs)
        result = early if expected and early is not None else engine.run(Step(runs))
        if expected and engine.executor.fused:
            self._kept.precedent = _Precedent(self._form, key, result.logits.shape[1])
        return result

    def close(self) -> None:
        """Give the bet up."""
        held, self._held, self._result = self._held, None, None
        if held is not None:
            key, engine = held
            engine.keep(key)
            if self._kept.memory != self._memory:  # the checks have dropped all other engines
                self._kept.take(key)

    def _is_expected(self, runs: Sequence[Run]) -> bool:
        run, *others = runs
        if self._expected is None or others or run.route is not None:
            return False
        count = len(self._expected.pages)
        pages, sliding_pages = list(run.pages[:count]), list((run.sliding_pages or run.pages)[:count])
        return run._replace(pages=pages, sliding_pages=sliding_pages) == self._expected


def _is_lone(prompts: Any) -> bool:
    """A single token would take the graph of a decoding step."""
    if not (isinstance(prompts, Tensor) and prompts.dtype == torch.long and prompts.ndim == 2):
        return False
    return len(prompts) == 1 and prompts.shape[1] > 1
