"""Writes the grammar for `response_format` and for required tool calls, in llguidance's Lark syntax."""

import json
from typing import Any

from ..errors import bad_field
from ..vocabulary import Vocabulary
from .chat_body import Tool
from .formats import CALL_CLOSE, CALL_OPEN

MAX_SCHEMA_BYTES = 64 << 10
MAX_SCHEMA_DEPTH = 32
"""Of objects and arrays within each other, in the schema's own JSON."""
_SPACE = r"( |\n\n?[ \t]{0,16})"
"""Enough for indented JSON. Without a bound, a model can fill its whole answer with white space."""
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def write_grammar(schema: dict[str, Any] | None, tools: list[Tool], many_calls: bool, vocabulary: Vocabulary) -> str:
    """The answer is JSON that follows `schema`, or else calls of `tools`.

    A call is `{"name": ..., "arguments": ...}`. It stands in `<tool_call>` tags if the model has tokens for them, or if
    it must be told apart from a JSON answer.
    """
    _check([schema or {}], "response_format")
    rules = {} if schema is None else {"answer": _json(schema)}
    starts = list(rules)
    if tools:
        _check([tool.function.parameters or {} for tool in tools] + [schema or {}], "tools")
        for index, tool in enumerate(tools):
            name = json.dumps(json.dumps(tool.function.name, ensure_ascii=False), ensure_ascii=False)
            rules[f"arguments_{index}"] = _json({"type": "object", **(tool.function.parameters or _NO_PARAMETERS)})
            rules[f"tool_{index}"] = rf'{name} "," SPACE? "\"arguments\":" SPACE? arguments_{index}'
        any_tool = " | ".join(f"tool_{index}" for index in range(len(tools)))
        call = rf'"{{" SPACE? "\"name\":" SPACE? ({any_tool}) SPACE? "}}"'
        if schema is not None or CALL_OPEN in vocabulary.added:
            call = f"{_tag(CALL_OPEN, vocabulary)} SPACE? {call} SPACE? {_tag(CALL_CLOSE, vocabulary)}"
        rules["call"] = call
        starts.append("call (SPACE? call)*" if many_calls else "call")
    rules |= {"start": f"SPACE? ({' | '.join(starts)})", "SPACE": f"/{_SPACE}/"}
    return "".join(f"{name}: {rule}\n" for name, rule in rules.items())


def _tag(text: str, vocabulary: Vocabulary) -> str:
    return f"<[{token}]>" if (token := vocabulary.added.get(text)) in vocabulary.special else f'"{text}"'


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': {'whitespace_pattern': f'{_SPACE}?'}})}"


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
