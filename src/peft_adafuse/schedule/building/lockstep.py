"""Builds the steps of sequences that pick their tokens together, as the rows of a `generate` call do."""

from array import array
from collections.abc import Callable, Mapping

from ...engine.cache import Copies
from ..memory.pages import Pages
from ..memory.sliding import SlidingPages
from ..sequence import Portion, Sequence
from .builder import StepBuilder

UNLIMITED = 1 << 30
CHUNK_TOKENS = 8192
"""The most tokens of a step, unless there are more sequences. In chunks of 2,048, a long prompt takes 4 to 8% more."""


class LockstepBuilder(StepBuilder):
    """No sequence waits or is set aside. Pages never run out: their owner makes the cache as large as those in use.

    Args:
        window: How much the layers with a sliding window keep; `None` if there are none.
        copy: Copies within the cache.

    Attributes:
        followers: Those that don't read their prompt, each with the sequence that reads the same one.
    """

    def __init__(
        self, count: int, page_size: int, window: int | None = None, copy: Callable[[Copies], None] | None = None
    ) -> None:
        sliding = None if window is None else SlidingPages(Pages(UNLIMITED, page_size), window)
        super().__init__(Pages(UNLIMITED, page_size), max(CHUNK_TOKENS, count), count, sliding)
        self.followers: dict[Sequence, Sequence] = {}
        self._copy = copy

    @property
    def unread(self) -> int:
        """The known tokens that steps have yet to read."""
        return sum(max(0, len(one.tokens) - one.cached) for one in self.running if one not in self.followers)

    def add(self, sequence: Sequence) -> None:
        """It runs at once. Its first `cached` tokens get pages too, which the caller fills."""
        self.waiting.add(sequence)
        self._start(sequence)
        if sequence not in self.followers:
            sequence.pages.extend(self.pages.take() for _ in range(self.pages.needed_for(len(sequence.tokens))))
            if self.sliding is not None:
                sequence.window = self.sliding.after(sequence.cached)

    def build(self) -> list[Portion]:
        """Each prompt's last token is held back until one step can have them all."""
        if self.unread > (len(self.running) - len(self.followers) if self.followers else self.step_tokens):
            return self._chunks()
        self.branch(self.followers)
        self.followers = {}
        if size := self._tree_size():
            return self._trees(size)
        self._make_room()
        return [self._advance(one, self.step_tokens, 1) for one in self.running if one.is_active]

    def branch(self, parents: Mapping[Sequence, Sequence]) -> None:
        """Each sequence goes on from what its parent has cached. They share the full pages, and the rest is copied."""
        copies, sliding = Copies([], [], []), self.sliding
        forks = [(child, self._fork(parent, child, copies)) for child, parent in parents.items() if child is not parent]
        for child, (cached, pages, sliding_pages, dropped) in forks:  # in place, since steps refer to the lists
            self._release(child)
            child.cached, child.pages[:] = cached, pages
            if sliding is not None:
                child.window.pages[:], child.window.dropped = sliding_pages, dropped
        if forks and self._copy is not None:
            self._copy(copies)

    def _chunks(self) -> list[Portion]:
        parts, room = [], self.step_tokens
        for one in self.running:
            if one not in self.followers and (count := min(room, len(one.tokens) - 1 - one.cached)):
                if self.sliding is not None:
                    self.sliding.trim(one.window, one.cached)
                parts.append(self._advance(one, count, 0))
                room -= count
        return parts

    def _fork(self, parent: Sequence, child: Sequence, copies: Copies) -> tuple[int, array, array, int]:
        full, rest = divmod(parent.cached, self.pages.size)

        def fork(source: Pages, held: array, first: int, pairs: list[tuple[int, int]]) -> array:
            source.share(held[first:full])
            pairs += [(held[full], source.take())] if rest else []
            return held[:full] + array("i", [pairs[-1][1]] if rest else [])

        copies.states.append((parent.state, child.state))
        pages, window = fork(self.pages, parent.pages, 0, copies.pages), parent.window
        if self.sliding is None:
            return parent.cached, pages, array("i"), 0
        return (
            parent.cached,
            pages,
            fork(self.sliding.pages, window.pages, window.dropped, copies.sliding_pages),
            window.dropped,
        )
