"""How `sgmm_linear` divides its work. docs/kernels.md has the measurements behind the constants."""

from dataclasses import dataclass, replace

from .driver import Limits
from .operands import ceil_div

_STATIC_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Tiling:
    """The macros of csrc/linear.cu that affect speed alone.

    Attributes:
        rows: Output rows of a block.
        stage_columns: Columns of W that a block stages at a time.
        row_warps: The base warps form a grid of `row_warps` by `column_warps`.
        trigger_step: The step at which the next kernel may start; -1 for at once.
        job_ranks: Rows of A in a job.
        job_pairs: Tokens that a job multiplies at a time.
        patience: Polls before a block stops waiting for the others; each takes about half a microsecond.
    """

    rows: int
    stage_columns: int
    stages: int
    row_warps: int
    column_warps: int
    blocks_per_sm: int
    expert_warps: int = 4
    trigger_step: int = -1
    job_ranks: int = 1
    job_pairs: int = 4
    job_unroll: int = 2
    expand_unroll: int = 8
    patience: int = 1 << 15

    def shared_bytes(self, tokens: int, base: bool, experts: bool) -> int:
        """The size of `Shared` in csrc/linear.cu, with room for a norm's gain."""
        delta = 4 * self.rows * (tokens if experts else 1)
        stages = self.stages * (self.rows + tokens + 1) * (self.stage_columns + 32) * 2
        sums = 4 * self.column_warps * tokens * (self.rows + 5)
        return delta + (max(stages, sums) if base else 0)


def choose_tiling(tokens: int, rows: int, jobs: int, base: bool, limits: Limits) -> Tiling:
    """
    Args:
        tokens: A power of two, at most 64.
        rows: Output rows of all layers together.
        jobs: Rows of A that the launch may read.
        base: Whether there are base weights to stream.
    """
    if not base:
        return Tiling(32, 128, 2, 1, 4, 2, job_unroll=4 if tokens <= 4 else 2)
    if tokens <= 4:
        tiling = Tiling(16, 512, 3, 1, 4, 3)
    elif tokens <= 16:
        tiling = Tiling(32, 256, 3, 1, 4, 2)
    elif ceil_div(rows, 64) > limits.multiprocessors:
        tiling = Tiling(64, 128, 4, 2, 4, 1, expand_unroll=16)
    else:
        tiling = Tiling(32, 256, 4, 1, 8, 1, expand_unroll=16)
    if tokens > 4 and jobs > limits.multiprocessors * tiling.blocks_per_sm:
        tiling = replace(tiling, job_ranks=2)
    return _fit(tiling, tokens, limits)


def _fit(tiling: Tiling, tokens: int, limits: Limits) -> Tiling:
    """Shrink a tiling for a GPU with less shared memory than the H100 it was tuned on."""
    while True:
        needed = tiling.shared_bytes(tokens, True, True) + _STATIC_SHARED_BYTES
        if fitting := (limits.shared_bytes + 1024) // (needed + 1024):
            return replace(tiling, blocks_per_sm=min(tiling.blocks_per_sm, fitting))
        if tiling.stages > 2:
            tiling = replace(tiling, stages=tiling.stages - 1)
        else:
            tiling = replace(tiling, stage_columns=tiling.stage_columns // 2, column_warps=tiling.column_warps // 2)
