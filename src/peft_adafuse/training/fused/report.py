"""Which path a training pass took."""

from dataclasses import dataclass, field
from typing import TypeVar

from ...tuner.report import joined

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingReport:
    """What `last_training_pass` returns.

    Attributes:
        blocks: Whether the blocks ran on our kernels, rather than through the model's own modules.
        experts: Whether only each token's chosen experts were computed, on our kernels.
        graph: Whether the blocks behind the router were replayed from a CUDA graph.
        loss: Whether the loss was computed in chunks, without all logits. It is false for a call without `labels`, and
            under TRL, which has such a loss of its own.
        reason: Why a faster path wasn't taken; `None` if there is none.
    """

    blocks: bool = False
    experts: bool = False
    loss: bool = False
    graph: bool = False
    reason: str | None = None


@dataclass
class Notes:
    """The report of a pass that is under way."""

    blocks: bool = False
    experts: bool = False
    loss: bool = False
    graph: bool = False
    reasons: list[str] = field(default_factory=list)

    def allows(self, objection: str | None) -> bool:
        if objection and objection not in self.reasons:
            self.reasons.append(objection)
        return not objection

    def unless_reason(self, found: T | str) -> T | None:
        """What was `found`; or `None`, if that is the reason why nothing was."""
        if isinstance(found, str):
            self.allows(found)
            return None
        return found

    def report(self) -> TrainingReport:
        return TrainingReport(self.blocks, self.experts, self.loss, self.graph, joined(self.reasons))
