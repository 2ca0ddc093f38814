"""One entry of a response's `choices`, in the shape of each route, whole or as the chunks of a stream."""

import itertools
import operator
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from ...sampling.settings import Logprobs
from ..reading.calls import ARGUMENTS, CALL
from ..reading.markup import CALLS, CONTENT
from ..reading.reader import Piece, Reader
from ..reading.text import Detokenizer
from ..vocabulary import Vocabulary

LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class BaseChoice:
    """Takes one answer's tokens. `chunk` gives what has been added since it was last called, and `whole` gives all.

    Attributes:
        tokens: How many the model has written, up to the one that ended the answer.
        reasoning_tokens: Those up to the end of its reasoning.
        finish: OpenAI's `finish_reason`, once the answer is over.
    """

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, index: int, vocabulary: Vocabulary, decoder: Detokenizer, reader: Reader, scored: bool) -> None:
        self.index, self.tokens, self.reasoning_tokens = index, 0, 0
        self.finish: str | None = None
        self._vocabulary, self._decoder, self._reader, self._scored = vocabulary, decoder, reader, scored
        self._pieces: list[Piece] = []
        self._scores: list[Any] = []

    def begin(self, prompt_logprobs: list[Logprobs] | None) -> None:
        """Before the first `add`."""

    def add(self, token: int | None, logprobs: Logprobs | None, finish: str | None) -> None:
        """`finish` is the batcher's. If it is `"stop"`, the token is an end token."""
        if token is not None:
            self.tokens += 1
            text, was_reasoning = self._decoder.add(token), self._reader.is_reasoning
            self._pieces += self._reader.add(text)
            if was_reasoning or self._reader.is_reasoning:
                self.reasoning_tokens = self.tokens
            if logprobs is not None:
                self._score(token, text, logprobs, is_end=finish == "stop")
        if finish is not None or self._reader.is_done:
            self._pieces += self._reader.close(self._decoder.flush(), cut_off=finish == "length")
            cut_off = finish == "length" and not self._reader.is_done
            self.finish = "length" if cut_off else "tool_calls" if self._reader.calls else "stop"

    def chunk(self, last: bool = False) -> dict[str, Any] | None:
        """`None` if there is nothing new. The last chunk has the `finish_reason`."""
        if not (last or self._pieces or self._scores):
            return None
        return self._drain(streamed=True, finish=self.finish if last else None)

    def whole(self) -> dict[str, Any]:
        return self._drain(streamed=False, finish=self.finish)

    def take(self) -> tuple[list[Piece], list[Any]]:
        """The pieces and the log-probabilities that have been added since the last call."""
        taken = self._pieces, self._scores
        self._pieces, self._scores = [], []
        return taken

    def _drain(self, streamed: bool, finish: str | None) -> dict[str, Any]:
        pieces, scores = self.take()
        logprobs = self._logprobs(scores) if self._scored and (scores or not streamed) else None
        return {"index": self.index, **self._fields(pieces, streamed), "logprobs": logprobs, "finish_reason": finish}

    def _spell(self, token: int, text: str) -> bytes:
        """A token as it stands in the text, whose first space a decoder may have dropped."""
        spelling = self._vocabulary.spell(token)
        return spelling[1:] if text and spelling == b" " + text.encode() else spelling

    def _score(self, token: int, text: str, logprobs: Logprobs, is_end: bool) -> None:
        raise NotImplementedError

    def _fields(self, pieces: list[Piece], streamed: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, scores: list[Any]) -> dict[str, Any]:
        raise NotImplementedError


class TextPrompt(NamedTuple):
    """A prompt of `/v1/completions`, and whether its choices repeat it."""

    tokens: list[int]
    text: str
    echo: bool


class TextChoice(BaseChoice):
    """A choice of `/v1/completions`. Its log-probabilities cover every token, and its offsets count the prompt."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, index: int, vocabulary: Vocabulary, decoder: Detokenizer, reader: Reader, scored: bool, prompt: TextPrompt
    ) -> None:
        super().__init__(index, vocabulary, decoder, reader, scored)
        self._prompt, self._prompt_text, self._echo = prompt
        self._offset = len(prompt.text)

    def begin(self, prompt_logprobs: list[Logprobs] | None) -> None:
        if self._echo:
            self._pieces.append((CONTENT, self._prompt_text))
        if self._echo and self._scored:
            decoder, offset = Detokenizer(self._vocabulary, kept=self._vocabulary.special), 0
            for token, logprobs in zip(self._prompt, [None, *(prompt_logprobs or ())], strict=True):
                text = decoder.add(token)
                if not self._prompt_text.startswith(text, offset):  # the tokenizer added a token, or a space
                    text = "" if token in self._vocabulary.special else text.removeprefix(" ")
                self._scores.append(self._entry(token, text, logprobs, offset))
                offset = min(offset + len(text), len(self._prompt_text))

    def _score(self, token: int, text: str, logprobs: Logprobs, is_end: bool) -> None:
        self._scores.append(self._entry(token, text, logprobs, self._offset))
        self._offset += len(text)

    def _entry(self, token: int, text: str, logprobs: Logprobs | None, offset: int) -> tuple[Any, ...]:
        name = _legacy_name(self._spell(token, text))
        if logprobs is None:
            return name, None, None, offset
        top: dict[str, float] = {}
        for other, value in [*logprobs.top, (token, logprobs.own)]:  # of tokens that read alike, the likeliest stays
            other_name = name if other == token else _legacy_name(self._vocabulary.spell(other))
            top.setdefault(other_name, max(value, LEAST_LOGPROB))
        return name, max(logprobs.own, LEAST_LOGPROB), top, offset

    def _fields(self, pieces: list[Piece], streamed: bool) -> dict[str, Any]:
        return {"text": "".join([text for _, text in pieces])}

    def _logprobs(self, scores: list[Any]) -> dict[str, Any]:
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [entry[place] for entry in scores] for place, name in enumerate(columns)}


class ChatChoice(BaseChoice):
    """A choice of `/v1/chat/completions`. Its log-probabilities cover every token but the end token."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _last_call = -1

    def begin(self, prompt_logprobs: list[Logprobs] | None) -> None:
        self._pieces.append(("role", "assistant"))

    def _score(self, token: int, text: str, logprobs: Logprobs, is_end: bool) -> None:
        def entry(other: int, value: float) -> dict[str, Any]:
            spelling = self._spell(other, text if other == token else "")
            name = spelling.decode(errors="backslashreplace")
            return {"token": name, "logprob": max(value, LEAST_LOGPROB), "bytes": list(spelling)}

        if not is_end:
            self._scores.append({**entry(token, logprobs.own), "top_logprobs": [entry(*top) for top in logprobs.top]})

    def _fields(self, pieces: list[Piece], streamed: bool) -> dict[str, Any]:
        message: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        for field, text in pieces if streamed else _joined(pieces):
            if field == CALL:
                self._last_call += 1
                function = {"name": text, ARGUMENTS: ""}
                calls[self._last_call] = {"id": new_id("call"), "type": "function", "function": function}
            elif field == ARGUMENTS:
                calls.setdefault(self._last_call, {"function": {ARGUMENTS: ""}})["function"][ARGUMENTS] += text
            else:
                message[field] = message.get(field, "") + text
        if calls:
            message[CALLS] = [{"index": index, **call} if streamed else call for index, call in calls.items()]
        if streamed:
            return {"delta": message}
        return {"message": {CONTENT: None if calls else "", "refusal": None, **message}}

    def _logprobs(self, scores: list[Any]) -> dict[str, Any]:
        return {"content": scores, "refusal": None}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def _joined(pieces: list[Piece]) -> Iterator[Piece]:
    """Each run of one text as one piece. Adding a whole answer's up one by one would copy it for every token."""
    for field, run in itertools.groupby(pieces, operator.itemgetter(0)):
        texts = [text for _, text in run]
        yield from ((field, text) for text in (texts if field == CALL else ["".join(texts)]))


def _legacy_name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
