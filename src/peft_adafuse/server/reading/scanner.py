"""Matches patterns on text that is still being written. Its readers are generators, which yield to wait for more."""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
compiled = functools.cache(lambda pattern: regex.compile(pattern, regex.DOTALL))
"""Only the formats' own patterns come here, so they are few."""


class CutOff(Exception):
    """The answer reached its length in the middle of what was being read."""


class Scanner:
    """Text, and a place in it.

    Attributes:
        ended: Whether no more will come. With `cut_off`, the model wanted to go on.
    """

    def __init__(self, text: str = "", ended: bool = False) -> None:
        self._text, self._at, self.ended, self.cut_off = text, 0, ended, False
        self._mark: int | None = None

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def add(self, text: str) -> None:
        if self._mark is None:
            self._text, self._at = self.rest, 0
        self._text += text

    def mark(self) -> None:
        """Keep the text from here, until `rewind` or `release`."""
        self._mark = self._at

    def rewind(self) -> None:
        assert self._mark is not None
        self._at, self._mark = self._mark, None

    def release(self) -> None:
        self._mark = None

    def look(self, pattern: str) -> Reading[regex.Match[str] | None]:
        """The match here, once more text can't change it."""
        while not self.ended and self.runs_into(pattern):
            yield
        if (
            (found := compiled(pattern).match(self._text, self._at)) is None
            and self.cut_off
            and self.runs_into(pattern)
        ):
            raise CutOff
        return found

    def take(self, pattern: str) -> Reading[regex.Match[str] | None]:
        if found := (yield from self.look(pattern)):
            self._at = found.end()
        return found

    def runs_into(self, pattern: str) -> bool:
        """Whether all the text that is left is a match, or the start of one."""
        return compiled(pattern).fullmatch(self._text, self._at, partial=True) is not None

    def pass_on(self, count: int, write: Callable[[str], None]) -> None:
        write(self._text[self._at : self._at + count])
        self._at += count

    def pass_until(self, pattern: str, write: Callable[[str], None]) -> Reading[None]:
        """Write the text as it comes, up to where the pattern matches or may yet match, or else to the end."""
        while True:
            found = compiled(pattern).search(self._text, self._at, partial=True)
            self.pass_on((found.start() if found else len(self._text)) - self._at, write)
            if self._at < len(self._text):
                return
            if self.ended:
                if self.cut_off:
                    raise CutOff
                return
            yield


def finished(reading: Reading[_Result]) -> _Result:
    """The result of a reading that never waits, as on text that has ended."""
    try:
        next(reading)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("The reading waits for more text.")
