"""One `generate` call: what was asked for, and what ran."""

from dataclasses import dataclass

from ..routing.choice import Choice
from ..tuner.state import State

STRATEGIES = ("auto", "gather", "merge", "merge_inplace", "off")


@dataclass(frozen=True)
class DecodeReport:
    """
    Attributes:
        strategy: `"gather"`, `"merge"`, `"merge_inplace"`, or `"off"` for the stock loop.
        kernels: Whether the SGMM CUDA kernels ran, rather than their PyTorch reference.
        graph: Whether the steps were replayed from a CUDA graph.
        fused: Whether the whole step ran on our kernels, rather than through the model's own modules.
        reason: Why a faster path wasn't taken; `None` if there is none.
    """

    strategy: str
    kernels: bool = False
    graph: bool = False
    fused: bool = False
    reason: str | None = None


@dataclass
class GenerateCall:
    """
    Attributes:
        adapter: `None` while adapters are disabled.
        stock_reason: Why the call has been sent to the stock loop, if it has.
    """

    state: State
    adapter: str | None
    strategy: str
    choice: Choice
    report: DecodeReport | None = None
    stock_reason: str | None = None

    @property
    def merges(self) -> bool:
        return self.strategy in ("merge", "merge_inplace")

    def use_stock_loop(self, reason: str) -> None:
        """A strategy that was asked for by name runs or raises."""
        if self.strategy not in ("auto", "off"):
            raise ValueError(f'`adafuse_strategy="{self.strategy}"` can\'t serve this call: {reason}. Use "auto".')
        self.stock_reason, self.report = reason, DecodeReport("off", reason=reason)
