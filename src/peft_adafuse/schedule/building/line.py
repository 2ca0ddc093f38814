"""Whose turn it is. No method takes longer when more sequences wait."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from ..sequence import Sequence


class Line:
    """The waiting sequences. The group with the fewest running goes first, and otherwise whoever came first."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, OrderedDict[Sequence, None]] = {}
        self._running: dict[Hashable, dict[Sequence, None]] = {}
        self._unserved: OrderedDict[Hashable, None] = OrderedDict()  # the groups that wait with none running
        self._served: dict[Hashable, None] = {}  # those that wait with some running
        self._crowds: dict[Hashable, None] = {}  # those with several running

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for group in (*self._served, *self._unserved) for sequence in self._waiting[group])

    def first(self) -> Sequence | None:
        if not self._waiting:
            return None
        group = next(iter(self._unserved)) if self._unserved else min(self._served, key=self._count)
        return next(iter(self._waiting[group]))

    def surplus(self, rival: Sequence | None = None) -> Sequence | None:
        """The newest of the largest running group, if that has two more running than the group of `rival`."""
        if not self._crowds:
            return None
        group, least = max(self._crowds, key=self._count), 0 if rival is None else self._count(rival.group)
        return next(reversed(self._running[group])) if self._count(group) >= least + 2 else None

    def add(self, sequence: Sequence, ahead: bool = False) -> None:
        own = self._waiting.setdefault(sequence.group, OrderedDict())
        own[sequence] = None
        own.move_to_end(sequence, last=not ahead)
        self._file(sequence.group, ahead)

    def remove(self, sequence: Sequence) -> None:
        del self._waiting[sequence.group][sequence]
        self._file(sequence.group)

    def start(self, sequence: Sequence) -> None:
        self._running.setdefault(sequence.group, {})[sequence] = None
        self.remove(sequence)

    def stop(self, sequence: Sequence) -> None:
        """A group that has had its turn doesn't queue again for its other sequences."""
        del self._running[sequence.group][sequence]
        self._file(sequence.group, ahead=True)

    def _count(self, group: Hashable) -> int:
        return len(self._running.get(group, ()))

    def _file(self, group: Hashable, ahead: bool = False) -> None:
        waits, runs = bool(self._waiting.get(group)), self._count(group)
        if not waits:
            self._waiting.pop(group, None)
        if not runs:
            self._running.pop(group, None)
        tables = self._unserved, self._served, self._crowds
        for table, belongs in zip(tables, (waits and not runs, waits and runs, runs > 1), strict=True):
            table.setdefault(group, None) if belongs else table.pop(group, None)
        if ahead and group in self._unserved:
            self._unserved.move_to_end(group, last=False)
