"""A model's format as templates for Transformers' response parser, which finds reasoning, content and calls' openers.

A tokenizer may bring a template of its own. That applies, unless it describes a format that we know.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import regex

from ...chats.formats import HERMES, Calls, Format
from ...chats.messages import REASONING_NAMES
from ..vocabulary import Vocabulary

CONTENT, REASONING, CALLS = "content", "reasoning_content", "tool_calls"
FIELDS = {CONTENT: CONTENT, CALLS: CALLS, **dict.fromkeys(REASONING_NAMES, REASONING)}
"""Our name for each field of a response template."""
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_VERBATIM = {"content": "text", "content_args": {"strip": False}}

Field = dict[str, Any]


class Markup:
    """How one model marks its answers.

    Attributes:
        format: The known one. Its reasoning is that of the tokenizer's own template, where that has plain tags.
        calls: How calls are written under a grammar, and read unless `own_calls` says that the own template does that.
        markers: The special tokens that the parser must see.
        call_openers: The tokens with which a call begins.
        strips: Whether white space around the content is dropped.
    """

    def __init__(self, known: Format, own: dict[str, Any] | None, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.format, self.calls = vocabulary, known, known.calls or HERMES
        fields = {} if own is None else own["fields"]
        reasoning: Field = next((field for name, field in fields.items() if FIELDS.get(name) == REASONING), {})
        if all(isinstance(reasoning.get(side), str) for side in ("open", "close")):
            self.format = replace(known, reasoning=(reasoning["open"], reasoning["close"]))
        self._own = None if own is None or _describes(own, known) else own
        fields = fields if self.is_own else {}
        self.own_calls = CALLS in fields
        self.strips = fields.get(CONTENT, {}).get("content_args", {}).get("strip", True)
        spelled = _unescaped(json.dumps(fields, ensure_ascii=False) + repr((self.format, self.calls)))
        self.markers = frozenset(token for token, text in vocabulary.special.items() if text in spelled)
        opener = _unescaped(_opener(fields[CALLS]) if self.own_calls else self.calls.opens)
        tags = [text for text in vocabulary.added if text in opener and re.search("call|python", text, re.IGNORECASE)]
        self.call_openers = [vocabulary.added[text] for text in tags]
        self._tags = tuple(_TAG.findall(spelled))
        self.parser("", [], True)  # raises if Transformers doesn't accept the template

    @property
    def is_own(self) -> bool:
        return self._own is not None

    @functools.cached_property
    def known(self) -> "Markup":
        """Without the tokenizer's own template, for an answer that a grammar shapes from its start."""
        return Markup(self.format, None, self._vocabulary) if self.is_own else self

    def prefix(self, opening: str, continued: str | None) -> str:
        """What the parser must have seen of the prompt: after the last message's `opening`, or a `continued` text."""
        if self._own is not None and continued is None:
            anchors = self._own.get("start_anchor", ())
            anchor = self._own.get("start_anchor_pattern") or _any_of(anchors)
            return opening[found[-1].end() :] if (found := [*regex.finditer(anchor, opening, regex.DOTALL)]) else ""
        start, end = self.format.reasoning or ("\0", "\0")
        text = opening if continued is None else continued
        if text.rfind(start) > text.rfind(end) and (continued is None or text.lstrip().startswith(start)):
            return start
        return "." if text.strip() and continued is not None else ""

    def parser(self, prefix: str, syntaxes: Sequence[Calls], own_calls: bool, reasons: bool = True) -> Any:
        """A region of the field `"0"`, `"1"` and so on is a call's opener in that syntax, with all that follows it."""
        fields = self._known_fields(syntaxes) if self._own is None else self._own_fields(own_calls)
        if self.format.channels is None and not _opener(fields.get(CONTENT, {})):
            for name in [name for name in fields if FIELDS.get(name) == REASONING]:
                field = fields.pop(name)
                if reasons and (opener := _opener(field)):
                    rest = {key: value for key, value in field.items() if key != "open"}
                    fields[name] = rest | {"open_pattern": rf"\A\s*(?:{opener})"}
        for index, syntax in enumerate(syntaxes):
            transform = {"opener": "{opener}", "rest": "{content}"}
            fields[str(index)] = {
                "open_pattern": f"(?P<opener>{syntax.any_opener})",
                "transform": transform,
                **_VERBATIM,
            }
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        return self._vocabulary.tokenizer.get_response_parser(template, prefix=prefix)

    def begins_with_tag(self, text: str) -> bool:
        return text.lstrip().startswith(self._tags)

    def _known_fields(self, syntaxes: Sequence[Calls]) -> dict[str, Field]:
        fields: dict[str, Field] = {CONTENT: {}}
        if self.format.channels is not None:  # closing the content skips a header, and more content may follow
            calls = "".join(f"(?!{syntax.any_opener})" for syntax in syntaxes)
            fields[CONTENT]["close_pattern"] = f"{calls}(?:{self.format.channels})"
        if self.format.reasoning is not None:
            fields[REASONING] = dict(zip(("open", "close"), self.format.reasoning, strict=True))
        return fields

    def _own_fields(self, own_calls: bool) -> dict[str, Field]:
        assert self._own is not None
        fields = self._own["fields"].items()
        return {name: {**field, "optional": True} for name, field in fields if own_calls or name != CALLS}  # if cut off


def _opener(field: Field) -> str:
    """As a pattern. It is empty for the field that gets all other text."""
    return field.get("open_pattern") or _any_of(field.get("open", ()))


def _any_of(texts: str | Sequence[str]) -> str:
    return "|".join(map(regex.escape, [texts] if isinstance(texts, str) else texts))


def _unescaped(pattern: str) -> str:
    return re.sub(r"\\+s\*|\\", "", pattern)


def _describes(own: dict[str, Any], known: Format) -> bool:
    """Whether a template's calls have the known tags. Ours then does more: it streams arguments, and has a grammar."""
    if known.calls is None or CALLS not in own["fields"]:
        return False
    words = {*re.findall(r"[^\W\d]{4,}", _unescaped(_opener(own["fields"][CALLS])))} - {"name"}
    return bool(words) and all(word in _unescaped(repr(known)) for word in words)
