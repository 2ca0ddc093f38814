"""The rows of a `generate` call as sequences of the engine, and their moves to and from Transformers' cache."""

import functools
import math
from array import array
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from .._compat import generation
from ..engine.cache import RecurrentLayer, Sizes
from ..engine.engine import Engine, Result, bucket
from ..engine.executors.linears import SMALL_STEP
from ..engine.layout import Layout, held_layers
from ..engine.routes import Places, Routes
from ..engine.step import SPARE_PAGE, Run, Step
from ..routing.choice import Choice
from ..routing.route import widen
from ..tuner.report import DecodeReport
from .head_start import HeadStart

HEADROOM = 256
"""Tokens to reserve beyond the prompt. The cache grows from there, so a huge `max_length` costs nothing up front."""
CHUNK_TOKENS = 2048
"""The most of a prompt that one step reads."""


class Prompt(NamedTuple):
    """A call's prompts on the host, each `[rows, columns]`. `real` is false on padding, which the engine leaves out."""

    tokens: numpy.ndarray
    positions: numpy.ndarray
    real: numpy.ndarray

    @classmethod
    def of(cls, inputs: dict[str, Any]) -> "Prompt":
        tokens, mask = inputs["input_ids"], inputs.get("attention_mask")
        parts = (tokens, inputs["position_ids"], torch.ones_like(tokens) if mask is None else mask)
        tokens, positions, real = torch.stack([part.expand_as(tokens).long() for part in parts]).cpu().numpy()
        return cls(tokens, positions, real != 0)


class Start(NamedTuple):
    """A call's rows where decoding starts.

    Attributes:
        real: `[rows, columns]`, for the tokens that the cache then holds.
        positions: Of each row's first new token.
        most_steps: How many steps the call may take.
        window: How much the sliding layers must keep; `None` for everything.
        may_run_ahead: A step that wasn't needed can't be taken back out of a recurrent state that the caller will see.
    """

    choice: Choice
    real: numpy.ndarray
    positions: list[int]
    most_steps: int
    window: int | None
    may_run_ahead: bool
    most_guesses: int


class PagedRows:
    """Builds the engine's steps. A row's pages are its own for the whole call, and its sliding pages form a ring."""

    def __init__(self, engine: Engine, key: Hashable, layout: Layout, start: Start) -> None:
        self._engine, self._key, self._layout, self._start, self.linears = engine, key, layout, start, engine.linears
        self._real, self._lengths, choice = start.real, start.real.sum(1).tolist(), start.choice
        rows = range(len(self._real))
        self._choices = [choice.row(row) if choice.per_row else choice for row in rows]
        self._pages, self._sliding_pages = [array("i") for _ in rows], [array("i") for _ in rows]
        at_once = (
            math.inf
            if start.window is None
            else start.window + max(start.most_guesses, min(CHUNK_TOKENS, max(self._lengths)))
        )
        self._ring = at_once / engine.cache.page_size + 2
        self._slides, self._steps, self._room = layout.window is not None, 0, 0
        self.routes: Routes | None = None
        self.make_room()

    @property
    def runs_ahead(self) -> bool:
        cheap = self._engine.graphs is not None and self._steps < self._room
        return cheap and self._start.may_run_ahead and not self.may_read_again

    @property
    def may_read_again(self) -> bool:
        """Whether the next step is the one at which a model with LongRoPE starts over."""
        return max(self._start.positions) + self._steps == self._layout.rotary_limit

    @property
    def fused(self) -> bool:
        return self._engine.executor.fused

    @property
    def spare_room(self) -> int:
        """How many guesses the next step may check."""
        limit, position = self._layout.rotary_limit or 0, max(self._start.positions) + self._steps
        before_limit = limit - position - 1 if position <= limit else SMALL_STEP
        return min(self._start.most_guesses, self._room - self._steps - 1, before_limit)

    def make_room(self) -> None:
        """For at least one more step."""
        if self._steps < self._room:
            return
        room = self._steps + max(1, min(max(HEADROOM, self._steps // 2), self._start.most_steps - self._steps))
        counts = [-(-(length + room) // self._engine.cache.page_size) for length in self._lengths]
        rings = [int(min(count, self._ring)) for count in counts]
        self._engine.reserve(Sizes(bucket(1 + sum(counts)), bucket(1 + sum(rings)), 1 + bucket(len(counts))))
        _deal_out(self._pages, counts, counts)
        _deal_out(self._sliding_pages, counts, rings)
        self._room = room

    def read(
        self, prompt: Prompt, forced: Places | None, recorded: bool, head_start: HeadStart
    ) -> tuple[Tensor, Places | None]:
        """The logits after each row's prompt, and if `recorded` the routes, `[rows, columns, width]`."""
        logits: list[Tensor] = []
        routes: list[Places] = []
        for runs in self._chunks(prompt, forced):
            result = head_start.read(self._engine, self._key, runs)
            logits.append(result.logits.clone())
            if recorded:
                ids, weights = (part[: sum(len(run.tokens) for run in runs)].cpu() for part in result.routes.joined())
                routes.append((ids, weights))
        return logits[0] if len(logits) == 1 else torch.cat(logits), self._by_column(routes) if recorded else None

    def step(self, input_ids: Tensor, forced: Places | None) -> Tensor:
        places = enumerate(zip(self._lengths, self._start.positions, strict=True))
        runs = [self._run(row, (0,), length + self._steps, 1, (at + self._steps,)) for row, (length, at) in places]
        if forced is not None:
            ids, weights = (part.cpu() for part in forced)
            runs = [run._replace(route=(ids[row, None], weights[row, None])) for row, run in enumerate(runs)]
        logits, self.routes = self._engine.run(Step(runs, input_ids[:, -1]))
        self._steps += 1
        return logits

    def check(self, input_ids: Tensor, guessed: list[int]) -> Result:
        """A step of the only row that also gives the logits after each guess. `skip` accepts the next of them."""
        tokens, position = [0, *guessed], self._start.positions[0] + self._steps
        run = self._run(0, tokens, self._lengths[0] + self._steps, len(tokens), range(position, position + len(tokens)))
        result = self._engine.run(Step([run], input_ids[:, -1], guesses=True))
        self.skip(result.routes)
        return result

    def skip(self, routes: Routes) -> None:
        self.routes, self._steps = routes, self._steps + 1

    def load(self, source: Any) -> None:
        """Copy in the prompt's states, keys and values, of which a sliding layer holds only the last."""
        cache, columns = self._engine.cache, self._real.shape[1]
        locate = functools.cache(functools.partial(self._locations, columns))
        for index, (own, layer) in enumerate(zip(self._layout.layers, held_layers(source), strict=True)):
            if isinstance(own, RecurrentLayer):
                cache.write_states(index, slice(1, 1 + len(self._real)), *generation.states_of(layer))
            else:
                first = 0 if own.window is None or self._start.window is None else -own.window
                keys, values = layer.keys[:, :, first:], layer.values[:, :, first:]
                cache.write(index, locate(own.window is not None)[:, columns - keys.shape[2] :], keys, values)

    def append_to(self, target: Any, columns: int, free: bool = False) -> None:
        """Copy into `target` what it lacks of `columns` tokens. With `free`, give up the pages on the way."""
        cache, locate = self._engine.cache, functools.cache(functools.partial(self._locations, columns))
        dtype = self._layout.stock_dtype
        for index, own in enumerate(self._layout.layers):
            if isinstance(own, RecurrentLayer):
                history, matrices = cache.read_states(index, slice(1, 1 + len(self._real)))
                generation.set_states(target.layers[index], history.to(dtype=dtype), matrices, columns)
            elif (start := target.get_seq_length(index)) < columns:
                locations = locate(own.window is not None)[:, start:]
                padding = (locations < cache.page_size)[:, None, :, None]
                target.update(*cache.read(index, locations).masked_fill(padding, 0).to(dtype=dtype), index)
            if free:
                cache.layers[index] = None

    def report(self, reasons: list[str]) -> DecodeReport:
        return self._engine.report(reasons)

    def keep(self) -> None:
        self._engine.keep(self._key)

    def _run(self, row: int, tokens: Any, start: int, outputs: int, positions: Any, read: bool = False) -> Run:
        """As in the stock model, the longest row decides for all which rotary frequencies apply."""
        limit = self._layout.rotary_limit
        long = limit is not None and max(self._start.positions) + (0 if read else self._steps + 1) > limit
        sliding = self._sliding_pages[row] if self._slides else None
        return Run(
            tokens, start, self._pages[row], self._choices[row], outputs, positions, None, sliding, 1 + row, long
        )

    def _chunks(self, prompt: Prompt, forced: Places | None) -> Iterator[list[Run]]:
        runs: list[Run] = []
        left = CHUNK_TOKENS
        for row, real in enumerate(prompt.real):
            columns, start = real.nonzero()[0], 0
            while start < len(columns):
                own = columns[start : start + left]
                tokens, positions = prompt.tokens[row, own].tolist(), prompt.positions[row, own].tolist()
                route = None if forced is None else (forced[0][row, own], forced[1][row, own])
                last = start + len(own) == len(columns)
                runs.append(self._run(row, tokens, start, int(last), positions, read=True)._replace(route=route))
                start, left = start + len(own), left - len(own)
                if not left or (last and row == len(prompt.real) - 1):
                    yield runs
                    runs, left = [], CHUNK_TOKENS

    def _by_column(self, routes: list[Places]) -> Places:
        width, real = max(ids.shape[1] for ids, _ in routes), torch.from_numpy(self._real)
        ids, weights = (torch.cat(parts) for parts in zip(*(widen(*route, width) for route in routes), strict=True))
        padded = ids.new_full((*real.shape, width), -1), weights.new_zeros(*real.shape, width)
        padded[0][real], padded[1][real] = ids, weights
        return padded

    def _locations(self, columns: int, sliding: bool) -> Tensor:
        """`[rows, columns]`: where each token lies in the cache. Padding lies on the spare page."""
        size, lists = self._engine.cache.page_size, self._sliding_pages if sliding else self._pages
        real = numpy.pad(self._real, ((0, 0), (0, columns - self._real.shape[1])), constant_values=True)
        indices = (real.cumsum(1) - 1).clip(min=0)
        pages = numpy.stack([numpy.asarray(own)[row // size] for own, row in zip(lists, indices, strict=True)])
        locations = numpy.where(real, pages, SPARE_PAGE).astype(numpy.int64) * size + indices % size
        return torch.from_numpy(locations).to(self.linears.device)


def _deal_out(lists: list[array], lengths: list[int], distinct: list[int]) -> None:
    """Make each list so long. Past its number of distinct pages it goes through them again."""
    free = 1 + sum(len(set(pages)) for pages in lists)
    for pages, length, count in zip(lists, lengths, distinct, strict=True):
        more = max(0, count - len(pages))
        pages.extend(range(free, free + more))
        pages.extend([pages[index % count] for index in range(len(pages), length)])
        free += more
