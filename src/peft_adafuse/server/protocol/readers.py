"""Splits an answer into content, reasoning and tool calls as it is written.

Streamed and unstreamed responses are made of the same pieces, so they can't differ.
"""

import json
from collections.abc import Sequence
from typing import Any

from ..link import Thinking
from .formats import CALLS, CONTENT, FIELDS, REASONING, Markup
from .text import Content

Piece = tuple[str, Any]
"""A field of the message, and what is added to it: text, or a call's `name` and `arguments`."""


class Reader:
    """Reads an answer that is all content.

    Attributes:
        calls: How many tool calls it has found.
    """

    def __init__(self, stops: Sequence[str], strips: bool = False, one_call: bool = False) -> None:
        self._texts = {CONTENT: Content(stops, strips), REASONING: Content(strips=True)}
        self._one_call, self.calls = one_call, 0
        self._pieces: list[Piece] = []

    @property
    def is_done(self) -> bool:
        """Whether the answer is over although the model would go on."""
        return self._texts[CONTENT].stopped or (self._one_call and self.calls > 0)

    def add(self, token: int, text: str) -> list[Piece]:
        self._read(token, text)
        pieces, self._pieces = self._pieces, []
        return pieces

    def close(self, rest: str, cut_off: bool) -> list[Piece]:
        """`rest` is the text of an unfinished character."""
        if not self.is_done:
            self._read(None, rest)
            self._end(cut_off)
        return self._pieces + [(field, held) for field, text in self._texts.items() if (held := text.flush())]

    def _read(self, token: int | None, text: str) -> None:
        self._write(CONTENT, text)

    def _end(self, cut_off: bool) -> None:
        pass

    def _write(self, field: str, text: str) -> None:
        if not self.is_done and (ready := self._texts[field].add(text)):
            self._pieces.append((field, ready))

    def _call(self, function: dict[str, Any]) -> None:
        name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
        if not isinstance(name, str):
            raise ValueError("A call's name isn't a string.")
        if not self.is_done:
            self.calls += 1
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            self._pieces.append((CALLS, {"name": name, "arguments": text}))


class MarkupReader(Reader):
    """Reads an answer with Transformers' response parser.

    A call that is cut off is left out. One that can't be parsed becomes content, as does all that follows it.
    """

    def __init__(self, parser: Any, markup: Markup, stops: Sequence[str], one_call: bool) -> None:
        super().__init__(stops, markup.strips, one_call)
        self._parser, self._call_tag, self._in_call = parser, markup.call_tag, False
        self._unread = ""  # what the parser has got, and hasn't yet given back as a piece

    def _read(self, token: int | None, text: str) -> None:
        if self._parser is None:
            self._write(CONTENT, text)
        elif text:
            self._unread += text
            self._parse(text)

    def _end(self, cut_off: bool) -> None:
        """At the end, the parser closes what is open. A cut-off call counts only if a line break would close it."""
        if self._parser is not None:
            in_call = self._in_call or (self._call_tag and self._unread.lstrip().startswith(self._call_tag))
            self._parse("\n" if cut_off and in_call else None)

    def _parse(self, text: str | None) -> None:
        try:
            for event in self._parser.finalize()[1] if text is None else self._parser.feed(text):
                self._take(event["type"], FIELDS.get(event["field"]), event)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            self._parser = None
            self._write(CONTENT, self._unread)

    def _take(self, kind: str, field: str | None, event: dict[str, Any]) -> None:
        if field == CALLS:
            self._in_call = kind != "region_close"
            if not self._in_call:
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    self._call(call.get("function", call))
                self._unread = ""
        elif field is not None and kind == "region_chunk":
            self._write(field, event["text"])
            self._unread = self._unread.partition(event["text"])[2]
        elif field == REASONING and kind == "region_close":
            self._unread = ""


class GrammarReader(Reader):
    """Reads an answer that follows a grammar of `write_grammar`. Its JSON may hold any text, so no parser sees that.

    `is_call` is `None` if the grammar allows both calls and JSON content. `parser` reads the reasoning before them.
    """

    def __init__(self, stops: Sequence[str], is_call: bool | None, thinking: Thinking | None, parser: Any) -> None:
        super().__init__(stops, strips=True)
        self._is_call, self._thinking, self._parser, self._unread = is_call, thinking, parser, ""

    def _read(self, token: int | None, text: str) -> None:
        if (thinking := self._thinking) is not None and (thinking.begun or token == thinking.opening):
            self._thinking = None if token == thinking.closing else thinking._replace(begun=True)
            self._reason(self._parser.feed(text))
            return
        self._thinking = None
        if self._is_call is None and text.strip():
            self._is_call = text.lstrip().startswith("<")
        if not self._is_call:
            self._write(CONTENT, text)
            return
        self._unread += text
        while "}" in text and (start := self._unread.find("{")) >= 0:
            try:
                function, end = json.JSONDecoder().raw_decode(self._unread, start)
            except (ValueError, RecursionError):  # it isn't complete yet
                return
            self._unread = self._unread[end:]
            self._call(function)

    def _end(self, cut_off: bool) -> None:
        if self._thinking is not None and self._thinking.begun:
            self._reason(self._parser.finalize()[1])

    def _reason(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["type"] == "region_chunk" and FIELDS.get(event["field"]) == REASONING:
                self._write(REASONING, event["text"])
