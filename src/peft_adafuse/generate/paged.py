"""A leg on the engine: the size of its cache, and the moves between that and Transformers' cache."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy
import torch
from torch import Tensor

from .._compat import generation
from ..engine.apart import run_apart
from ..engine.cache import HEADROOM, RecurrentLayer, Sizes
from ..engine.engine import Engine, Result, bucket
from ..engine.layout import Layout, held_layers
from ..engine.step import SPARE_PAGE, Run, Step
from ..schedule.building.lockstep import UNLIMITED, LockstepBuilder
from ..schedule.sequence import Sequence
from ..tuner.report import DecodeReport
from .rows import Prompt


class PagedRunner:
    """Gives the engine the scheduler's steps, with the caller's own positions and routes.

    Args:
        key: Under which the engine is kept.
        window: How much the sliding layers must keep.
        apart: Whether each row needs steps of its own.
    """

    def __init__(
        self,
        engine: Engine,
        key: Hashable,
        layout: Layout,
        prompt: Prompt,
        rows: list[Sequence],
        window: int | None,
        apart: bool,
    ) -> None:
        self._engine, self._key, self._layout, self._prompt, self._rows = engine, key, layout, prompt, rows
        self.linears, self._window, self._apart = engine.linears, window, apart
        self._least_tokens = 0 if any(engine.cache.sizes) else len(rows)  # a lone call would only pay for more graphs
        self.builder = LockstepBuilder(len(rows), engine.cache.page_size, window, engine.copy)
        self.builder.step_tokens = UNLIMITED if apart else self.builder.step_tokens
        self._replay = None if engine.linears.adapter is None else engine.linears.state.channel.scope.replay
        self._forced = self._replay.take(prompt.tokens.shape[1], torch.device("cpu")) if self._replay else None
        self._index = {row: index for index, row in enumerate(rows)}
        self._unusual = (prompt.positions != prompt.real.cumsum(1)[:, prompt.cached :] - 1)[prompt.new].any()
        if not (prompt.cached or self._unusual or self._replay or apart) and len(rows) > 1:
            first: dict[Hashable, Sequence] = {}
            leaders = {row: first.setdefault((*row.tokens, row.choice), row) for row in rows}
            self.builder.followers = {row: leader for row, leader in leaders.items() if leader is not row}

    def load(self, source: Any) -> None:
        """Copy in the states, keys and values of Transformers' cache, of which a sliding layer holds only the last."""
        self._lists = [(row.pages, row.window.pages) for row in self._rows]  # a row lets go of them when it ends
        self.make_room(starting=True)
        cache, columns = self._engine.cache, self._prompt.cached
        locate = functools.cache(functools.partial(self._locations, 0, columns))
        for index, layer in enumerate(held_layers(source) if columns else ()):
            if isinstance(own := self._layout.layers[index], RecurrentLayer):
                cache.write_states(index, slice(1, 1 + len(self._rows)), *generation.states_of(layer))
            else:
                locations = locate(own.window is not None)[:, columns - layer.keys.shape[2] :]
                cache.write(index, locations, layer.keys, layer.values)

    def make_room(self, starting: bool = False) -> None:
        """A step may give each row a new page, and a copy of its last before and after."""
        builder, row, count = self.builder, next(iter(self.builder.running)), len(self._rows)
        pages, sliding = builder.pages, builder.sliding
        soon = 1 + 3 * count + (0 if row.guesser is None else pages.needed_for(4 * row.guesser.most))
        chunk = 0 if sliding is None else pages.needed_for(min(builder.unread, builder.step_tokens))
        needed = Sizes(pages.used + soon, 0 if sliding is None else sliding.pages.used + soon + chunk, 1 + count)
        if starting or any(map(int.__gt__, needed, self._engine.cache.sizes)):
            room = min(max(HEADROOM, row.written // 2), row.request.max_new_tokens - row.written)
            more, slid = count * pages.needed_for(room), count * (pages.needed_for(self._window or 0) + 1) + soon + 1
            sliding_pages = sliding and bucket(max(needed.sliding_pages, min(needed.sliding_pages + more, slid)))
            self._engine.reserve(Sizes(bucket(needed.pages + more), sliding_pages or 0, 1 + bucket(count)))

    def run(self, step: Step) -> Result:
        if self._replay is not None and self._rows[0].written > 1:
            self._forced = self._replay.take(1, torch.device("cpu"))
        if self._unusual or self._forced:
            step = step._replace(runs=[*map(self._as_given, step.runs)])
        return run_apart(self._engine, step) if self._apart else self._engine.run(step, least_tokens=self._least_tokens)

    def hand_back(self, cache: Any, picks: int, free: bool) -> None:
        own_cache, dtype, columns = self._engine.cache, self._layout.stock_dtype, self._prompt.real.shape[1] + picks - 1

        @functools.cache
        def locate(start: int, sliding: bool) -> tuple[Tensor, Tensor]:
            locations = self._locations(start, columns, sliding)
            return locations, (locations < own_cache.page_size)[:, None, :, None]

        for index, own in enumerate(self._layout.layers):
            if isinstance(own, RecurrentLayer):
                history, matrices = own_cache.read_states(index, slice(1, 1 + len(self._rows)))
                generation.set_states(cache.layers[index], history.to(dtype=dtype), matrices, columns)
            elif (start := cache.get_seq_length(index)) < columns:
                locations, padding = locate(start, own.window is not None)
                cache.update(*own_cache.read(index, locations).masked_fill_(padding, 0).to(dtype=dtype), index)
            if free:
                own_cache.layers[index] = None

    def report(self, reasons: list[str]) -> DecodeReport:
        return self._engine.report(reasons)

    def keep(self) -> None:
        self._engine.keep(self._key)

    def _as_given(self, run: Run) -> Run:
        """With the positions that the call gave, and the route that is being replayed."""
        row = run.owner
        assert isinstance(row, Sequence)
        index, prompt, behind = self._index[row], self._prompt, run.start - len(row.request.prompt)
        columns = prompt.new[index].nonzero()[0][behind:][: len(run.tokens)] if behind < 0 else numpy.array([-1])
        positions: list[int] = (prompt.positions[index, columns] + max(0, behind + 1)).tolist()
        positions += range(positions[-1] + 1, positions[-1] + 1 + len(run.tokens) - len(positions))  # those of guesses
        route = self._forced and (self._forced[0][index, columns], self._forced[1][index, columns])
        return run._replace(positions=positions, route=route)

    def _locations(self, start: int, end: int, sliding: bool) -> Tensor:
        """`[rows, columns]`: where the tokens of these columns lie in the cache. Padding lies on the spare page."""
        size, real = self._engine.cache.page_size, self._prompt.real[:, :end]
        real = numpy.pad(real, ((0, 0), (0, end - real.shape[1])), constant_values=True)
        real, indices = real[:, start:], (real.cumsum(1) - 1).clip(min=0)[:, start:]
        lists = (numpy.array([*own[sliding], SPARE_PAGE]) for own in self._lists)
        pages = numpy.stack(
            [own[(row // size).clip(max=len(own) - 1)] for own, row in zip(lists, indices, strict=True)]
        )
        locations = numpy.where(real, pages, SPARE_PAGE).astype(numpy.int64) * size + indices % size
        return torch.from_numpy(locations).to(self.linears.device)
