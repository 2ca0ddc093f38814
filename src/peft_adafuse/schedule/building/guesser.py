"""How many guesses a sequence's steps check. The trees themselves grow on the device."""

import secrets
from array import array
from collections.abc import Hashable, Iterable

from ...sampling.trees import GuessedText, Successors

MOST_GUESSES, MOST_GUESSING = 15, 8
"""For a lone sequence; and the sequences of a step with guesses."""
_LEAST_RATES = {64: 0.18, 8: 0.11, 4: 0.07}
"""For trees of up to so many nodes. Of a step of a 7B model, 4 cost about 6% more, 8 cost 9%, and 16 cost 15%."""
_FIRST_RATE, _FIRST_WEIGHT, _MOST_WEIGHT = 0.35, 4, 32


class Guesser:
    """Belongs to one sequence.

    Args:
        origin: Only sequences with an equal one learn from each other. With `None` it learns from itself alone.
        most: Guesses in a step.

    Attributes:
        size: Of its tree in its last step; 0 if that had none, so that the device doesn't have its text.
    """

    def __init__(self, text: Iterable[int], origin: Hashable, most: int = MOST_GUESSES) -> None:
        self._text, self._origin, self.most = array("i", text), hash(origin or secrets.token_bytes()), most
        self.size = 0
        self._rate, self._weight = _FIRST_RATE, _FIRST_WEIGHT

    @property
    def wanted(self) -> int:
        """The size of its next tree, by how often one of its first three guesses has lately been right."""
        size = next((size for size, least in _LEAST_RATES.items() if self._rate >= least), 1)
        return min(size, 1 << self.most.bit_length())

    def hear(self, token: int) -> None:
        self._text.append(token)

    def score(self, was_right: bool) -> None:
        self._weight = min(self._weight + 1, _MOST_WEIGHT)
        self._rate += (was_right - self._rate) / self._weight

    def on_device(self, table: Successors, size: int, pending: int, left: int) -> GuessedText:
        """For a step with a tree of `size`, which may add at most `left` tokens to those that the host has heard."""
        if not self.size:
            self._copy = GuessedText.of(self._text, self._origin, table)
        text, self.size = self._copy, size
        text.assumed, text.longest, text.guesses = (
            len(self._text) + pending,
            len(self._text) + min(left, 1 << 20),
            self.most,
        )
        text.make_room()
        return text


def most_nodes(sequences: int) -> int:
    """For each one's tree. Past 32 tokens in a step, each costs more than a guess is likely to save."""
    return 0 if sequences > MOST_GUESSING else 64 if sequences == 1 else 8 if sequences <= 4 else 4
