"""The recurrent states of sequences, and those that are kept so that a prefix can be reused."""

from collections.abc import Callable
from collections.abc import Sequence as Listing

from ...engine.cache import Copies
from .pages import Pages, PrefixKey

LEAST_KEPT = 512
"""Tokens since the last state that was kept. Keeping one ends a chunk, and that step takes as long as reading these."""
TURN_TAIL = 16
"""A template's last tokens, which open the answer, often differ once that turn is history."""


class States(Pages):
    """A state that no sequence uses may hold what a prefix left, until it is needed.

    A page serves every prefix that holds it, but a state only the one that ends with it. So they are kept where a later
    prompt is likely to branch off: at a prompt's end, and where a prompt left the pages that it had in common.

    Args:
        size: Of a page of keys and values.
        copy: Copies within the cache. Without it, no state is kept.
    """

    def __init__(self, count: int, size: int, copy: Callable[[Copies], None] | None = None) -> None:
        super().__init__(count, size)
        self._copy = copy

    def reusable(self, keys: Listing[PrefixKey]) -> int:
        """How many of the pages of `keys` a sequence can start after."""
        held = (count for count in range(len(keys), 0, -1) if self.find(keys[count - 1 : count]))
        return len(keys) if self._copy is None else next(held, 0)

    def stops(self, cached: int, common: int, prompt: int) -> tuple[int, ...]:
        """The lengths at which to keep the state of a sequence that starts after `cached` tokens."""
        stops = [cached]
        for stop in (common, (prompt - TURN_TAIL) // self.size * self.size) if self._copy else ():
            stops += [stop] * (stop - stops[-1] >= LEAST_KEPT)
        return tuple(stops[1:])

    def resume(self, key: PrefixKey | None) -> int:
        """A state for one sequence, which goes on from the prefix that `key` ends."""
        self.share(kept := self.find([key] if key else []))
        self.release(kept)  # it is now the last to be given up
        state = self.take()
        if kept and kept != [state] and self._copy is not None:
            self._copy(Copies([], [], [(kept[0], state)]))
        return state

    def keep(self, state: int, key: PrefixKey) -> None:
        if self.available and not self.find([key]) and self._copy is not None:
            self._copy(Copies([], [], [(state, copy := self.take())]))
            self.publish(copy, key)
            self.release([copy])
