"""A stretch of a `generate` call that one runner serves, on a scheduler of its own."""

import functools
import sys
from typing import Any, Protocol

from ..engine.engine import Result
from ..engine.executors.linears import Linears
from ..sampling.stock import LatePicks, StockSampler
from ..sampling.usual import UsualSampler
from ..schedule.lockstep import UNLIMITED, LockstepBuilder
from ..schedule.runner import Equipment, Runner
from ..schedule.scheduler import Scheduler
from ..schedule.sequence import Portion, Sequence
from .recording import Recorder
from .rows import Prompt

Picker = StockSampler | UsualSampler | LatePicks


class RowRunner(Runner, Protocol):
    """Runs the steps of one call, on a cache that it took over from Transformers'."""

    linears: Linears

    def make_room(self) -> None:
        """For one more step."""

    def hand_back(self, cache: Any, picks: int, free: bool) -> None:
        """Give `cache` what the model read for the leg's first `picks` tokens. With `free`, lose it on the way."""

    def keep(self) -> None:
        """Leave what can be used again for a later call."""


class Leg:
    """It lasts until the call is done, or its rows have picked all that they may.

    Args:
        runs_ahead: Whether a step may be launched before the host knows that it is needed.
        builder: If the runner has pages.
    """

    def __init__(
        self,
        runner: RowRunner,
        picker: Picker,
        prompt: Prompt,
        rows: list[Sequence],
        runs_ahead: bool,
        builder: LockstepBuilder | None = None,
    ) -> None:
        self.runner, self.builder = runner, builder or LockstepBuilder(len(rows), UNLIMITED)
        self._picker, self._rows, self._first, state = picker, rows, picker.count, runner.linears.state
        records, leaders = state.channel.scope.records, {row: self.builder.followers.get(row, row) for row in rows}
        self._recorder = Recorder(records, prompt, leaders) if records else None
        overlaps, sampler = runs_ahead or picker.picks_late, functools.partial(_sample, picker, self._recorder)
        equipment = Equipment(runner, self.builder, sys.maxsize, False, [], overlaps=overlaps, sampler=sampler)
        self._scheduler = Scheduler(state, equipment)
        for row in rows:
            self._scheduler.seat(row)

    @property
    def picks(self) -> int:
        """For each row, so far."""
        return self._picker.count - self._first

    def step(self) -> bool:
        """Returns whether the leg goes on."""
        outputs = self._scheduler.step()
        if error := next((output.error for output in outputs if output.error is not None), None):
            raise error
        return not (outputs and outputs[-1].finish)

    def branch(self, parents: list[int]) -> None:
        self.builder.branch({row: self._rows[parent] for row, parent in zip(self._rows, parents, strict=True)})

    def land(self) -> None:
        """End it early."""
        self._scheduler.land()

    def close(self) -> None:
        self.runner.linears.finish()
        if self._recorder is not None:
            self._recorder.note_guesses(self._picker.input_ids)


def _sample(picker: Picker, recorder: Recorder | None, parts: list[Portion], result: Result) -> Picker:
    if recorder is not None and result.routes is not None:
        recorder.note(parts, result.routes.joined(), picker.input_ids)
    if parts[0].picks:
        picker.start(result.logits)
    return picker
