"""The rows of a `generate` call as sequences of the engine, and their moves to and from Transformers' cache."""

from array import array
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..engine.engine import Engine, bucket
from ..engine.routes import Places, Routes
from ..engine.step import SPARE_PAGE, Run, Step
from ..routing.choice import Choice
from ..routing.route import widen
from ..tuner.report import DecodeReport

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


class PagedRows:
    """Builds the engine's steps. A row's pages are its own for the whole call.

    Args:
        real: `[rows, columns]`, for the tokens that the cache holds at the start of decoding.
        positions: Of each row's first new token.
        most_steps: How many steps the call may take.
    """

    def __init__(
        self, engine: Engine, key: Hashable, choice: Choice, real: numpy.ndarray, positions: list[int], most_steps: int
    ) -> None:
        self._engine, self._key, self.linears = engine, key, engine.linears
        self._choices = [choice.row(row) for row in range(len(real))] if choice.per_row else [choice] * len(real)
        self._real, self._lengths, self._positions = real, real.sum(1).tolist(), positions
        self._pages = [array("i") for _ in self._lengths]
        self._steps = self._room = 0
        self._most_steps = most_steps
        self.routes: Routes | None = None
        self.make_room()

    @property
    def runs_ahead(self) -> bool:
        return self._engine.graphs is not None and self._steps < self._room

    @property
    def fused(self) -> bool:
        return self._engine.executor.fused

    def make_room(self) -> None:
        """For at least one more step."""
        if self._steps < self._room:
            return
        room = self._steps + max(1, min(max(HEADROOM, self._steps // 2), self._most_steps - self._steps))
        counts = [-(-(length + room) // self._engine.cache.page_size) for length in self._lengths]
        self._engine.reserve(bucket(1 + sum(counts)))
        free = 1 + sum(map(len, self._pages))
        for pages, count in zip(self._pages, counts, strict=True):
            more = count - len(pages)
            pages.extend(range(free, free + more))
            free += more
        self._room = room

    def read(self, prompt: Prompt, forced: Places | None, recorded: bool) -> tuple[Tensor, Places | None]:
        """The logits after each row's prompt, and if `recorded` the routes, `[rows, columns, width]`."""
        logits: list[Tensor] = []
        routes: list[Places] = []
        for runs in self._chunks(prompt, forced):
            result = self._engine.run(Step(runs))
            logits.append(result.logits.clone())
            if recorded:
                ids, weights = (part[: sum(len(run.tokens) for run in runs)].cpu() for part in result.routes.joined())
                routes.append((ids, weights))
        return logits[0] if len(logits) == 1 else torch.cat(logits), self._by_column(routes) if recorded else None

    def step(self, input_ids: Tensor, forced: Places | None) -> Tensor:
        rows = zip(self._lengths, self._pages, self._choices, self._positions, strict=True)
        runs = [Run((0,), n + self._steps, pages, choice, 1, (at + self._steps,)) for n, pages, choice, at in rows]
        if forced is not None:
            ids, weights = (part.cpu() for part in forced)
            runs = [run._replace(route=(ids[row, None], weights[row, None])) for row, run in enumerate(runs)]
        logits, self.routes = self._engine.run(Step(runs, input_ids[:, -1]))
        self._steps += 1
        return logits

    def load(self, source: Any) -> None:
        """Copy in the prompt's keys and values, of which a sliding layer holds only the last."""
        locations = self._locations(self._real.shape[1])
        for index, layer in enumerate(source.layers):
            held = locations[:, locations.shape[1] - layer.keys.shape[2] :]
            self._engine.cache.write(index, held, layer.keys, layer.values)

    def append_to(self, target: Any, columns: int, free: bool = False) -> None:
        """Copy into `target` what it lacks of `columns` tokens. With `free`, give up the pages on the way."""
        cache, locations = self._engine.cache, self._locations(columns)
        padding = (locations < cache.page_size)[:, None, :, None]
        for index in range(len(cache.layers)):
            if (start := target.get_seq_length(index)) < columns:
                target.update(*cache.read(index, locations[:, start:]).masked_fill(padding[:, :, start:], 0), index)
            if free:
                cache.layers[index] = torch.empty(0)

    def report(self, reasons: list[str]) -> DecodeReport:
        return self._engine.report(reasons)

    def keep(self) -> None:
        """Leave the engine for the next call."""
        engine = self._engine
        last = None if engine.graphs is None else engine.graphs.last
        self.linears.state.kept.keep(self._key, engine, engine.nbytes, last, self.linears.device)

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
                runs.append(Run(tokens, start, self._pages[row], self._choices[row], int(last), positions, route))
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

    def _locations(self, columns: int) -> Tensor:
        """`[rows, columns]`: where each token lies in the cache. Padding lies on the spare page."""
        size = self._engine.cache.page_size
        real = numpy.pad(self._real, ((0, 0), (0, columns - self._real.shape[1])), constant_values=True)
        indices = (real.cumsum(1) - 1).clip(min=0)
        pages = numpy.stack([numpy.asarray(own)[row // size] for own, row in zip(self._pages, indices, strict=True)])
        locations = numpy.where(real, pages, SPARE_PAGE).astype(numpy.int64) * size + indices % size
        return torch.from_numpy(locations).to(self.linears.device)
