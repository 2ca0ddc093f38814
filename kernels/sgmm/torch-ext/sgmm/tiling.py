"""How `sgmm_linear` divides its work. docs/kernels.md has the reasons behind the constants."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .driver import Limits
from .operands import ceil_div
from .packed import Packing

MAX_SPLITS = 16
RAGGED_SPLITS = 4
"""At least, where the true ranks may leave far fewer jobs than the banks' sizes suggest."""
MAX_TILES = 16
MOST_STAGED = 16
"""Experts. A repeatable launch with more multiplies by B token by token, however many tokens it has."""


class Problem(NamedTuple):
    """What a launch computes, as far as the compiler needs to know.

    Attributes:
        tokens: Rounded up to a power of two, at most 64.
        base: Whether there are base weights to stream.
        rank: The largest among the layers, rounded up to a multiple of 8.
        width: Places of the route; 0 without experts.
        bits: Of quantized banks' codes, which expand to a `bank` of floats; 0 for other banks.
        glu: The gate's activation, by its number; 0 for none.
        vectors: Whether experts have `gains` or `biases`.
        ragged: Whether experts come with true ranks, which only the device knows.
        packing: How the base weights are quantized, if they are.
        bias: The type of the biases. bitsandbytes casts them to its own compute dtype.
        repeatable: Whether every tiling must give a token the same bits.
        given: Whether the base products come from the caller.
        chunked: Whether the grid has a row for each of several chunks of `tokens`.
    """

    bf16: bool
    tokens: int
    inputs: int
    outputs: tuple[int, ...]
    in_aligned: bool
    out_aligned: bool
    base: bool
    norm: bool
    glu: int
    residual: bool
    bank: str
    experts: int
    rank: int
    width: int
    bits: int = 0
    gelu: bool = False
    ragged: bool = False
    gain_offset: int = 0
    vectors: bool = False
    packing: Packing | None = None
    bias: str = "Element"
    repeatable: bool = False
    given: bool = False
    chunked: bool = False

    @property
    def in_use(self) -> int:
        """The most experts that one launch can use."""
        return min(self.experts, self.tokens * self.width)

    def blocks(self, block_rows: int) -> int:
        if self.glu:
            return ceil_div(self.outputs[0], block_rows // 2)
        return sum(ceil_div(out, block_rows) for out in self.outputs)


@dataclass(frozen=True)
class Tiling:
    """The macros of csrc/linear.cu that affect speed, and the order of sums.

    Attributes:
        rows: Rows of W in a stage; a block owns `tiles` times as many.
        row_warps: The multiplier warps form a grid of `row_warps` by `column_warps`, or else by `token_warps`.
        job_unroll: Loads of A that a lane has in flight.
        terms: Rows of B that are staged at a time.
        splits: Jobs along a row of A, each of `split_columns` columns.
        patience: Polls before a block stops waiting for the others; each takes about a microsecond.
        by_token: Multiply by B token by token, instead of staging it for all tokens.
    """

    rows: int
    stage_columns: int
    stages: int
    row_warps: int
    column_warps: int
    loader_warps: int
    job_unroll: int = 4
    tiles: int = 1
    terms: int = 128
    splits: int = 1
    split_columns: int = 128
    patience: int = 1 << 15
    by_token: bool = False
    token_warps: int = 1

    @property
    def block_rows(self) -> int:
        return self.tiles * self.rows

    def stage_bytes(self, problem: Problem) -> int:
        inputs, packing = problem.tokens + problem.norm, problem.packing
        if packing is None:
            return (self.rows + inputs) * (self.stage_columns + 32) * 2
        codes = self.rows * (self.stage_columns * packing.bits // 8 + packing.padding)
        scales = 4 * (self.stage_columns // packing.scale_columns) * (self.rows + 2)
        return codes + inputs * (self.stage_columns + 8) * 2 + ceil_div(scales, 16) * 16

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `Shared` in csrc/linear.cu."""
        tokens, block_rows = problem.tokens, self.block_rows
        stages = self.stages * self.stage_bytes(problem)
        sums = 4 * self.column_warps * tokens * (block_rows + 5)
        base = (max(stages, sums) if self.tiles == 1 else stages + sums) + 16 * self.stages
        size = base * problem.base + 4 * block_rows + 64 + (problem.packing.table_bytes if problem.packing else 0)
        size += 2 * tokens * block_rows * problem.given
        if problem.width:
            span, chunk = block_rows // (2 if problem.glu else 1), 4 if problem.bank == "float" else 8
            b = self.terms * (ceil_div(span, 4 * chunk) * 64 + 16)
            hidden = max(4 * tokens * (self.terms + 8), 2048 * (1 + (tokens > 32)))
            lists = 12 * problem.experts + 16 * problem.in_use + 8 * tokens * problem.width
            size += b + 4 * tokens * (block_rows + 8) + hidden + lists
        return size


def choose_tiling(problem: Problem, limits: Limits) -> Tiling:
    if problem.packing:
        fitting = (one for one in _for_packed(problem, limits) if one.shared_bytes(problem) <= limits.shared_bytes)
        return _with_splits(next(fitting), problem, limits)
    return _with_splits(_fit(_spread(_preferred(problem, limits), problem, limits), problem, limits), problem, limits)


def _with_splits(tiling: Tiling, problem: Problem, limits: Limits) -> Tiling:
    if not problem.width:
        return tiling
    row_groups = len(problem.outputs) * problem.in_use * problem.rank // 8
    splits = min(MAX_SPLITS, job_blocks(tiling, problem, limits) // row_groups)
    splits = min(max(splits, RAGGED_SPLITS if problem.ragged else 1), RAGGED_SPLITS if tiling.by_token else MAX_SPLITS)
    if problem.repeatable:  # as for a full step, whatever the tokens
        most = limits.multiprocessors * 7 // (len(problem.outputs) * min(problem.experts, 8) * problem.rank)
        splits = RAGGED_SPLITS if tiling.by_token else max(1, min(MAX_SPLITS // 2, most))
    split_columns = ceil_div(problem.inputs, splits * 128) * 128
    return replace(tiling, splits=ceil_div(problem.inputs, split_columns), split_columns=split_columns)


def job_blocks(tiling: Tiling, problem: Problem, limits: Limits) -> int:
    """Jobs go to the blocks that start together."""
    return min(problem.blocks(tiling.block_rows), limits.multiprocessors)


def _preferred(problem: Problem, limits: Limits) -> Tiling:
    """More stages speed the base product up a little, and lengthen the queue that the experts' loads wait in."""
    if not problem.base:
        return Tiling(64, 128, 0, 2, 4, 0) if problem.given else Tiling(32, 128, 0, 1, 4, loader_warps=0)
    if problem.repeatable:
        return _in_order(problem, limits)
    if problem.tokens <= 4:
        stages = 5 if not problem.width else 4 if problem.tokens <= 2 else 3
        return Tiling(16, 1024, stages, 1, 4, loader_warps=2, job_unroll=8)
    if problem.tokens <= 16:
        return Tiling(32, 256, 4 if problem.width else 6, 2, 2, loader_warps=4, job_unroll=6)
    stages = 3 if problem.width else 4
    if problem.blocks(64) > limits.multiprocessors:  # every block reads all of x, so taller is better
        return Tiling(96, 128, stages, 2, 2, loader_warps=4)
    return Tiling(32, 256, stages, 1, 4, loader_warps=4)


def _in_order(problem: Problem, limits: Limits) -> Tiling:
    """No two warps share an output. Each of a warp's products waits for the last, so memory outruns a lone warp."""
    if problem.tokens <= 4:
        return Tiling(32, 256, 8, 2, 1, loader_warps=2, job_unroll=8)
    is_wide, few = problem.blocks(64) > limits.multiprocessors, problem.tokens <= 16
    shape = (96, 128, 4 if few else 3, 3 if few else 2) if is_wide else (32, 256, 4 if few else 3, 2)
    return Tiling(*shape, 1, loader_warps=4, token_warps=min(2, problem.tokens // 8))


def _spread(tiling: Tiling, problem: Problem, limits: Limits) -> Tiling:
    """Give each multiprocessor one block if it can hold the sums, and narrow the stages for a narrow layer."""
    most_tiles = MAX_TILES if problem.tokens <= 16 and problem.base else 1
    waves = ceil_div(problem.blocks(most_tiles * tiling.rows), limits.multiprocessors)
    fits = (n for n in range(1, most_tiles + 1) if problem.blocks(n * tiling.rows) <= waves * limits.multiprocessors)
    while tiling.stage_columns >= 2 * problem.inputs and tiling.stage_columns > 128:
        tiling = replace(tiling, stage_columns=tiling.stage_columns // 2)
    return _with_terms(replace(tiling, tiles=next(fits)), problem)


def _with_terms(tiling: Tiling, problem: Problem) -> Tiling:
    by_token = problem.tokens >= 16 and not problem.bits and 0 < problem.tokens * problem.width <= 2 * problem.experts
    if problem.repeatable:  # by token, sums follow the route's order. A pool's banks have true ranks, and no order
        by_token = bool(problem.width) and not problem.bits and (problem.ragged or problem.experts > MOST_STAGED)
    terms = 8 if by_token else min(tiling.terms, problem.in_use * problem.rank)
    return replace(tiling, terms=terms, by_token=by_token)


def _fit(tiling: Tiling, problem: Problem, limits: Limits) -> Tiling:
    """Shrink a tiling until it fits in shared memory, giving up first what costs least."""
    while tiling.shared_bytes(problem) > limits.shared_bytes:
        if tiling.stages > 3:
            tiling = replace(tiling, stages=tiling.stages - 1)
        elif tiling.terms > 64:
            tiling = replace(tiling, terms=64)
        elif tiling.stages > 2:
            tiling = replace(tiling, stages=2)
        elif tiling.tiles > 1:
            tiling = replace(tiling, tiles=tiling.tiles - 1)
        else:
            warps = 2, 1 if problem.repeatable else 2
            return Tiling(32, 64, 2, *warps, loader_warps=2, terms=min(tiling.terms, 32), by_token=tiling.by_token)
    return tiling


def _for_packed(problem: Problem, limits: Limits) -> Iterator[Tiling]:
    """The best first. x is a large share of a stage of codes, so a block has few tall tiles. See docs/quantized.md."""
    assert problem.packing is not None
    few, bits = problem.tokens <= 8, problem.packing.bits
    warp_rows = 96 if problem.tokens <= 16 and problem.packing.table_bytes else 48  # more would spill registers
    for tallest in (768, 192, 32) if few else (192, 96, 32)[problem.repeatable :]:
        waves = ceil_div(problem.blocks(tallest), limits.multiprocessors)
        span = next(n for n in range(16, tallest + 1, 16) if problem.blocks(n) <= waves * limits.multiprocessors)
        tiles = ceil_div(span, 384 // bits) if few else 1
        row_warps = 1 if few or span <= 32 else 2 if span <= 2 * warp_rows else 4
        if problem.repeatable:  # the warps must share out the columns alike
            tiles, row_warps = ceil_div(span, 96), 2
        rows, column_warps = ceil_div(span, 16 * row_warps * tiles) * 16 * row_warps, 8 // row_warps
        for stages, terms in ((4, 128), (3, 128), (3, 64), (2, 64)):
            tiling = Tiling(rows, 64 * column_warps, stages, row_warps, column_warps, stages, tiles=tiles)
            yield _with_terms(replace(tiling, terms=terms), problem)
    if problem.repeatable:
        yield _with_terms(Tiling(16, 256, 1, 1, 4, loader_warps=1, terms=8), problem)
        return
    yield _with_terms(Tiling(32, 128, 2, 2, 2, loader_warps=2, terms=32), problem)
    strips = 2 if problem.packing.format == "int4" else 1
    yield _with_terms(Tiling(16, 64 * strips, 1, 1, strips, loader_warps=1, terms=8), problem)
