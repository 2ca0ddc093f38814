"""How large a step's trees of guesses can be, and the pages that they take."""

from typing import NamedTuple

from ..memory.pages import Pages
from ..memory.sliding import SlidingPages
from ..sequence import Sequence
from .guesser import most_nodes


class TreeRoom(NamedTuple):
    """A tree takes only free pages. It stays short of `rotary_limit`, where the host must see each token."""

    pages: Pages
    sliding: SlidingPages | None
    step_tokens: int
    rotary_limit: int | None

    def size_for(self, sequences: list[Sequence]) -> int:
        """Of each one's tree; 0 unless all are writing their answers, and have room for a root."""
        writing = [one for one in sequences if one.written and len(one.tokens) + one.pending - one.cached == 1]
        wishes = [one.guesser.wanted for one in writing if one.guesser is not None]
        size = min(most_nodes(len(wishes)), max(wishes)) if wishes and len(wishes) == len(sequences) else 0
        while size and not self._fits(sequences, size):
            size //= 2
        return size

    def reserve(self, sequence: Sequence, size: int) -> None:
        end, pages = _end_of_tree(sequence, size), self.pages
        sequence.pages.extend(pages.take() for _ in range(pages.needed_for(end) - len(sequence.pages)))
        if self.sliding is not None:
            self.sliding.grow(sequence.window, end)

    def _fits(self, sequences: list[Sequence], size: int) -> bool:
        if size * len(sequences) > self.step_tokens:
            return False
        if self.rotary_limit and any(not one.long and _end_of_tree(one, size) > self.rotary_limit for one in sequences):
            return False
        ends = [self.pages.needed_for(_end_of_tree(one, size)) for one in sequences]
        lists = [(self.pages, [one.pages for one in sequences])]
        lists += [] if self.sliding is None else [(self.sliding.pages, [one.window.pages for one in sequences])]
        return all(
            sum(max(0, end - len(own)) for end, own in zip(ends, held, strict=True)) <= source.available
            for source, held in lists
        )


def _end_of_tree(sequence: Sequence, size: int) -> int:
    """At the most, since every guess in flight may prove right."""
    in_flight = sequence.guesser.size - 1 if sequence.pending and sequence.guesser and sequence.guesser.size else 0
    return sequence.cached + in_flight + size
