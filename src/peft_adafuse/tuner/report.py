"""Which path a call took."""

from collections.abc import Iterable
from dataclasses import dataclass

from .._compat.threads import PerThread


@dataclass(frozen=True)
class DecodeReport:
    """What `last_decode` returns.

    Attributes:
        strategy: `"gather"`, `"merge"`, `"merge_inplace"`, or `"off"` for the stock loop.
        kernels: Whether the SGMM CUDA kernels ran, rather than their PyTorch reference.
        graph: Whether the steps were replayed from a CUDA graph.
        fused: Whether the whole step ran on our kernels, rather than through the model's own modules.
        reason: Why a faster path wasn't taken; `None` if there is none.
        tokens_per_step: The mean for one sequence. It exceeds 1 when guessed tokens were right.
    """

    strategy: str
    kernels: bool = False
    graph: bool = False
    fused: bool = False
    reason: str | None = None
    tokens_per_step: float = 1.0


class LastCall(PerThread):
    """Holds the report of each thread's last call."""

    def __init__(self) -> None:
        self.report: DecodeReport | None = None


def joined(reasons: Iterable[str]) -> str | None:
    return "; ".join(dict.fromkeys(reasons)) or None
