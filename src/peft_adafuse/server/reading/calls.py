"""Reads a run of tool calls, in any of the formats, from just after its opener."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...chats.formats import JSON, NAME, Calls, Literals, Tags
from ..schema import Schema
from .scanner import CutOff, Reading, Scanner
from .tags import TaggedArguments
from .values import Malformed, Values

CALL, ARGUMENTS = "call", "arguments"
FUNCTION_NAME = r"""[^\s<>"'(){}\[\]]{1,256}+"""
_FIELD = r"""\s*,?\s*["'](name|arguments|parameters|id|type)["']\s*:\s*"""
_TEXT = r"""\s*(?|"([^"\n]{0,256})"|'([^'\n]{0,256})')"""


class Signature(NamedTuple):
    """A function that may be called. With `is_strict`, a grammar holds its arguments to `parameters`."""

    parameters: Schema
    is_strict: bool


class CallRun:
    """A call goes out once it names a known function, and its arguments have begun. It can't be taken back after that.

    So arguments that are cut off or malformed go out as far as they were written, and aren't valid JSON.

    Args:
        write: Gets `CALL` with a name, and then `ARGUMENTS` with each piece of their JSON.
        most: How many calls to read.

    Attributes:
        begun: How many calls have gone out. `complete` counts those that have ended.
    """

    def __init__(
        self, syntax: Calls, functions: Mapping[str, Signature], write: Callable[[str, str], None], most: float
    ) -> None:
        self._syntax, self._functions, self._write, self._most = syntax, functions, write, most
        self._scanner = Scanner()
        self._reading = self._read()
        self.begun = self.complete = 0

    def add(self, text: str, ended: bool = False, cut_off: bool = False) -> str | None:
        """Once the run is over, returns the text that wasn't part of it."""
        self._scanner.add(text)
        self._scanner.ended, self._scanner.cut_off = ended, cut_off
        try:
            next(self._reading)
        except StopIteration:
            return self._scanner.rest
        except CutOff:
            pass
        return None

    def _read(self) -> Reading[None]:
        scanner, syntax = self._scanner, self._syntax
        scanner.mark()
        while (yield from self._object() if syntax.head is None else self._named(syntax.head)):
            if self.complete >= self._most or (yield from scanner.take(syntax.closes)):
                return
            if scanner.runs_into(syntax.closes):  # the answer ends before its last tags do
                return scanner.pass_on(len(scanner.rest), lambda _: None)
            scanner.mark()
            if syntax.again is None or not (yield from scanner.take(syntax.again)):
                break
        scanner.rewind()

    def _named(self, head: str) -> Reading[bool]:
        scanner, syntax = self._scanner, self._syntax
        found = yield from scanner.take(head.replace(NAME, f"(?P<name>{FUNCTION_NAME})"))
        if scanner.cut_off and not scanner.rest and found is not None and found["name"] not in self._functions:
            raise CutOff
        if found is None or (function := self._functions.get(found["name"])) is None:
            return False
        literals = syntax.arguments if isinstance(syntax.arguments, Literals) else JSON
        if isinstance(syntax.arguments, Tags):
            tagged = TaggedArguments(scanner, self._write_arguments, syntax, *function)
            if (yield from tagged.begin()):
                return (yield from self._call(found["name"], tagged.read()))
        unusual = '|"|null' * (syntax.arguments == JSON)
        if not (yield from scanner.look(rf"\s*(?:\{literals.brackets[0]}{unusual})")):
            return False
        values = Values(scanner, self._write_arguments, literals)
        return (yield from self._call(found["name"], values.arguments(function.parameters)))

    def _object(self) -> Reading[bool]:
        """Its fields may come in any order. With one that we don't know it is no call, as that may hold a value."""
        scanner, name, held, before = self._scanner, "", None, self.begun
        while field := (yield from scanner.look(_FIELD)):
            if self.begun > before and field[1] not in ("id", "type"):
                break
            yield from scanner.take(_FIELD)
            if field[1] in ("name", "id", "type"):
                if (text := (yield from scanner.take(_TEXT))) is None:
                    break
                name = text[1] if field[1] == "name" else name
            elif name in self._functions:
                values = Values(scanner, self._write_arguments)
                yield from self._call(name, values.arguments(self._functions[name].parameters))
            elif name or held is not None:
                return False
            else:
                try:
                    held = yield from Values(scanner, lambda _: None).whole(Schema({}))
                except Malformed:
                    return False
        closed = yield from scanner.take(r"\s*\}")
        if self.begun == before and closed and name in self._functions:
            values = Values(Scanner(held or "{}", ended=True), self._write_arguments)
            yield from self._call(name, values.arguments(self._functions[name].parameters))
        return self.begun > before

    def _call(self, name: str, arguments: Reading[None]) -> Reading[bool]:
        scanner, syntax = self._scanner, self._syntax
        scanner.release()
        self.begun += 1
        self._write(CALL, name)
        try:
            yield from arguments
        except Malformed:
            end = rf"{syntax.closes}\s*(?:{syntax.any_opener}|\Z)"
            while not (yield from scanner.look(end)) and scanner.rest:
                scanner.pass_on(1, self._write_arguments)
        self.complete += 1
        return True

    def _write_arguments(self, text: str) -> None:
        if text:
            self._write(ARGUMENTS, text)
