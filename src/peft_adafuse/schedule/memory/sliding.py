"""The pages of the layers with a sliding window. A sequence gives each back as soon as its window has passed it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...engine.step import SPARE_PAGE
from .pages import Pages, PrefixKey


@dataclass
class Window:
    """One sequence's sliding pages. The first `dropped` have been given back, and the spare page stands for them."""

    pages: array = field(default_factory=lambda: array("i"))
    dropped: int = 0


class SlidingPages:
    """Pages that are taken token by token. `window` is the longest among the layers."""

    def __init__(self, pages: Pages, window: int) -> None:
        self.pages, self._window = pages, window

    def least(self, tokens: int) -> int:
        """The pages that a sequence of so many tokens needs at once."""
        return min(self.pages.needed_for(tokens), self.pages.needed_for(self._window) + 1)

    def find(self, keys: Sequence[PrefixKey]) -> Window:
        """The longest start of `keys` whose last window is held. Its pages aren't shared yet."""
        held = [(self.pages.find([key]) or [SPARE_PAGE])[0] for key in keys]
        length = unbroken = 0
        for index, page in enumerate(held, 1):
            unbroken = 0 if page == SPARE_PAGE else unbroken + 1
            length = index if index - unbroken <= self._first_needed(index * self.pages.size) else length
        dropped = self._first_needed(length * self.pages.size)
        return Window(array("i", [SPARE_PAGE] * dropped + held[dropped:length]), dropped)

    def after(self, cached: int) -> Window:
        """New pages for what the token after the first `cached` sees."""
        dropped = self._first_needed(cached)
        self.grow(window := Window(array("i", [SPARE_PAGE] * dropped), dropped), cached)
        return window

    def room(self, window: Window, spared: int) -> int:
        """How long the sequence can grow, if `spared` pages are left for others."""
        return (len(window.pages) + max(0, self.pages.available - spared)) * self.pages.size

    def grow(self, window: Window, tokens: int) -> None:
        window.pages.extend(self.pages.take() for _ in range(self.pages.needed_for(tokens) - len(window.pages)))

    def trim(self, window: Window, cached: int) -> None:
        """Give back what the token after the first `cached` doesn't see."""
        for index in range(window.dropped, self._first_needed(cached)):
            self.pages.release([window.pages[index]])
            window.pages[index], window.dropped = SPARE_PAGE, index + 1

    def _first_needed(self, cached: int) -> int:
        return max(0, cached + 1 - self._window) // self.pages.size
