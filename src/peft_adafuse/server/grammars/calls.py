"""The grammar of tool calls in a model's own syntax, from just after their opener."""

import regex

from ...chats.formats import NAME, Calls, as_json
from ..reading.calls import FUNCTION_NAME, Signature
from ..reading.reader import Expected
from ..schema import Schema
from .arguments import arguments_rule
from .rules import Inexpressible, Rules, either, escaped, pattern

_OBJECT_END = r'(?:, ?"id": ?"[0-9A-Za-z]{9}")?\s*\}'
"""Mistral's models give their calls an id."""
_CLOSED = {"type": "object", "additionalProperties": False}
_ANY_ARGUMENTS = Schema({"type": "object"})


def run_rule(rules: Rules, syntax: Calls, expected: Expected, skips: bool = False) -> str | None:
    """With `skips`, a function that this syntax can't hold to its schema is left to another. `None` if all are."""
    calls = []
    for name, function in expected.functions.items():
        try:
            calls.append(_call(rules, syntax, name, _held_to(function)))
        except Inexpressible as error:
            if not skips:
                raise Inexpressible(f"This model's calls can't be held to {error}, which {name!r:.80} has.") from None
    if not calls:
        return None
    call = either(*calls)
    more = "" if expected.one_call or syntax.again is None else f"({pattern(syntax.again)} {call})*"
    return rules.rule(f"{call} {more} {pattern(syntax.closes)}")


def object_rule(rules: Rules, field: str, expected: Expected) -> str:
    """A whole call that is a bare JSON object. Only as JSON can it share its first letters with a JSON answer."""

    def call(name: str, schema: Schema) -> str:
        members = {"name": {"const": name}, field: schema.node}
        return rules.json(schema.part({"properties": members, "required": [*members], **_CLOSED}))

    return either(*(call(name, _held_to(function)) for name, function in expected.functions.items()))


def _held_to(function: Signature) -> Schema:
    return function.parameters if function.is_strict else _ANY_ARGUMENTS


def _call(rules: Rules, syntax: Calls, name: str, schema: Schema) -> str:
    arguments = arguments_rule(rules, syntax.arguments, schema)
    if syntax.head is None:
        head = rf'\s*"name":\s*{escaped(as_json(name))},\s*"arguments":\s*'
        return rules.rule(f"{pattern(head)} {arguments} {pattern(_OBJECT_END)}")
    if not regex.fullmatch(FUNCTION_NAME, name):
        raise Inexpressible("a name with such characters")
    return rules.rule(f"{pattern(syntax.head.replace(NAME, escaped(name)))} {arguments}")
