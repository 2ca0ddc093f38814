"""Gets a request its experts before the scheduler sees it: at once for an adapter, and in turn for a pool's slots."""

import contextlib
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from ..routing.choice import Choice
from ..tuner.state import Selection, State
from ..turns.pinning import pinned
from .request import Request
from .scheduler import Sequence


def selections_of(state: State, experts: Any, prompts: list[list[int]]) -> list[Choice | Selection]:
    """Check `experts=`, and give each prompt its part. Where the turn router decides, that is its choice."""
    experts, count = pinned(state, experts, prompts), len(prompts)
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


class Admission:
    """Has a thread of its own, so that steps go on while a LoRA is fetched or a slot awaited.

    Args:
        arrive: Hears of each request once, on any thread: with its sequence, or with the reason why it has none.
    """

    def __init__(self, state: State, shares: bool, arrive: Callable[[Request, Sequence | Exception], None]) -> None:
        self._state, self._shares, self._arrive = state, shares, arrive
        self._thread = ThreadPoolExecutor(1, "adafuse-slots")

    def enter(self, request: Request, selection: Choice | Selection, abandoned: Callable[[], bool]) -> None:
        if not self._lease(request, selection, None):
            self._thread.submit(self._lease, request, selection, abandoned)

    def flush(self) -> None:
        """Wait until every request so far has arrived."""
        self._thread.submit(lambda: None).result()

    def _lease(self, request: Request, selection: Choice | Selection, abandoned: Callable[[], bool] | None) -> bool:
        """Without `abandoned` it doesn't wait, and says whether that was enough."""
        exits = contextlib.ExitStack()
        try:
            choice = exits.enter_context(self._state.lease(selection, abandoned, synchronize=False))
        except Exception as error:
            if abandoned is None and isinstance(error, CancelledError):
                return False
            self._arrive(request, error)
            return True
        identity = selection if isinstance(selection, Choice) else selection.identity
        origin = (identity, request.cache_salt) if self._shares else None
        self._arrive(request, Sequence(request, choice, origin, exits.close))
        return True
