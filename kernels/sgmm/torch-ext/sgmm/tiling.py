"""How `sgmm_linear` divides its work. docs/kernels.md has the measurements behind the constants."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .driver import Limits
from .operands import ceil_div

MAX_STAGES = 12
MAX_SPLITS = 16


class Problem(NamedTuple):
    """What a launch computes, as far as the compiler needs to know.

    Attributes:
        tokens: Rounded up to a power of two, at most 64.
        base: Whether there are base weights to stream.
        rank: The largest among the layers, rounded up to a multiple of 8.
        width: Slots of the route; 0 without experts.
    """

    bf16: bool
    tokens: int
    inputs: int
    outputs: tuple[int, ...]
    aligned: bool
    base: bool
    norm: bool
    glu: bool
    residual: bool
    bank: str
    experts: int
    rank: int
    width: int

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
    """The macros of csrc/linear.cu that affect speed alone.

    Attributes:
        rows: Rows of W in a stage; a block owns `tiles` times as many.
        row_warps: The base warps form a grid of `row_warps` by `column_warps`.
        blocks_per_sm: With 2, the next kernel's blocks load their first stages while this one's run.
        splits: Jobs along a row of A, each of `split_columns` columns.
        patience: Polls before a block stops waiting for the others; each takes about a microsecond.
    """

    rows: int
    stage_columns: int
    row_warps: int
    column_warps: int
    blocks_per_sm: int
    loader_warps: int = 2
    tiles: int = 1
    stages: int = MAX_STAGES
    splits: int = 1
    split_columns: int = 128
    job_unroll: int = 4
    patience: int = 1 << 15
    prefetch: int = 1

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `Shared` in csrc/linear.cu."""
        tokens, block_rows = problem.tokens, self.tiles * self.rows
        stages = self.stages * (self.rows + tokens + problem.norm) * (self.stage_columns + 32) * 2
        sums = 4 * self.column_warps * tokens * (block_rows + 5)
        base = (max(stages, sums) if self.tiles == 1 else stages + sums) + 16 * self.stages
        size = base * problem.base + 4 * block_rows + 64
        if problem.width:
            hidden = max(4 * tokens * (min(128, problem.in_use * problem.rank) + 8), 2048)
            lists = 12 * problem.experts + 16 * problem.in_use + 8 * tokens * problem.width
            size += 4 * tokens * (block_rows + 8) + hidden + lists
        return size


def choose_tiling(problem: Problem, limits: Limits) -> Tiling:
    return complete(_preferred(problem, limits), problem, limits)


def _preferred(problem: Problem, limits: Limits) -> Tiling:
    if not problem.base:
        return Tiling(32, 128, 1, 4, 2, loader_warps=0)
    if problem.tokens <= 2:
        return Tiling(16, 1024, 1, 4, 1)
    if problem.tokens <= 8:
        return Tiling(32, 512, 2, 4, 1, prefetch=0)
    if problem.tokens <= 16:
        return Tiling(32, 256, 2, 4, 1, loader_warps=4, prefetch=0)
    if problem.blocks(64) > limits.multiprocessors:
        return Tiling(96, 128, 2, 2, 1, loader_warps=4, prefetch=0)
    return Tiling(32, 256, 2, 4, 1, loader_warps=4, prefetch=0)


def complete(tiling: Tiling, problem: Problem, limits: Limits) -> Tiling:
    """Give each multiprocessor one block if registers allow, and as many stages as shared memory does."""
    while tiling.stage_columns >= 2 * problem.inputs and tiling.stage_columns > 128:
        tiling = replace(tiling, stage_columns=tiling.stage_columns // 2)
    most_tiles = 16 if problem.tokens <= 16 else 1
    waves = ceil_div(problem.blocks(most_tiles * tiling.rows), limits.multiprocessors)
    fits = (n for n in range(1, most_tiles + 1) if problem.blocks(n * tiling.rows) <= waves * limits.multiprocessors)
    tiling = replace(tiling, tiles=next(fits))
    while tiling.shared_bytes(problem) > (limits.shared_bytes + 1024) // tiling.blocks_per_sm - 1024:
        if tiling.stages > 2 + (tiling.blocks_per_sm > 1):
            tiling = replace(tiling, stages=tiling.stages - 1)
        elif tiling.blocks_per_sm > 1:
            tiling = replace(tiling, blocks_per_sm=1, stages=MAX_STAGES)
        elif tiling.tiles > 1:
            tiling = replace(tiling, tiles=tiling.tiles - 1, stages=MAX_STAGES)
        else:
            tiling = replace(tiling, stage_columns=64, column_warps=2, rows=16, row_warps=1, loader_warps=1, stages=3)
            break
    if not problem.width:
        return tiling
    row_groups = len(problem.outputs) * problem.in_use * problem.rank // 8
    splits = max(1, min(MAX_SPLITS, job_blocks(tiling, problem, limits) // row_groups))
    split_columns = ceil_div(problem.inputs, splits * 128) * 128
    return replace(tiling, splits=ceil_div(problem.inputs, split_columns), split_columns=split_columns)


def job_blocks(tiling: Tiling, problem: Problem, limits: Limits) -> int:
    """Jobs go to the blocks that start together."""
    return min(problem.blocks(tiling.tiles * tiling.rows), limits.multiprocessors)
