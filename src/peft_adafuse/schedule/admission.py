"""Gets a request its experts before it joins the steps: at once for an adapter, and in turn for a pool's slots."""

import contextlib
import functools
import queue
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..routing.choice import Choice
from ..tuner.state import Selection, State
from ..turns.pinning import pinned
from .request import Request
from .sequence import Sequence


def selections_of(
    state: State, experts: Any, prompts: list[list[int]], alone: bool = False
) -> list[Choice | Selection]:
    """Check `experts=`, and give each prompt its part. Where the turn router decides, that is its choice."""
    experts, count = pinned(state, experts, prompts, alone), len(prompts)
    if not count and experts is None:
        return []
    if isinstance(experts, Choice):
        experts.check_rows(count)
        return [experts.row(index) for index in range(count)]
    if isinstance(experts, list) and len(experts) != count:
        raise ValueError(f"`experts` has {len(experts)} entries, but there are {count} prompts.")
    if isinstance(experts, list) and any(isinstance(entry, list) for entry in experts):
        raise TypeError("`experts` holds a list in a list. Each prompt takes a name, a dict or None.")
    selections = (
        [state.select(one) for one in experts] if isinstance(experts, list) else [state.select(experts)] * count
    )
    if any(isinstance(selection, Choice) and selection.needs_router for selection in selections):
        state.require_ready_router(state.require_adapter())
    return selections


def loading_order(selections: list[Choice | Selection]) -> list[int]:
    """The indices of `selections`, with equal LoRAs together so that a pool loads each once."""
    first: dict[Hashable, int] = {}
    groups = [0 if isinstance(one, Choice) else first.setdefault(one.identity, len(first)) for one in selections]
    return sorted(range(len(selections)), key=groups.__getitem__)


@dataclass(eq=False)
class _Ticket:
    request: Request
    selection: Choice | Selection


class Admission:
    """Requests whose LoRAs aren't at hand wait here, in order.

    Args:
        wake: With it, a thread fetches LoRAs and awaits slots, so that steps go on meanwhile. It calls `wake` after
            each request. Without it, `arrivals` does that work, as far as there are free slots.

    Attributes:
        requests: Those that wait.
    """

    def __init__(self, state: State, shares: bool, wake: Callable[[], None] | None) -> None:
        self._state, self._shares, self._wake = state, shares, wake
        self.requests: OrderedDict[Request, _Ticket] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, "adafuse-slots")
        self._loaded: queue.SimpleQueue[tuple[_Ticket, Sequence | Exception | None]] = queue.SimpleQueue()
        self._loading = 0  # withdrawn ones too, which may yet get slots

    @property
    def is_busy(self) -> bool:
        return bool(self.requests or self._loading)

    def enter(self, request: Request, selection: Choice | Selection) -> Sequence | Exception | None:
        """Its sequence, or the reason why it has none. `None` if that will come from `arrivals`."""
        if (outcome := self._lease(ticket := _Ticket(request, selection), None)) is None:
            self.requests[request] = ticket
            if self._wake is not None:
                self._loading += 1
                self._thread.submit(self._load, ticket, self._wake)
        return outcome

    def withdraw(self, request: Request) -> None:
        self.requests.pop(request, None)

    def arrivals(self) -> Iterator[tuple[Request, Sequence | Exception]]:
        while self._wake is None and self.requests:
            ticket, one_try = next(iter(self.requests.values())), functools.partial(next, iter([False]), True)
            if (outcome := self._lease(ticket, one_try)) is None:
                return
            yield self.requests.pop(ticket.request).request, outcome
        while not self._loaded.empty():
            ticket, outcome = self._loaded.get()
            self._loading -= 1
            if outcome is not None and self.requests.get(ticket.request) is ticket:
                yield self.requests.pop(ticket.request).request, outcome
            elif isinstance(outcome, Sequence):
                outcome.release()

    def flush(self) -> None:
        """Once all requests are withdrawn, wait until none of them holds a slot."""
        while self._loading:
            self._loading -= 1
            if isinstance(outcome := self._loaded.get()[1], Sequence):
                outcome.release()

    def _load(self, ticket: _Ticket, wake: Callable[[], None]) -> None:
        self._loaded.put((ticket, self._lease(ticket, lambda: self.requests.get(ticket.request) is not ticket)))
        wake()

    def _lease(self, ticket: _Ticket, abandoned: Callable[[], bool] | None) -> Sequence | Exception | None:
        """`None` if it gave up waiting. Without `abandoned` it neither waits nor fetches."""
        request, selection, exits = ticket.request, ticket.selection, contextlib.ExitStack()
        try:
            choice = exits.enter_context(self._state.lease(selection, abandoned, synchronize=False))
        except CancelledError:
            return None
        except Exception as error:
            return error
        identity = selection if isinstance(selection, Choice) else selection.identity
        return Sequence(request, choice, (identity, request.cache_salt) if self._shares else None, exits.close)
