"""Refuses schemas that are too large or too deep, or that point elsewhere."""

import json
from typing import Any

from ..errors import bad_field
from ..reading.reader import Expected

MAX_SCHEMA_BYTES = 64 << 10
MAX_SCHEMA_DEPTH = 32
"""Of objects and arrays within each other, in the schema's own JSON."""
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def check_functions(expected: Expected, schema: dict[str, Any] | None) -> None:
    held = [function.parameters.node for function in expected.functions.values() if function.is_strict]
    check_schemas([*held, schema or {}], "tools")


def check_schemas(schemas: list[Any], param: str) -> None:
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
