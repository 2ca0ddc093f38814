"""Turns arguments that stand between tags into JSON as they are written."""

import json
from collections.abc import Callable

import regex

from ...chats.formats import KEY, Calls, Tags, as_json
from ..schema import Schema
from .scanner import Reading, Scanner
from .values import typed

TAG_KEY = r'[^<>"\n]+'
_MAY_BE_LITERAL = r"""\s*(?:[-0-9{\[("']|true|false|null|True|False|None|\Z)"""


class TaggedArguments:
    """Those of one call. If a grammar holds it, `is_exact` turns off the mending of tags that the model left out."""

    def __init__(
        self, scanner: Scanner, write: Callable[[str], None], syntax: Calls, schema: Schema, is_exact: bool
    ) -> None:
        tags = syntax.arguments
        assert isinstance(tags, Tags)
        self._scanner, self._write, self._schema, self._is_exact = scanner, write, schema, is_exact
        self._pad, self._unseen = r"\n?" * tags.padded, {*schema.names}
        self._key, self._close = tags.key.replace(KEY, f"(?P<key>{TAG_KEY})"), self._pad + regex.escape(tags.close)
        self._end, self._opens = "|".join(filter(None, (syntax.closes, syntax.again))), syntax.any_opener

    def begin(self) -> Reading[bool]:
        """Whether the text at the scanner's place is such arguments, or the end of a call that has none."""
        found = yield from self._scanner.look(f"{self._key}|{self._end}")
        return bool(found) or self._scanner.runs_into(self._end)

    def read(self) -> Reading[None]:
        self._write("{")
        separator = ""
        while key := (yield from self._scanner.take(self._key + self._pad)):
            self._unseen.discard(name := key["key"].strip())
            self._write(f"{separator}{as_json(name)}: ")
            yield from self._value(name, self._schema.member(name), bool(key.groupdict().get("is_text")))
            separator = ", "
        self._write("}")

    def _value(self, name: str, schema: Schema, is_text: bool) -> Reading[None]:
        """A string goes out as it comes. Another value waits for its end, as it may still turn out to be text."""
        is_text = schema.types == {"string"} or (is_text and (schema.takes_any_text or not self._is_exact))
        if "string" in schema.types and (is_text or not (yield from self._scanner.look(_MAY_BE_LITERAL))):
            self._write('"')
            yield from self._pass_value(lambda text: self._write(as_json(text)[1:-1]))
            return self._write('"')
        texts = [(yield from self._whole_value())]
        found = typed(texts[0], schema)
        if self._is_exact and schema.takes_any_text and found[0] not in '"{[':  # which the grammar took for any text
            found = found if schema.surely_allows(json.loads(found)) else as_json(texts[0])
        if "array" in schema.types and "string" not in schema.types and isinstance(json.loads(found), str):
            while (key := (yield from self._scanner.look(self._key))) and key["key"].strip() == name:  # a tag an item
                yield from self._scanner.take(self._key + self._pad)
                texts.append((yield from self._whole_value()))
            if len(texts) > 1 or texts[0].lstrip()[:1] not in "[":
                found = f"[{', '.join(typed(text, schema.item(index)) for index, text in enumerate(texts))}]"
        self._write(found)

    def _whole_value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._pass_value(parts.append)
        return "".join(parts)

    def _pass_value(self, write: Callable[[str], None]) -> Reading[None]:
        """A tag ends a value only if the call goes on after it as a call does. Elsewhere it is part of the value."""
        scanner, following = self._scanner, f"{self._key}|{self._end}"
        stops = self._close if self._is_exact else f"{self._close}|{following}"
        while True:
            yield from scanner.pass_until(stops, write)
            if closed := (yield from scanner.take(self._close)):
                if (yield from scanner.look(following)) or scanner.runs_into(self._end):
                    return
                write(closed[0])
            elif not scanner.rest or (not self._is_exact and (yield from self._lacks_close())):
                return
            else:
                scanner.pass_on(1, write)

    def _lacks_close(self) -> Reading[bool]:
        """Whether an argument that is still due, or the answer's end, follows a value that has no closing tag."""
        if key := (yield from self._scanner.look(self._key)):
            return key["key"].strip() in self._unseen
        found = yield from self._scanner.look(rf"(?:{self._end})\s*(?:{self._opens}|\Z)")
        return bool(found) or self._scanner.runs_into(self._end)
