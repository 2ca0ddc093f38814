"""The grammar of a whole answer: for `response_format`, for required calls, and for strict tools."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import regex

from ...chats.formats import NAME, Calls, Format, as_json
from ..errors import bad_field
from ..reading.calls import FUNCTION_NAME
from ..reading.reader import Expected
from ..schema import Schema
from ..vocabulary import Vocabulary
from .arguments import arguments_rule
from .rules import ANYTHING, SPACE, Inexpressible, Rules, either, escaped, pattern

MAX_SCHEMA_BYTES = 64 << 10
MAX_SCHEMA_DEPTH = 32
"""Of objects and arrays within each other, in the schema's own JSON."""
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_OBJECT_END = r'(?:, ?"id": ?"[0-9A-Za-z]{9}")?\s*\}'
"""Mistral's models give their calls an id."""
_LEADING_TAG = regex.compile(r"<[^>]*>|\\\[\w+\\\]")
_MENTIONING = escaped(" `'\"(")
_TELLING_LETTERS = 8
_ANY_ARGUMENTS = Schema({"type": "object"})


def json_grammar(schema: dict[str, Any]) -> str:
    _check([schema], "response_format")
    rules = Rules()
    return rules.text(f"/{SPACE}/ {rules.json(Schema(schema))}")


def answer_grammar(
    schema: dict[str, Any] | None, expected: Expected, format: Format, opening: str, vocabulary: Vocabulary
) -> str:
    """The model may reason. Then it writes JSON that follows `schema`, or else calls."""
    _check([schema or {}], "response_format")
    _check_functions(expected, schema)
    rules, starts = Rules(), []
    if schema is not None:
        header = "" if format.answer is None else f"{pattern(format.answer)}?"
        starts.append(f"{header} {rules.json(Schema(schema))}")
    for syntax in expected.syntaxes:
        try:
            calls = _calls(rules, syntax, expected, skips=syntax is not expected.syntaxes[-1])
        except Inexpressible as error:
            raise bad_field("tools", str(error)) from None
        if calls:
            run = rules.rule(f"{pattern(syntax.opens)} {_run(syntax, calls, expected.one_call)}")
            more = "" if expected.one_call or syntax.again else f"({run} /{SPACE}/)*"
            starts.append(f"{run} /{SPACE}/ {more}")
    return rules.text(f"/{SPACE}/ {_reasoning(rules, format, expected, opening, vocabulary)} {either(*starts)}")


def strict_grammar(expected: Expected) -> str:
    """Any text, in which a call follows its schema.

    A call must follow its opening tag, unless the tag is only mentioned, after a space or a quote. There the grammar
    waits for the whole opener, and lets the text go on if no function's name follows.
    """
    _check_functions(expected, None)
    rules, (syntax,) = Rules(), expected.syntaxes
    try:
        run = rules.rule(_run(syntax, _calls(rules, syntax, expected, skips=False), expected.one_call))
    except Inexpressible as error:
        raise bad_field("tools", f"{error} Send it without `strict`.") from None
    after_opener = run if syntax.head is None else either(run, _no_name(expected.functions))
    if (tag := _LEADING_TAG.match(syntax.opens)) is None:
        return rules.text(f"({rules.up_to(syntax.opens)} {after_opener})* /{ANYTHING}/")
    used = f"{rules.up_to(tag[0], f'(?:{ANYTHING}[^{_MENTIONING}])?')} {pattern(syntax.opens[tag.end() :])} {run}"
    mentioned = f"{rules.up_to(f'[{_MENTIONING}]{syntax.opens}')} {after_opener}"
    return rules.text(f"{either(used, mentioned)}* /{ANYTHING}/")


def _no_name(names: Iterable[str]) -> str:
    """Text up to its first letter that rules out all of these names."""
    following = defaultdict[str, set[str]](set)
    for name in names:
        for at, letter in enumerate(name[:_TELLING_LETTERS]):
            following[name[:at]].add(letter)
    options = (f"{escaped(start)}[^{escaped(''.join(sorted(letters)))}]" for start, letters in following.items())
    return f"/{'|'.join(options)}/"


def _reasoning(rules: Rules, format: Format, expected: Expected, opening: str, vocabulary: Vocabulary) -> str:
    """The model may begin to reason only with a token that is meant for it, and not if the prompt has ended that."""
    if format.reasoning is None:
        return ""
    start, end = format.reasoning
    rest = f"{rules.up_to(escaped(end))} /{SPACE}/"
    if expected.prefix == start:
        return rest
    token = max((text for text in vocabulary.added if start.startswith(text)), key=len, default=None)
    if token is None or opening.rstrip().endswith(end.strip()):
        return ""
    return f"(<[{vocabulary.added[token]}]> {pattern(escaped(start.removeprefix(token)))} {rest})?"


def _run(syntax: Calls, calls: list[str], one_call: bool) -> str:
    call = either(*calls)
    more = "" if one_call or syntax.again is None else f"({pattern(syntax.again)} {call})*"
    return f"{call} {more} {pattern(syntax.closes)}"


def _calls(rules: Rules, syntax: Calls, expected: Expected, skips: bool) -> list[str]:
    """With `skips`, a function that this syntax can't hold to its schema is left to another."""
    found = []
    for name, function in expected.functions.items():
        try:
            found.append(_call(rules, syntax, name, function.parameters if function.is_strict else _ANY_ARGUMENTS))
        except Inexpressible as error:
            if not skips:
                raise Inexpressible(f"This model's calls can't be held to {error}, which {name!r:.80} has.") from None
    return found


def _call(rules: Rules, syntax: Calls, name: str, schema: Schema) -> str:
    arguments = arguments_rule(rules, syntax.arguments, schema)
    if syntax.head is None:
        head = rf'\s*"name":\s*{escaped(as_json(name))},\s*"arguments":\s*'
        return rules.rule(f"{pattern(head)} {arguments} {pattern(_OBJECT_END)}")
    if not regex.fullmatch(FUNCTION_NAME, name):
        raise Inexpressible("a name with such characters")
    return rules.rule(f"{pattern(syntax.head.replace(NAME, escaped(name)))} {arguments}")


def _check_functions(expected: Expected, schema: dict[str, Any] | None) -> None:
    held = [function.parameters.node for function in expected.functions.values() if function.is_strict]
    _check([*held, schema or {}], "tools")


def _check(schemas: list[Any], param: str) -> None:
    if len(json.dumps(schemas, separators=(",", ":"), ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
        raise bad_field(param, f"The size of a request's schemas is limited to {MAX_SCHEMA_BYTES} bytes.")
    level = schemas
    for _ in range(MAX_SCHEMA_DEPTH):
        for node in level:
            for key in _REFERENCES if isinstance(node, dict) else ():
                if isinstance(target := node.get(key), str) and not target.startswith("#"):
                    raise bad_field(param, f"A `{key}` must point into its own schema, and not to {target!r:.80}.")
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise bad_field(param, f"The depth of a schema is limited to {MAX_SCHEMA_DEPTH} levels.")
