"""Turns values into JSON as they are written, with the types of their schema.

One reader takes JSON, Python's literals and Gemma's dialect, since models mix them.
"""

import json
from collections.abc import Callable

import regex

from ...chats.formats import JSON, Literals, as_json
from ..schema import Schema, type_of
from .scanner import Reading, Scanner, finished

BARE_KEY = r"""[^\s:=,{}()\[\]"'<]+"""
_MOST_DEPTH = 64
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_SCALAR = rf"(?:{_NUMBER}|{'|'.join(_WORDS)})(?![\w.])"
_ESCAPE = r"""\\(?:(?P<json>["\\/bfnrt]|u[0-9a-fA-F]{4})|x(?P<byte>[0-9a-fA-F]{2})|(?P<apostrophe>'))?"""
_SPILL = r"""\s*,\s*(?=["'](?!(?:id|type|name)["'])\w)"""
_ANY = Schema({})


class Malformed(Exception):
    """The text at the scanner's place is no value."""


class Values:
    """Reads from `scanner`, and gives JSON to `write`."""

    def __init__(self, scanner: Scanner, write: Callable[[str], None], syntax: Literals = JSON) -> None:
        self._scanner, self._write, self._syntax = scanner, write, syntax
        self._quotes = "|".join(map(regex.escape, filter(None, (syntax.quote, '"', "'"))))

    def arguments(self, schema: Schema) -> Reading[None]:
        """A call's. Some models write them as a string of JSON, or as `null` if there are none."""
        opener, closer = tuple(self._syntax.brackets)
        if (yield from self._scanner.take(rf"\s*\{opener}")):
            return (yield from self._members(schema, closer, self._syntax.assign, 1, spills=self._syntax == JSON))
        if (text := (yield from self.whole(_ANY))).startswith('"'):
            text = typed(json.loads(text).strip() or "{}", schema.part({"allOf": [schema.node], "type": "object"}))
        self._write("{}" if text == "null" else text)

    def whole(self, schema: Schema, depth: int = 0) -> Reading[str]:
        """The next value, which isn't written unless it is malformed."""
        parts: list[str] = []
        try:
            yield from Values(self._scanner, parts.append, self._syntax).value(schema, depth)
        except Malformed:
            self._write("".join(parts))
            raise
        return "".join(parts)

    def value(self, schema: Schema, depth: int = 0) -> Reading[None]:
        scanner, types = self._scanner, schema.types
        yield from scanner.take(r"\s*")
        if depth > _MOST_DEPTH:
            raise Malformed
        if (yield from scanner.look(self._quotes)):
            if "string" in types:
                return (yield from self._string())
            self._write(typed(json.loads((yield from self.whole(_ANY))), schema, depth + 1))
        elif opener := (yield from scanner.look(r"[{\[(]")):
            if "string" in types and ("object" if opener[0] == "{" else "array") not in types:
                return self._write(as_json((yield from self.whole(_ANY, depth))))
            scanner.pass_on(1, lambda _: None)
            closer = {"{": "}", "[": "]", "(": ")"}[opener[0]]
            yield from (
                self._members(schema, closer, ":", depth + 1)
                if closer == "}"
                else self._items(schema, closer, depth + 1)
            )
        elif word := (yield from scanner.take(_SCALAR)):
            self._write(_scalar(word[0], types))
        else:
            raise Malformed

    def _members(self, schema: Schema, closer: str, assign: str, depth: int, spills: bool = False) -> Reading[None]:
        self._write("{")
        count = 0
        while (yield from self._goes_on(closer, count)) or (spills and (yield from self._spills(count))):
            self._write(as_json(name := (yield from self._key(assign))))
            if not (yield from self._scanner.take(rf"\s*{assign}")):
                raise Malformed
            self._write(": ")
            yield from self.value(schema.member(name), depth)
            count += 1
        self._write("}")

    def _key(self, assign: str) -> Reading[str]:
        """Gemma writes any key without quotes, so one may end only at a colon that a value follows."""
        if (yield from self._scanner.look(self._quotes)):
            return json.loads((yield from self.whole(_ANY)))
        before_value = rf"[^,{{}}<\n]{{1,256}}?(?=\s*:\s*(?:{self._quotes}|[{{\[]|{_SCALAR}\s*[,}}]))"
        for key in [*[before_value] * bool(self._syntax.quote), rf"{BARE_KEY}(?=\s*{assign})"]:
            if found := (yield from self._scanner.take(key)):
                return found[0]
        raise Malformed

    def _spills(self, count: int) -> Reading[bool]:
        """Whether more arguments follow a brace that closed them too early."""
        if found := (yield from self._scanner.take(_SPILL)):
            self._write(", " if count else "")
        return bool(found)

    def _items(self, schema: Schema, closer: str, depth: int) -> Reading[None]:
        self._write("[")
        count = 0
        while (yield from self._goes_on(closer, count)):
            yield from self.value(schema.item(count), depth)
            count += 1
        self._write("]")

    def _goes_on(self, closer: str, count: int) -> Reading[bool]:
        if (yield from self._scanner.take(rf"\s*(?:,\s*)?\{closer}")):
            return False
        if not (yield from self._scanner.take(r"\s*,\s*" if count else r"\s*")):
            raise Malformed
        self._write(", " if count else "")
        return True

    def _string(self) -> Reading[None]:
        scanner = self._scanner
        opened = yield from scanner.take(self._quotes)
        assert opened is not None
        end = regex.escape(opened[0])
        stops = end if opened[0] == self._syntax.quote else rf"{end}|\\"
        self._write('"')
        while True:
            yield from scanner.pass_until(stops, self._write_text)
            if (yield from scanner.take(end)):
                return self._write('"')
            if not scanner.rest:
                raise Malformed
            if escape := (yield from scanner.take(_ESCAPE)):
                byte = escape["byte"] and f"\\u00{escape['byte']}"
                self._write(escape[0] if escape["json"] else byte or escape["apostrophe"] or "\\\\")
            else:
                scanner.pass_on(1, self._write_text)

    def _write_text(self, text: str) -> None:
        self._write(as_json(text)[1:-1])


def typed(text: str, schema: Schema, depth: int = 0) -> str:
    """The JSON for a text: a value of another type if the schema allows that and the text spells one, else a string."""
    if (others := schema.types - {"string"}) and not schema.lists(text):
        scanner, parts = Scanner(text, ended=True), list[str]()
        try:
            finished(Values(scanner, parts.append).value(schema, depth))
            if not scanner.rest.strip() and type_of(json.loads(found := "".join(parts))) in others:
                return found
        except (Malformed, ValueError):  # Python refuses integers of thousands of digits
            pass
    return as_json(text)


def whole_arguments(text: str, schema: Schema) -> str:
    parts: list[str] = []
    finished(Values(Scanner(text, ended=True), parts.append).arguments(schema))
    return "".join(parts)


def _scalar(word: str, types: frozenset[str]) -> str:
    text = _WORDS.get(word, word)
    whole, _, fraction = text.partition(".")
    if word in _WORDS:
        kind = "null" if text == "null" else "boolean"
    else:
        kind = "integer" if text.lstrip("-").isdigit() else "number"
    if kind in types or kind == "null":
        return text
    if "integer" in types and set(fraction) == {"0"}:
        return whole
    if "string" in types:
        return as_json(word)
    return as_json(text == "1") if "boolean" in types and text in ("0", "1") else text
