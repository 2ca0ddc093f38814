"""Guesses how a text goes on from how it and earlier answers went, so that one step can check several tokens."""

from collections.abc import Hashable, Iterable

MOST_GUESSES = 7
"""With the token before them they fill a step of 8, which costs little more than a step of one."""
LONGEST_CONTEXT = 4
MOST_REMEMBERED = 1 << 17
"""Contexts of earlier answers, which take about 20 MB. A full memory starts again."""
_FIRST_RATE, _LEAST_RATE, _LEARNING = 0.12, 0.07, 0.04
"""Guessing costs about a tenth of a step, and a right first guess brings about two tokens."""

Memory = dict[tuple[int, ...], int]
"""What last followed each context in the answers so far. A key starts with the hash of its request's origin."""


class Guesser:
    """Belongs to one request. It also scores the guesses that it wasn't asked for.

    Args:
        memory: Is read, and learns the answer but not the prompt.
        origin: Only requests with an equal one learn from each other.

    Attributes:
        length: The tokens that it has heard.
    """

    def __init__(
        self,
        prompt: list[int],
        most: int = MOST_GUESSES,
        longest: int = LONGEST_CONTEXT,
        memory: Memory | None = None,
        origin: Hashable = None,
    ) -> None:
        self._most, self._longest, self.length = most, longest, len(prompt)
        self._memory, self._origin = {} if memory is None else memory, (hash(origin),)
        self._last, self._rate = tuple(prompt[-longest:]), _FIRST_RATE
        self._successors: dict[tuple[int, ...], int] = {}
        for size in range(1, longest + 1):
            contexts = zip(*(prompt[start:] for start in range(size)), strict=False)
            self._successors.update(zip(contexts, prompt[size:], strict=False))

    @property
    def pays(self) -> bool:
        """Whether recent guesses were right often enough. A step with guesses can't be launched ahead of time."""
        return self._rate >= _LEAST_RATE

    def hear(self, token: int) -> None:
        self._rate += _LEARNING * ((self._successor(self._last) == token) - self._rate)
        if len(self._memory) >= MOST_REMEMBERED:
            self._memory.clear()
        for ending in _endings(self._last):
            self._successors[ending] = self._memory[self._origin + ending] = token
        self._last, self.length = (*self._last, token)[-self._longest :], self.length + 1

    def guess(self, most: int) -> list[int]:
        guesses: list[int] = []
        last, most = self._last, min(most, self._most) if self.pays else 0
        while len(guesses) < most and (token := self._successor(last)) is not None:
            guesses.append(token)
            last = (*last, token)[-self._longest :]
        return guesses

    def _successor(self, last: tuple[int, ...]) -> int | None:
        """What last followed the longest ending of `last` that has occurred before; in this text rather than others."""
        for ending in _endings(last):
            if (token := self._successors.get(ending, self._memory.get(self._origin + ending))) is not None:
                return token
        return None


def _endings(tokens: tuple[int, ...]) -> Iterable[tuple[int, ...]]:
    return (tokens[start:] for start in range(len(tokens)))
