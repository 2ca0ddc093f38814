"""Finds the questions and answers of a chat, in its token ids or in its messages. The rest of it is never read."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from ..chats.probes import shared_length
from ..routing.turn_fit import Marks
from .tokens import BLANK, ENDS_LINE, SPECIAL

WINDOW = 128
"""Of a message that is longer than two windows, only the first and the last so many tokens are read."""
MOST_TURNS, MOST_TOKENS = 64, 4096
"""Of a chat. Turns before those are left out."""
READ_ROLES = ("user", "assistant")
_CHARACTERS = 32 * WINDOW
"""At each end of a message's text: more than a window's tokens have."""

MessageIds = numpy.ndarray
"""Its ids, cut to two windows. It may be empty."""
NOTHING = numpy.zeros(0, dtype=numpy.int64)


class Turn(NamedTuple):
    """A user's message, and the last thing that the assistant said to it."""

    question: MessageIds
    answer: MessageIds = NOTHING


Turns = list[Turn]
"""The latest turns that have a question, oldest first."""


class Finder:
    """Turns prompts into chats, for one tokenizer."""

    def __init__(self, marks: Marks, kinds: numpy.ndarray) -> None:
        self.marks, self.kinds = marks, kinds
        self._user, self._user_end, self._assistant, self._assistant_end, self._result = map(_searchable, marks[1:6])
        self._preambles = tuple(map(_searchable, marks.preambles))

    def in_ids(self, given: Any) -> Turns:
        """Ids without any `user` mark are one question. Ids that the model lacks are left for it to refuse."""
        ids = numpy.asarray(given, dtype=numpy.int64).clip(0, len(self.kinds) - 1)
        return _latest(self._backwards(ids) if self.has_marks(ids) else [Turn(self.message(ids))])

    def has_marks(self, ids: numpy.ndarray) -> bool:
        return bool(self._user) and self._user in _searchable(ids)

    def in_messages(self, messages: Sequence[tuple[str, str]], tokenizer: Any) -> Turns:
        """From each message's role and text. This also tells system text apart where the template doesn't."""

        def backwards() -> Iterator[Turn]:
            answer = None
            for role, text in reversed(messages):
                if role == "user":
                    yield Turn(self.encode(text, tokenizer), self.encode(answer or "", tokenizer))
                    answer = None
                elif role == "assistant" and answer is None:
                    answer = text

        return _latest(backwards())

    def encode(self, text: str, tokenizer: Any) -> MessageIds:
        """As after the template's mark: some tokenizers start a text that stands alone with another token."""
        if not (text := shortened(text.strip())):
            return NOTHING
        head = self.marks.head if self.marks.user else ()
        ids = tokenizer(tokenizer.decode(head) + text, add_special_tokens=False, verbose=False)["input_ids"]
        return self.message(
            numpy.asarray(ids[shared_length(head, ids) :], dtype=numpy.int64).clip(0, len(self.kinds) - 1)
        )

    def message(self, ids: numpy.ndarray) -> MessageIds:
        """Without special tokens, such as an image's, and without white space at its ends."""
        ids = self._stripped(ids[self.kinds[ids] & SPECIAL == 0])
        return ids if len(ids) <= 2 * WINDOW else numpy.concatenate([ids[:WINDOW], ids[-WINDOW:]])

    def _backwards(self, ids: numpy.ndarray) -> Iterator[Turn]:
        text, end, answer = _searchable(ids), len(ids), None
        while (mark := text.rfind(self._user, 0, end)) >= 0:
            start = mark + len(self._user)
            stop = _first(text, (self._user_end, self._assistant), start, end)
            if answer is None:  # with tools, the user's mark may come several times in a turn
                opens = text.rfind(self._assistant, stop, end) if self._assistant else -1
                begin = opens + len(self._assistant) if opens >= 0 else min(stop + len(self._user_end), end)
                answer = self.message(ids[begin : _first(text, [self._assistant_end], begin, end)])
            question, end = self._stripped(ids[start:stop]), mark
            opening = _searchable(question[:16])
            if not (self._result and opening.startswith(self._result)):
                question = self._last_paragraph(question) if opening.startswith(self._preambles) else question
                yield Turn(self.message(question), answer)
                answer = None

    def _stripped(self, ids: numpy.ndarray) -> numpy.ndarray:
        (solid,) = numpy.nonzero(self.kinds[ids] & BLANK == 0)
        return ids[solid[0] : solid[-1] + 1] if len(solid) else NOTHING

    def _last_paragraph(self, ids: numpy.ndarray) -> numpy.ndarray:
        (breaks,) = numpy.nonzero(self.kinds[ids[:-1]] & ENDS_LINE)
        return ids[breaks[-1] + 1 :] if len(breaks) else ids


def shortened(text: str) -> str:
    """A message's text, less a middle that wouldn't be read."""
    return text if len(text) <= 2 * _CHARACTERS else text[:_CHARACTERS] + text[-_CHARACTERS:]


def _latest(backwards: Iterable[Turn]) -> Turns:
    chat, tokens = [], 0
    for turn in backwards:
        if len(turn.question):
            chat.append(turn)
            tokens += len(turn.question) + min(len(turn.answer), WINDOW)
        if len(chat) == MOST_TURNS or tokens >= MOST_TOKENS:
            break
    return [Turn(question, answer[:WINDOW]) for question, answer in reversed(chat)]


def _searchable(ids: Any) -> str:
    """One character for each id, so that `str` does the searching."""
    return numpy.asarray(ids, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _first(text: str, marks: Iterable[str], start: int, end: int) -> int:
    """Where the first of the marks starts, or `end`."""
    return min((place for mark in marks if mark and (place := text.find(mark, start, end)) >= 0), default=end)
