"""An answer's text, token by token: decoding, and stop strings."""

import itertools
from collections.abc import Container, Sequence

from tokenizers.decoders import DecodeStream

from ..vocabulary import Vocabulary

_CONTEXT_TOKENS = 4
_LONGEST_CHARACTER = 4


class Detokenizer:
    """Gives the text that each token adds to a prompt. A token that ends inside a character waits for the next.

    Special tokens add nothing, except those in `kept`. Those in `dropped` never do.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int] = (),
        kept: Container[int | None] = (),
        dropped: Container[int] = (),
    ) -> None:
        self._vocabulary, self._kept, self._dropped = vocabulary, kept, dropped
        self._waiting: list[int] = []
        self._repeated = ""
        self._restart(self._last_characters(prompt))

    def add(self, token: int) -> str:
        if token in self._dropped or (token in self._vocabulary.special and token not in self._kept):
            return ""
        self._waiting.append(token)
        try:
            text = self._stream.step(self._vocabulary.core, token)
        except Exception:  # with byte fallback, bytes that aren't UTF-8 spoil text that the stream has already given
            self._restart([token])
            return self.flush()
        if text is None:
            return ""
        self._waiting.clear()
        if self._repeated:
            repeated, self._repeated = self._repeated, ""
            return text.removeprefix(repeated if text.startswith(repeated) else repeated.rstrip("\ufffd"))
        return text

    def flush(self) -> str:
        """The text of tokens that still wait."""
        waiting, self._waiting = self._waiting, []
        return b"".join(map(self._vocabulary.spell, waiting)).decode(errors="replace")

    def _restart(self, context: list[int]) -> None:
        """If the context seems to end inside a character, the stream will give all of it again."""
        self._stream = DecodeStream(context, skip_special_tokens=False)
        self._repeated = text if (text := self._vocabulary.decode(context)).endswith("\ufffd") else ""

    def _last_characters(self, prompt: Sequence[int]) -> list[int]:
        """A few tokens from the prompt's end, the first of which begins a character."""
        ordinary = (token for token in reversed(prompt) if token not in self._vocabulary.special)
        context: list[int] = []
        for token in itertools.islice(ordinary, _CONTEXT_TOKENS + _LONGEST_CHARACTER):
            context.insert(0, token)
            if len(context) >= _CONTEXT_TOKENS and not b"\x80" <= self._vocabulary.spell(token)[:1] < b"\xc0":
                break
        return context


class Content:
    """Passes text on up to its first stop string, and holds back an ending that may grow into one.

    With `strips`, white space at the text's end is dropped, as Transformers' response parser does. So is that at its
    start, unless it `continues` a text.

    Attributes:
        stopped: Whether a stop string has come.
    """

    def __init__(self, stops: Sequence[str] = (), strips: bool = False, continues: bool = False) -> None:
        self._stops, self._strips, self.stopped = stops, strips, False
        self._begun, self._held = continues or not strips, ""

    def add(self, text: str) -> str:
        if not self._begun:
            self._begun = bool(text := text.lstrip())
        if self.stopped or not (self._stops or self._strips):
            return "" if self.stopped else text
        searched, text = len(self._held), self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop, max(searched - len(stop), 0))) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        ready = text[: min((_open_end(text, stop) for stop in self._stops), default=len(text))]
        ready = ready.rstrip() if self._strips else ready
        self._held = text[len(ready) :]
        return ready

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.rstrip() if self._strips else held


def _open_end(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that is a beginning of `stop`."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
