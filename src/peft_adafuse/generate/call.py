"""One `generate` call: what was asked for, and what ran."""

from dataclasses import dataclass

from ..engine.inspection import Inspection
from ..routing.choice import Choice
from ..tuner.report import DecodeReport
from ..tuner.state import State

STRATEGIES = ("auto", "gather", "merge", "merge_inplace", "off")


@dataclass
class GenerateCall:
    """A checked call, on its way from the hook to the loop.

    Attributes:
        adapter: `None` while adapters are disabled.
        speculates: Whether it has `adafuse_speculate=True`; `repeatable` is the same for `adafuse_repeatable`.
        stock_reason: Why the call has been sent to the stock loop, if it has.
    """

    state: State
    inspection: Inspection
    adapter: str | None
    strategy: str
    choice: Choice
    speculates: bool = False
    repeatable: bool = False
    report: DecodeReport | None = None
    stock_reason: str | None = None

    @property
    def merges(self) -> bool:
        return self.strategy in ("merge", "merge_inplace")

    def use_stock_loop(self, reason: str) -> None:
        """A strategy that was asked for by name runs or raises."""
        if self.strategy not in ("auto", "off"):
            raise ValueError(f'`adafuse_strategy="{self.strategy}"` can\'t serve this call: {reason}. Use "auto".')
        if self.speculates:
            raise ValueError(f"`adafuse_speculate=True` can't serve this call: {reason}.")
        self.stock_reason, self.report = reason, DecodeReport("off", reason=reason)

    def require_alone(self, rows: int, reason: str) -> None:
        """For work whose results depend on the rows that it is done with."""
        if self.repeatable and rows > 1:
            raise ValueError(
                f"`adafuse_repeatable=True` can't serve {rows} rows together: {reason}. Pass one at a time, or use "
                "`generate_batch`."
            )


def require_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"`{name}` must be True or False; got {value!r}.")
