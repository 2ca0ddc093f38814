"""Collects a grammar's rules, and spells patterns, texts and schemas in its syntax."""

import json
import re
from typing import Any

from ..errors import bad_field
from ..schema import Schema

MAX_GRAMMAR_BYTES = 4 << 20
SPACE = r"(?: |\n\n?[ \t]{0,16})?"
"""Enough for indented JSON. Without a bound, a model can fill its whole answer with white space."""
ANYTHING = "(?s:.*)"
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": SPACE, "json_allow_general_unicode_escapes": True}}
"""Without the latter, a model that begins `\\u00f8` would be made to write a control character."""


class Inexpressible(Exception):
    """A model's own way to write calls can't be held to a schema. The message says what in it."""


class Rules:
    """A grammar in the making. Its methods return expressions, for use in other rules."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = self._bytes = 0

    def name(self) -> str:
        """For a rule that is referred to before it is defined."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}\n")
        self._spend(len(body))

    def rule(self, body: str) -> str:
        return self._once(body, "")

    def terminal(self, body: str) -> str:
        """Only here may patterns be combined with `&` and `~`."""
        return self._once(body, "terminal")

    def up_to(self, end: str) -> str:
        """Any text, with the first match of this pattern."""
        return self.shortest(f"/{ANYTHING}(?:{slashes(end)})/")

    def shortest(self, body: str) -> str:
        """A terminal that ends as soon as it matches."""
        return self._once(self.terminal(body), "[lazy]")

    def json(self, schema: Schema) -> str:
        """A part of a schema takes the whole along, if it refers to that."""
        text = json.dumps(schema.node if isinstance(schema.node, dict) else {"allOf": [schema.node]})
        if schema.node is not schema.root and '"$ref": "#' in text:
            whole = {"allOf": [schema.node], "$defs": {"root": schema.root}}
            text = json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/root')
        self._spend(len(text))  # also if the rule exists, as writing it took the time
        return self.rule(f"%json {json.dumps(json.loads(text) | _JSON_OPTIONS)}")

    def text(self, start: str) -> str:
        return "".join([f"start: {start}\n", *self._lines])

    def _spend(self, count: int) -> None:
        self._bytes += count
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise bad_field("tools", f"The size of their grammar is limited to {MAX_GRAMMAR_BYTES} bytes.")

    def _once(self, body: str, kind: str) -> str:
        if (name := self._names.get((body, kind))) is None:
            name = self._names[body, kind] = self.name().upper() if kind == "terminal" else self.name()
            self.define(name if kind == "terminal" else name + kind, body)
        return name


def pattern(source: str) -> str:
    """One of a format's, with a bound on its white space."""
    bounded = source.replace(r"\s*", SPACE)
    return f"/{slashes(bounded)}/" if source else ""


def escaped(text: str) -> str:
    return "".join(letter if letter.isascii() and letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in text)


def either(*options: Any) -> str:
    return f"({' | '.join(options)})"


def slashes(source: str) -> str:
    return re.sub(
        r"\\.|[/\n\r]", lambda found: found[0] if found[0][1:] else escaped(found[0]), source, flags=re.DOTALL
    )
