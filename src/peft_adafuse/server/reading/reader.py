"""Splits an answer into content, reasoning and tool calls as it is written.

Streamed and unstreamed responses of every protocol are made of the same pieces, so they can't differ.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...chats.formats import Calls, as_json
from .calls import ARGUMENTS, CALL, CallRun, Signature
from .code import ends_in_code
from .markup import CALLS, CONTENT, FIELDS, REASONING, Markup
from .text import Content
from .values import Malformed, whole_arguments

Piece = tuple[str, str]
"""`CONTENT`, `REASONING` or `ARGUMENTS` with text to add, or `CALL` with the name of a call that begins."""


class Reader:
    """Reads an answer that is all content.

    Attributes:
        calls: How many tool calls it has found.
    """

    def __init__(self, stops: Sequence[str], strips: bool = False, continues: bool = False) -> None:
        self._texts = {CONTENT: Content(stops, strips, continues), REASONING: Content((), True, continues)}
        self.calls, self._field = 0, ""  # the latter is the region that the parser is in
        self._pieces: list[Piece] = []

    @property
    def is_done(self) -> bool:
        """Whether the answer is over although the model would go on."""
        return self._texts[CONTENT].stopped

    @property
    def is_reasoning(self) -> bool:
        return self._field == REASONING

    def add(self, text: str) -> list[Piece]:
        self._read(text)
        pieces, self._pieces = self._pieces, []
        return pieces

    def close(self, rest: str, cut_off: bool) -> list[Piece]:
        """`rest` is the text of an unfinished character."""
        if not self.is_done:
            self._read(rest)
            self._end(cut_off)
        return self._pieces + [(field, held) for field, text in self._texts.items() if (held := text.flush())]

    def _read(self, text: str) -> None:
        self._write(CONTENT, text)

    def _end(self, cut_off: bool) -> None:
        pass

    def _write(self, field: str, text: str) -> None:
        if not self.is_done and (ready := self._texts[field].add(text)):
            self._pieces.append((field, ready))


class Expected(NamedTuple):
    """What a chat's answer may hold.

    Attributes:
        prefix: From `Markup.prefix`.
        continued: The text that it goes on from.
        syntaxes: In which it may call `functions`. With `own_calls`, the tokenizer's response template reads calls.
        is_either: Whether it is calls or else content, so that its content is never searched for calls.
    """

    prefix: str
    continued: str
    functions: Mapping[str, Signature]
    syntaxes: list[Calls]
    own_calls: bool
    one_call: bool
    is_either: bool


class MarkupReader(Reader):
    """Reads an answer with Transformers' response parser. At a call's opener, a `CallRun` takes over from it.

    An opener is text if no call of a known function follows, or if it stands in Markdown's code.
    """

    def __init__(self, markup: Markup, expected: Expected, stops: Sequence[str]) -> None:
        super().__init__(stops, markup.strips, bool(expected.continued))
        self._markup, self._expected = markup, expected
        self._most = 1 if expected.one_call else math.inf
        self._parser = markup.parser(expected.prefix, expected.syntaxes, expected.own_calls)
        self._run: CallRun | None = None
        self._opener, self._complete, self._said = "", 0, [expected.continued]
        self._unread = ""  # what a tokenizer's own template has got, and hasn't yet given back as a piece
        for event in self._parser.initial_events:
            self._note(event)

    @property
    def is_done(self) -> bool:
        return super().is_done or self._complete + (self._run.complete if self._run else 0) >= self._most

    def _end(self, cut_off: bool) -> None:
        self._read("", True, cut_off)

    def _read(self, text: str, ended: bool = False, cut_off: bool = False) -> None:
        """The parser and the runs hand each other what they have no use for."""
        rest: str | None = text
        while rest is not None and (rest or ended) and not self.is_done:
            rest = self._parse(rest, ended, cut_off) if self._run is None else self._call(rest, ended, cut_off)

    def _call(self, text: str, ended: bool, cut_off: bool) -> str | None:
        assert self._run is not None
        if (rest := self._run.add(text, ended, cut_off)) is not None:
            if not self._run.begun:
                self._say(self._opener)
            self._complete += self._run.complete
            self._run = None
        return rest

    def _parse(self, text: str, ended: bool, cut_off: bool) -> str | None:
        if self._parser is None:
            self._say(text)
            return None
        self._unread += text if self._markup.is_own else ""
        try:
            for event in self._events(text, ended, cut_off):
                if event["type"] == "region_close" and event["field"].isdigit():
                    return self._open(self._expected.syntaxes[int(event["field"])], **event["value"])
                self._take(event)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, Malformed):
            if not self._markup.is_own:
                raise
            self._parser = None  # it can't read what the tokenizer's own template describes
            self._say(self._unread)
        return None

    def _events(self, text: str, ended: bool, cut_off: bool) -> Iterator[dict[str, Any]]:
        """The parser gives back an opener and what follows it only when it is closed. Cut-off markup is left out."""
        yield from self._parser.feed(text)
        if self._field == CALLS and cut_off:
            yield from self._parser.feed("\n")  # which tells the parser that a closing tag is complete
        elif ended or self._field.isdigit():
            for event in self._parser.finalize()[1]:
                if not (cut_off and event["field"] == CONTENT and self._markup.begins_with_tag(event.get("text", ""))):
                    yield event

    def _open(self, syntax: Calls, opener: str, rest: str) -> str:
        said, expected = "".join(self._said), self._expected
        self._parser, self._field = self._markup.parser("", expected.syntaxes, False, reasons=False), ""
        if ends_in_code(said) or (expected.is_either and said.strip()):
            self._say(opener)
        else:
            self._opener = opener
            self._run = CallRun(syntax, expected.functions, self._write_call, self._most - self._complete)
        return rest

    def _take(self, event: dict[str, Any]) -> None:
        field = self._note(event)
        if event["type"] == "region_chunk" and field in (CONTENT, REASONING):
            self._say(event["text"]) if field == CONTENT else self._write(REASONING, event["text"])
            self._unread = self._unread and self._unread.partition(event["text"])[2]
        elif event["type"] == "region_close" and field in (CALLS, REASONING):
            value = event["value"] if field == CALLS else []
            for call in value if isinstance(value, list) else [value]:
                self._own_call(call.get("function", call))
            self._unread = ""

    def _note(self, event: dict[str, Any]) -> str:
        field = FIELDS.get(event["field"], event["field"])
        self._field = "" if event["type"] == "region_close" else field
        return field

    def _own_call(self, function: dict[str, Any]) -> None:
        """It comes whole, and its values may all be text."""
        name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
        text = whole_arguments(as_json(arguments), self._expected.functions[name].parameters)
        if not self.is_done:
            self._write_call(CALL, name)
            self._write_call(ARGUMENTS, text)
            self._complete += 1

    def _say(self, text: str) -> None:
        self._said.append(text)
        self._write(CONTENT, text)

    def _write_call(self, kind: str, text: str) -> None:
        self.calls += kind == CALL
        self._pieces.append((kind, text))
