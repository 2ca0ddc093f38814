"""A stretch of a `generate` call that one runner serves, on a scheduler of its own."""

import sys
from typing import Any, Protocol

import numpy
import torch
from torch import Tensor

from ..engine.engine import Result
from ..engine.executors.linears import Linears
from ..sampling.sampler import send
from ..sampling.settings import Pick
from ..sampling.stock import LatePicks, StockSampler
from ..sampling.trees import GuessRules, Tree
from ..sampling.usual import UsualSampler
from ..schedule.building.lockstep import UNLIMITED, LockstepBuilder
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
        guessing: If its lone row has a guesser.
        drops: Whether rows that have ended leave the steps. Only a `UsualSampler` can do without their logits.
    """

    def __init__(
        self,
        runner: RowRunner,
        picker: Picker,
        prompt: Prompt,
        rows: list[Sequence],
        runs_ahead: bool,
        builder: LockstepBuilder | None = None,
        guessing: GuessRules | None = None,
        drops: bool = False,
    ) -> None:
        self.runner, self.builder = runner, builder or LockstepBuilder(len(rows), UNLIMITED)
        self._picker, self._rows, self._first, state = picker, rows, picker.count, runner.linears.state
        records, leaders = state.channel.scope.records, {row: self.builder.followers.get(row, row) for row in rows}
        self._recorder = Recorder(records, prompt, leaders) if records else None
        if isinstance(picker, UsualSampler):
            picker.ends_rows = drops
        overlaps, sampler = runs_ahead or picker.picks_late, _RowSampler(picker, rows, self._recorder)
        equipment = Equipment(runner, self.builder, sys.maxsize, False, [], guessing, overlaps, sampler)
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
        return bool(self.builder.running)

    def branch(self, parents: list[int]) -> None:
        self.builder.branch({row: self._rows[parent] for row, parent in zip(self._rows, parents, strict=True)})

    def land(self) -> None:
        """End it early."""
        self._scheduler.land()

    def close(self) -> None:
        self.runner.linears.finish()
        if self._recorder is not None:
            self._recorder.note_guesses(self._picker.input_ids)


class _RowSampler:
    """Gives the picker logits for all of its rows, and the step the picks of those that it has."""

    def __init__(self, picker: Picker, rows: list[Sequence], recorder: Recorder | None) -> None:
        self._picker, self._indices, self._recorder = picker, {row: at for at, row in enumerate(rows)}, recorder
        self._present: list[int] = []

    def __call__(self, parts: list[Portion], result: Result, tree: Tree | None) -> "Picker | _RowSampler":
        picker, places, logits = self._picker, result.routes, result.logits
        lacks = parts[0].picks and len(parts) < len(self._indices)
        if lacks and len(parts) != len(self._present):
            self._present = [self._indices[part.sequence] for part in parts]
            sources = numpy.full(len(self._indices), -1)
            sources[self._present] = range(len(parts))
            self._sources, self._targets = (send(part, logits, torch.long) for part in (sources, self._present))
        if self._recorder is not None and places is not None:
            ids, weights = (part[self._sources] if lacks else part for part in places.joined())
            read = picker.input_ids[:, -1:].masked_fill(self._sources[:, None] < 0, -1) if lacks else picker.input_ids
            self._recorder.note(parts, (ids, weights), read, tree)
        if parts[0].picks:
            picker.start(logits[self._sources] if lacks else logits, tree)  # type: ignore[arg-type]
        return self if lacks else picker

    @property
    def tokens(self) -> Tensor:
        return self._picker.tokens[self._targets]

    def at(self, row: int) -> Pick:
        return self._picker.at(self._present[row])
