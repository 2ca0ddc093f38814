"""Which LoRA is in which slot, and who is using it."""

import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..routing.choice import Choice
from ..routing.turn_fit import TurnFit
from .catalogue import Catalogue, Entry
from .slots import PackedLora, Slots

POLL_SECONDS = 0.05
NO_ROUTER = (
    "Every row needs `experts=`: a name, a mix, or `{}` for the base model. A pool has no router until `fit_router` or "
    "`load_router`, and then only for `generate` and `generate_batch` on token ids."
)


@dataclass(frozen=True)
class PoolSelection:
    """A checked `experts=`, whose indices are keys of `entries` until a lease turns them into slots."""

    choice: Choice
    entries: dict[int, Entry]

    @property
    def identity(self) -> tuple[Hashable, ...]:
        return tuple(frozenset((self.entries[i], weight) for i, weight in mix or ()) for mix in self.choice.mixes)


class Residency:
    """Lends a pool's slots to calls, and evicts the least recently used LoRA when it needs one."""

    def __init__(self, slots: Slots, catalogue: Catalogue, count: int) -> None:
        self._slots, self.catalogue, self._count = slots, catalogue, count
        self._changed = threading.Condition()
        self._resident: OrderedDict[Entry, int] = OrderedDict()  # the least recently used first
        self._users: Counter[Entry] = Counter()
        self._line: deque[object] = deque()
        self._stats = {"hits": 0, "loads": 0, "evictions": 0}
        self.turn_fit: TurnFit | None = None
        self.teaching = threading.Lock()

    def stats(self) -> dict[str, int]:
        with self._changed:
            return dict(self._stats)

    def select(self, experts: Any) -> PoolSelection:
        if any(entry is None for entry in (experts if isinstance(experts, list) else [experts])):
            raise ValueError(NO_ROUTER)
        choice, entries = self.catalogue.choose(experts)
        if len(choice.used) > self._count:
            raise ValueError(
                f"The call needs {len(choice.used)} LoRAs at once, and `max_resident` is {self._count}. Raise it, or "
                "split the call; `generate_batch` queues requests by itself."
            )
        return PoolSelection(choice, entries)

    def revision_for(self, choice: Choice) -> int:
        """The first `State.revision` whose steps can serve the slots of a lease."""
        return max(map(self._slots.revision_for, choice.used), default=0)

    @contextmanager
    def lease(
        self, selection: PoolSelection, abandoned: Callable[[], bool] | None, synchronize: bool
    ) -> Iterator[Choice]:
        """Keep the selection's LoRAs in their slots, waiting for room if need be. Yields the choice of slots.

        Args:
            abandoned: Ends the wait with a `CancelledError`. With `None` there is no wait: the LoRAs must be at hand.
            synchronize: Whether the caller needs the results of work that may still be on the device at the end.
        """
        entries = list(selection.entries.values())
        if abandoned is None:
            self._claim_at_once(entries)
        else:
            self._wait_and_claim(entries, abandoned)
        try:
            slots = {index: self._resident[entry] for index, entry in selection.entries.items()}
            mixes = tuple(tuple((slots[i], weight) for i, weight in mix or ()) for mix in selection.choice.mixes)
            yield replace(selection.choice, mixes=mixes, num_experts=self._count)
        finally:
            if synchronize:
                self._slots.synchronize()
            with self._changed:
                self._users -= Counter(entries)
                for entry in entries:
                    self._resident.move_to_end(entry)
                self._changed.notify_all()

    def _claim_at_once(self, entries: list[Entry]) -> None:
        """It looks at the line without the lock, which a caller in the line holds while it writes to a slot."""
        if entries and (self._line or not self._claim(entries, {}, lambda: True)):
            raise CancelledError

    def _wait_and_claim(self, entries: list[Entry], abandoned: Callable[[], bool]) -> None:
        copies: dict[Entry, PackedLora] = {}
        while not abandoned():  # a broken LoRA raises here, before it has evicted another
            copies |= {e: self.catalogue.fetch(e) for e in entries if e not in self._resident and e not in copies}
            if self._claim(entries, copies, abandoned):
                return
        raise CancelledError

    def _claim(self, entries: list[Entry], copies: dict[Entry, PackedLora], abandoned: Callable[[], bool]) -> bool:
        """All slots or none, so that no two callers wait for each other; and in turn, so that none waits for ever."""
        with self._changed:
            self._line.append(turn := object())
            try:
                while self._line[0] is not turn or len({*self._users, *entries}) > self._count:
                    if abandoned():
                        return False
                    self._slots.state.guard.refuse_in_pause()
                    self._changed.wait(POLL_SECONDS)
                missing = [entry for entry in entries if entry not in self._resident]
                if not all(entry in copies for entry in missing):  # evicted during the wait
                    return False
                for entry in missing:
                    self._slots.write(slot := self._vacate(entries), copies[entry])
                    self._resident[entry] = slot
                    self._stats["loads"] += 1
                self._stats["hits"] += len(entries) - len(missing)
                self._users.update(entries)
                self._slots.apply_edits_of(self._resident[entry] for entry in self._users)
                return True
            finally:
                self._line.remove(turn)
                self._changed.notify_all()

    def _vacate(self, wanted: list[Entry]) -> int:
        if len(self._resident) < self._count:
            return min(set(range(self._count)) - set(self._resident.values()))
        idle = [entry for entry in self._resident if entry not in self._users and entry not in wanted]
        self._stats["evictions"] += 1
        return self._resident.pop(next((entry for entry in idle if entry.replaced), idle[0]))
