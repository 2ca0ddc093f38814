"""The grammar of an answer that must be JSON or calls."""

from typing import Any

from ...chats.formats import Calls, Format
from ..errors import bad_field
from ..reading.reader import Expected
from ..schema import Schema
from ..vocabulary import Vocabulary
from .calls import object_rule, run_rule
from .limits import check_functions, check_schemas
from .rules import SPACE, Inexpressible, Rules, either, escaped, pattern


def json_grammar(schema: dict[str, Any]) -> str:
    check_schemas([schema], "response_format")
    rules = Rules()
    return rules.text(f"/{SPACE}/ {rules.json(Schema(schema))}")


def answer_grammar(
    schema: dict[str, Any] | None, expected: Expected, format: Format, opening: str, vocabulary: Vocabulary
) -> str:
    """The model may reason. Then it writes JSON that follows `schema`, or else calls."""
    check_schemas([schema or {}], "response_format")
    check_functions(expected, schema)
    rules, starts = Rules(), []
    if schema is not None:
        header = "" if format.answer is None else f"{pattern(format.answer)}?"
        starts.append(f"{header} {rules.json(Schema(schema))}")
    starts += filter(None, (_calls(rules, syntax, expected) for syntax in expected.syntaxes))
    return rules.text(f"/{SPACE}/ {_reasoning(rules, format, expected, opening, vocabulary)} {either(*starts)}")


def _calls(rules: Rules, syntax: Calls, expected: Expected) -> str | None:
    if expected.is_either and syntax.bare is not None:
        tag, field = syntax.bare
        run = f"{pattern(tag)}? {object_rule(rules, field, expected)}"
    else:
        try:
            if (rest := run_rule(rules, syntax, expected, skips=syntax is not expected.syntaxes[-1])) is None:
                return None
        except Inexpressible as error:
            raise bad_field("tools", str(error)) from None
        run = f"{pattern(syntax.opens)} {rest}"
    return f"({run} /{SPACE}/){'' if expected.one_call else '+'}"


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
