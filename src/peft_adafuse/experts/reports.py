"""What `fit_router` and `evaluate_experts` return. Both print as tables."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from ..routing.display import printable
from .features import Name

MOST_COLUMNS = 12
"""With more experts, a table names each row's few that matter, and has no column for each."""
CONFUSED = 0.5
"""An expert is mistaken for another if that one gets this many of its tokens for each that it gets itself."""


@dataclass(frozen=True, repr=False)
class FitReport:
    """How a router that was fitted on four examples in five routes the fifth. The name `None` stands for no expert.

    Attributes:
        confusion: For each expert, how many of its held-out tokens each expert won.
        written: The experts that wrote their own examples. Their figures say less about real prompts.
        estimated: The experts whose tokens were drawn from a summary, because their examples weren't at hand.
    """

    confusion: dict[Name, Counter[Name]]
    written: Collection[Name] = ()
    estimated: Collection[Name] = ()

    @classmethod
    def of(
        cls,
        winners: Mapping[Name, Tensor],
        names: Sequence[Name],
        written: Collection[Name] = (),
        estimated: Collection[Name] = (),
    ) -> Self:
        """`winners` holds indices into `names`."""
        confusion = {name: Counter(names[index] for index in own.tolist()) for name, own in winners.items()}
        return cls(confusion, written, estimated)

    @property
    def accuracy(self) -> dict[Name, float | None]:
        """The share of its held-out tokens that each expert won; `None` if it had a single example."""
        return {name: won[name] / won.total() if won else None for name, won in self.confusion.items()}

    def problem(self) -> str | None:
        """Names the experts that the router can't tell apart, if there are any."""
        pairs: dict[frozenset[Name], str] = {}
        for name, won in self.confusion.items():
            for rival, count in won.most_common(3):
                if rival != name and count >= CONFUSED * won[name]:
                    pairs.setdefault(frozenset((name, rival)), f"{_quoted(name)} from {_quoted(rival)}")
        if not pairs:
            return None
        shown = ", ".join(list(pairs.values())[:5]) + (f" and {len(pairs) - 5} more pairs" if len(pairs) > 5 else "")
        return f"The router can't tell {shown}. Give it more or clearer examples, or pin these with `experts=`."

    def __repr__(self) -> str:
        if not self.confusion:
            return "A single expert needs no router."
        names, wide = list(self.confusion), len(self.confusion) > MOST_COLUMNS
        rows = [["Examples of", "Tokens", "Accuracy", *(["Most won by"] if wide else map(_label, names))]]
        for (name, won), accuracy in zip(self.confusion.items(), self.accuracy.values(), strict=True):
            shares = {rival: count / won.total() for rival, count in won.items()}
            cells = [_largest(shares)] if wide else [_percent(shares.get(rival, 0) if won else None) for rival in names]
            mark = " *" * (name in self.written) + " ~" * (name in self.estimated)
            rows.append([_label(name) + mark, str(won.total()), _percent(accuracy), *cells])
        notes = ["* On text that it wrote itself."] * bool(self.written)
        notes += ["~ Estimated from a summary of its examples."] * bool(self.estimated)
        notes += filter(None, [self.problem()])
        return "\n".join(["Held-out tokens, by the expert that won them:", _table(rows), *notes])


class Scores(NamedTuple):
    """For one set of examples. A loss is the mean over the scored tokens, in nats.

    Attributes:
        routed: The loss under the router; `None` if that isn't fitted.
        pinned: The loss under each expert alone.
        base: The loss of the bare base model.
        routing: The share of the set's tokens that each expert won, with `None` for no expert.
    """

    routed: float | None
    pinned: dict[str, float]
    base: float
    routing: dict[Name, float]


class Evaluation(dict[Name, Scores]):
    """The `Scores` of each set of examples."""

    def __repr__(self) -> str:
        experts = list(next(iter(self.values())).pinned) if self else []
        wide = len(experts) > MOST_COLUMNS
        rows = [
            ["Examples", "Routed", "Base", *(["Best pinned"] if wide else map(_label, experts)), "Tokens routed to"]
        ]
        for name, scores in self.items():
            losses = {expert: f"{loss:.3f}" for expert, loss in scores.pinned.items()}
            best = min(experts, key=scores.pinned.__getitem__)
            pinned = [f"{_label(best)} {losses[best]}"] if wide else losses.values()
            routed = "-" if scores.routed is None else f"{scores.routed:.3f}"
            rows.append([_label(name), routed, f"{scores.base:.3f}", *pinned, _largest(scores.routing)])
        return "\n".join(["Loss per token: routed, on the bare base, and with each expert pinned:", _table(rows)])


def _label(name: Name) -> str:
    return "(none)" if name is None else printable(str(name))


def _quoted(name: Name) -> str:
    return "no expert" if name is None else repr(name)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _largest(shares: Mapping[Name, float]) -> str:
    ordered = sorted(shares, key=shares.__getitem__, reverse=True)[:3]
    return ", ".join(f"{_label(name)} {shares[name]:.0%}" for name in ordered if shares[name] >= 0.005) or "-"


def _table(rows: Iterable[list[str]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
