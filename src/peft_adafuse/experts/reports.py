"""What `fit_router` and `evaluate_experts` return. Both count requests, and print as tables."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..routing.display import printable

Name = str | None
"""An expert's name, or `None` for no expert."""
Confusion = dict[Name, Counter[Name]]

UNDER_SYSTEM, AFTER_ANOTHER = "Under a system prompt", "After another's turn"
MOST_ROWS = MOST_COLUMNS = 12
"""With more experts, a table shows the few that matter."""
CONFUSED = 0.5
"""An expert is mistaken for another if that one gets this many of its requests for each that it gets itself."""


@dataclass(frozen=True, repr=False)
class FitReport:
    """Where `generate` sends one example in five, under a router that was fitted on the other four.

    The name `None` stands for the bare base. By token, a request counts for the expert that writes most of its answer.

    Attributes:
        confusion: For each expert, how many of its held-out requests went to each expert.
        settings: The same for those requests in other surroundings, by their description.
        written: The experts that wrote their own examples. Their figures say little about real prompts.
    """

    confusion: Confusion
    settings: dict[str, Confusion] = field(default_factory=dict)
    written: Collection[Name] = ()
    route_by: str = "turn"

    @property
    def accuracy(self) -> dict[Name, float | None]:
        """The share of its held-out requests that each expert got; `None` if it had a single example."""
        return {name: _share(won[name], won) for name, won in self.confusion.items()}

    @property
    def abstentions(self) -> dict[Name, float | None]:
        """The share of them that went to the bare base."""
        return {name: _share(won[None], won) for name, won in self.confusion.items()}

    def problem(self) -> str | None:
        """Names the experts that the router can't tell apart, if there are any."""
        pairs: dict[frozenset[Name], str] = {}
        for name, won in self.confusion.items():
            for rival, count in won.most_common(3):
                if rival != name and count >= max(CONFUSED * won[name], min(2, won.total())):
                    pairs.setdefault(frozenset((name, rival)), f"{_quoted(name)} from {_quoted(rival)}")
        if not pairs:
            return None
        shown = ", ".join(list(pairs.values())[:5]) + (f" and {len(pairs) - 5} more pairs" if len(pairs) > 5 else "")
        return f"The router can't tell {shown}. Give it more or clearer examples, or pin these with `experts=`."

    def __repr__(self) -> str:
        if not self.confusion:
            return "A single expert needs no router."
        names, notes = _worst(self.accuracy)
        rows = [["Examples of", "Requests", "Right", *self.settings, "To the base", "Mistaken for"]]
        for name in names:
            rivals = _rivals(name, _shares(self.confusion[name]))
            rows.append([_label(name) + " *" * (name in self.written), *self._cells([name]), rivals])
        rows += [["All", *self._cells(self.confusion), ""]] * (len(self.confusion) > 1)
        notes += ["* On text that it wrote itself."] * any(name in self.written for name in names)
        notes += filter(None, [self.problem()])
        return "\n".join([f"Held-out requests, routed by {self.route_by}:", _table(rows), *notes])

    def _cells(self, names: Collection[Name]) -> list[str]:
        def right(confusion: Confusion) -> str:
            return _percent(_share(sum(confusion[name][name] for name in names), joined(confusion)))

        def joined(confusion: Confusion) -> Counter[Name]:
            return sum((confusion[name] for name in names), Counter())

        won = joined(self.confusion)
        shares = map(right, (self.confusion, *self.settings.values()))
        return [str(won.total()), *shares, _percent(_share(won[None], won))]


class Scores(NamedTuple):
    """For one set of examples. A loss is the mean over the scored tokens, in nats.

    Attributes:
        routed: The loss under the experts that `generate` would use; `None` if the router isn't fitted.
        pinned: The loss under each expert alone.
        base: The loss of the bare base model.
        routing: The share of the set's requests that each expert gets, with `None` for the bare base.
    """

    routed: float | None
    pinned: dict[str, float]
    base: float
    routing: dict[Name, float]


class Evaluation(dict[Name, Scores]):
    """The `Scores` of each set of examples."""

    @property
    def accuracy(self) -> dict[Name, float | None]:
        """For each set that is named after an expert, or `None`: the share of its requests that go there."""
        return {
            name: own.routing.get(name, 0.0) if own.routing and (name is None or name in own.pinned) else None
            for name, own in self.items()
        }

    def __repr__(self) -> str:
        experts, accuracy = list(next(iter(self.values())).pinned) if self else [], self.accuracy
        wide, (names, notes) = len(experts) > MOST_COLUMNS, _worst(accuracy)
        losses = ["Routed", "Base", *(["Best pinned"] if wide else map(_label, experts))]
        rows = [["Examples", *losses, "Right", "To the base", "To others"]]
        for name, scores in ((name, self[name]) for name in names):
            best = min(experts, key=scores.pinned.__getitem__)
            pinned = (
                [f"{_label(best)} {scores.pinned[best]:.3f}"] if wide else map("{:.3f}".format, scores.pinned.values())
            )
            routed = "-" if scores.routed is None else f"{scores.routed:.3f}"
            shares = accuracy[name], scores.routing.get(None, 0.0) if scores.routing else None
            cells = [*map(_percent, shares), _rivals(name, scores.routing)]
            rows.append([_label(name), routed, f"{scores.base:.3f}", *pinned, *cells])
        if len(known := [share for share in accuracy.values() if share is not None]) > MOST_ROWS:
            notes.append(f"On average, {sum(known) / len(known):.0%} of a set's requests go to its expert.")
        title = "Loss per token: routed, on the bare base, and with each expert pinned. Then, where the requests go:"
        return "\n".join([title, _table(rows), *notes])


def _worst(accuracy: Mapping[Name, float | None]) -> tuple[list[Name], list[str]]:
    """The rows to show, and a note if those aren't all. Rows that have no accuracy are never the best."""
    if len(accuracy) <= MOST_ROWS:
        return list(accuracy), []
    names = sorted(accuracy, key=lambda name: accuracy[name] or 0.0)[:MOST_ROWS]
    return names, [f"These are the {MOST_ROWS} of {len(accuracy)} that are routed worst."]


def _share(count: int, won: Counter[Name]) -> float | None:
    return count / won.total() if won.total() else None


def _shares(won: Counter[Name]) -> dict[Name, float]:
    return {name: count / won.total() for name, count in won.items()}


def _rivals(own: Name, shares: Mapping[Name, float]) -> str:
    ordered = sorted(shares.keys() - {own, None}, key=lambda name: (-shares[name], name))[:3]
    return ", ".join(f"{_label(name)} {shares[name]:.0%}" for name in ordered if shares[name] >= 0.005) or "-"


def _label(name: Name) -> str:
    return "(none)" if name is None else printable(str(name))


def _quoted(name: Name) -> str:
    return "no expert" if name is None else repr(name)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _table(rows: Iterable[list[str]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
