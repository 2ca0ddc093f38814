"""A step as its maker describes it, and as the tensors that an executor reads."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..ops.paged import TILE_TOKENS, Paging
from ..routing.choice import Choice, Mix
from .cache import PAGE_MULTIPLE
from .routes import Routes

SPARE_PAGE = 0
"""Padding tokens write to this page and to this state. No sequence is given either."""


class Run(NamedTuple):
    """Consecutive tokens of one sequence.

    Attributes:
        start: How many tokens of the sequence are in the cache already.
        pages: The sequence's, in order, with room for these tokens.
        choice: `experts=` of the sequence.
        outputs: How many of the last tokens need logits.
        positions: For the model; by default the tokens count on from `start`.
        route: Ids and weights `[tokens, width]` on the CPU, to use in place of the router's.
        sliding_pages: For the layers with a window, if they differ from `pages`.
        state: The sequence's recurrent state.
        long: Whether it takes a rotary embedding's frequencies for long sequences.
        owner: Stands for the sequence, from its first step to its last.
        prompt: The length of the sequence's prompt. A repeatable engine attends in another way from there on.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    choice: Choice
    outputs: int = 1
    positions: Sequence[int] | None = None
    route: tuple[Tensor, Tensor] | None = None
    sliding_pages: Sequence[int] | None = None
    state: int = SPARE_PAGE
    long: bool = False
    owner: object = None
    prompt: int = 1 << 30

    def tiled(self, repeatable: bool) -> int:
        """How many of its first tokens attend in tiles. The others each do by themselves, as in a step of answers."""
        count = len(self.tokens)
        return max(0, min(count, self.prompt - self.start)) if repeatable else count if count > 1 else 0


class Step(NamedTuple):
    """Tokens that go through the model together.

    Attributes:
        leading: The ids of the first tokens, if only the device knows them yet. They replace those in `runs`.
        grow: If each run is a tree of guesses, of one size: writes them into the step, on the device. It may also move
            a run on within its pages.
    """

    runs: Sequence[Run]
    leading: Tensor | None = None
    grow: Callable[["StepTensors"], None] | None = None

    @property
    def tree(self) -> int:
        """The tokens of each tree; 1 without any."""
        return 1 if self.grow is None else len(self.runs[0].tokens)


class Shape(NamedTuple):
    """The sizes of a step's tensors, padding included. One CUDA graph serves all steps of a shape.

    Attributes:
        width: The places of a route.
        depth: The stacked experts after the first.
        chunked: Whether it may have prompts, and tokens without logits.
        tree: The tokens of each tree.
        untiled: In a chunked step, the most tokens that are in no tile.
        longest: At least the length of the longest sequence, for attention in PyTorch; 0 for the kernels.
    """

    tokens: int
    outputs: int
    width: int
    depth: int
    chunked: bool
    tree: int
    untiled: int
    longest: int


class StepTensors(NamedTuple):
    """A step on the device.

    Attributes:
        outputs: The tokens that need logits; `None` means all.
        runs: The number of sequences, then each one's first token and length; `None` if each token is one.
        states: For each token, as are `long` and `first_sliding_pages`.
    """

    tokens: Tensor
    paging: Paging
    routes: Routes
    outputs: Tensor | None
    runs: Tensor | None
    states: Tensor
    long: Tensor
    first_sliding_pages: Tensor

    def paging_for(self, window: int | None) -> Paging:
        return self.paging if window is None else self.paging._replace(first_pages=self.first_sliding_pages)


class _Field(NamedTuple):
    start: int
    end: int
    dtype: str
    shape: tuple[int, ...]


class StepBuffer:
    """The device memory that holds the current step. One copy from the host fills it."""

    def __init__(self, device: torch.device, page_size: int, weight_dtype: torch.dtype, repeatable: bool) -> None:
        self._page_size, self._weight_dtype = page_size, str(weight_dtype).removeprefix("torch.")
        self._repeatable = repeatable
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    def write(self, step: Step, shape: Shape) -> bool:
        """Returns whether the buffer had to move, which ends every graph that reads it."""
        fields, size = _lay_out(shape._replace(longest=0), self._weight_dtype)
        lists = (own for run in step.runs for own in (run.pages, run.sliding_pages) if own is not None)
        pages = numpy.concatenate([(SPARE_PAGE,), *lists], dtype=numpy.int32)
        host = torch.empty(size + pages.nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._memory.is_cuda)
        data = host.numpy()
        data[:size] = 0  # PyTorch would share this out among its threads, and wait for those whose cores are busy
        data[size:] = pages.view(numpy.uint8)
        arrays = {name: data[f.start : f.end].view(f.dtype).reshape(f.shape) for name, f in fields.items()}
        _fill_tokens(arrays, step.runs, shape, self._repeatable)
        _fill_routes(arrays, step.runs, shape)
        if moved := len(host) > len(self._memory):
            self._memory = self._memory.new_empty(max(4 * len(host), 1 << 20))
        self._memory[: len(host)].copy_(host, non_blocking=True)
        if step.leading is not None:
            self._memory[: 8 * len(step.leading)].view(torch.long).copy_(step.leading)
        return moved

    def tensors(self, shape: Shape) -> StepTensors:
        """Views of the buffer, which show whatever step of this shape was written last."""
        fields, size = _lay_out(shape._replace(longest=0), self._weight_dtype)
        part = {n: self._memory[f.start : f.end].view(getattr(torch, f.dtype)).view(f.shape) for n, f in fields.items()}
        where = (self._memory[size:].view(torch.int32), part["first_pages"], part["indices"], part["positions"])
        paging = Paging(
            self._page_size,
            *where,
            part.get("tiles"),
            shape.longest,
            part.get("untiled"),
            part.get("hidden"),
            shape.tree,
        )
        route, pinned, *stacked = ((part[f"ids{n}"], part[f"weights{n}"]) for n in range(2 + shape.depth))
        routes, others = Routes(route, pinned, stacked, part["routed"]), map(part.get, StepTensors._fields[3:])
        return StepTensors(part["tokens"], paging, routes, *others)  # type: ignore[arg-type]


@functools.lru_cache(256)
def _lay_out(shape: Shape, weight_dtype: str) -> tuple[dict[str, _Field], int]:
    """Each field's bytes, and where the pages follow. Route 0 is the step's, 1 its pinned part, the rest stacked."""
    count = shape.tokens
    parts: dict[str, tuple[str, tuple[int, ...]]] = {"tokens": ("int64", (count,)), "positions": ("int64", (count,))}
    parts |= dict.fromkeys(("indices", "first_pages", "first_sliding_pages", "states"), ("int32", (count,)))
    parts |= dict.fromkeys(("routed", "long"), ("bool", (count,)))
    for number, width in enumerate([shape.width] * 2 + [1] * shape.depth):
        parts |= {f"ids{number}": ("int32", (count, width)), f"weights{number}": (weight_dtype, (count, width))}
    if shape.chunked:
        parts |= {
            "outputs": ("int64", (shape.outputs,)),
            **dict.fromkeys(("tiles", "runs"), ("int32", (1 + 2 * count,))),
        }
    if shape.untiled:
        parts["untiled"] = "int32", (1 + shape.untiled,)
    if shape.tree > 1:
        parts["hidden"] = "int64", (count,)
    fields, start = {}, 0
    for name, (dtype, sizes) in parts.items():
        fields[name] = _Field(start, start + numpy.dtype(dtype).itemsize * math.prod(sizes), dtype, sizes)
        start = -(-fields[name].end // 16) * 16
    return fields, start


def _fill_tokens(arrays: dict[str, numpy.ndarray], runs: Sequence[Run], shape: Shape, repeatable: bool) -> None:
    """The arrays start as zeros, which put padding tokens on the spare page."""
    tokens: list[int] = []
    positions: list[int] = []
    indices: list[int] = []
    sequences: list[tuple[int, ...]] = []
    outputs: list[int] = []
    tiles: list[tuple[int, int, int]] = []
    untiled: list[int] = []
    first_page = 1
    for run in runs:
        first, count = len(tokens), len(run.tokens)
        own = range(run.start, run.start + count)
        tokens += run.tokens
        positions += own if run.positions is None else run.positions
        indices += own
        first_sliding_page = first_page if run.sliding_pages is None else first_page + len(run.pages)
        sequences.append((first, count, first_page, first_sliding_page, run.state, run.long))
        first_page += len(run.pages) + len(run.sliding_pages or ())
        if shape.chunked:
            outputs += range(first + count - run.outputs, first + count)
            tiled = run.tiled(repeatable)
            tiles += [(own[at], first + at, min(TILE_TOKENS, tiled - at)) for at in range(0, tiled, TILE_TOKENS)]
            untiled += range(first + tiled, first + count)
    table = numpy.array(sequences)
    lists: dict[str, Any] = {"tokens": tokens, "positions": positions, "indices": indices}
    by_token = table[:, 2:].repeat(table[:, 1], axis=0).T
    lists |= zip(("first_pages", "first_sliding_pages", "states", "long"), by_token, strict=True)
    if shape.chunked:
        lists["runs"] = [len(runs), *table[:, :2].flat]
        indices += (at % PAGE_MULTIPLE for at in range(shape.tokens - len(tokens)))  # so that padding shares tiles
        tiles += [
            (0, at, min(PAGE_MULTIPLE, shape.tokens - at)) for at in range(len(tokens), shape.tokens, PAGE_MULTIPLE)
        ]
        tiles.sort(reverse=True)  # the tiles with the most keys start first
        lists |= {"outputs": outputs, "tiles": [len(tiles), *(part for tile in tiles for part in tile[1:])]}
    if shape.untiled:
        lists["untiled"] = [len(untiled), *untiled]
    for name, values in lists.items():
        arrays[name][: len(values)] = values


def _fill_routes(arrays: dict[str, numpy.ndarray], runs: Sequence[Run], shape: Shape) -> None:
    counts = [len(run.tokens) for run in runs]
    counts.append(shape.tokens - sum(counts))
    for level in range(1 + shape.depth):
        mixes = [_mix_at(run.choice, level) for run in runs]
        places = [_places(mix, 1 if level else shape.width) for mix in (*mixes, ())]
        table = numpy.array(places).repeat(counts, axis=0)
        for number in (level + 1,) if level else (0, 1):
            arrays[f"ids{number}"][:], arrays[f"weights{number}"][:] = table[:, 0], table[:, 1]
    routed = [run.choice.needs_router and run.route is None for run in runs]
    arrays["routed"][:] = numpy.array([*routed, False]).repeat(counts)
    for run, end in zip(runs, itertools.accumulate(counts), strict=False):
        if run.route is not None:
            for name, given, empty in zip(("ids0", "weights0"), run.route, (-1, 0), strict=True):
                own = arrays[name][end - len(given) : end]
                own[:, : given.shape[1]], own[:, given.shape[1] :] = given.numpy(), empty


def _mix_at(choice: Choice, level: int) -> Mix | None:
    return choice.mixes[0] if level == 0 else choice.stacked[level - 1].mixes[0] if level <= len(choice.stacked) else ()


@functools.lru_cache(4096)
def _places(mix: Mix | None, width: int) -> tuple[tuple[float, ...], ...]:
    """The ids and the weights of a pinned mix."""
    return tuple(zip(*(mix or ()), *[(-1, 0.0)] * (width - len(mix or ())), strict=True))
