"""What a JSON schema allows at one place, however it is written. It may be malformed, as nothing has checked it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
NOTES = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable", "discriminator"}
    | {"$schema", "$id", "$comment", "$defs", "definitions"}
)
"""Keywords that forbid nothing."""
INEXACT = "inexact"
"""A keyword of our own, in an alternative that allows more than the schema does."""
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_MOST_NODES = 128
_PYTHON_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}

Node = dict[str, Any]


class Schema:
    """A node, and the whole schema that its `$ref`s point into."""

    def __init__(self, node: Any, root: Any = None) -> None:
        self.node, self.root = node, node if root is None else root

    @functools.cached_property
    def alternatives(self) -> list[Node]:
        """A value must follow one of these, which have no `$ref`, `allOf`, `anyOf` or `oneOf` at their top."""
        return self._expand(self.node, iter(range(_MOST_NODES)))

    @functools.cached_property
    def types(self) -> frozenset[str]:
        return frozenset().union(*map(types_of, self.alternatives)) or TYPES

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Of the members that it declares."""
        return frozenset(name for one in self.alternatives for name in _as(dict, one.get("properties")))

    @functools.cached_property
    def takes_any_text(self) -> bool:
        return any("string" in types_of(one) and one.keys() <= NOTES | {"type"} for one in self.alternatives)

    def lists(self, text: str) -> bool:
        """Whether this string is among its `enum` or `const` values."""
        return any(text in (listed_values(one) or ()) for one in self.alternatives)

    def member(self, name: str) -> "Schema":
        found = [own[name] for one in self.alternatives if name in (own := _as(dict, one.get("properties")))]
        for one in () if found else self.alternatives:
            others = [*_as(dict, one.get("patternProperties")).values(), one.get("additionalProperties")]
            found += [other for other in others if isinstance(other, dict)]
        return self._any_of(found)

    def item(self, index: int) -> "Schema":
        found = []
        for one in self.alternatives:
            first = _as(list, one.get("prefixItems", one.get("items")))
            found.append(first[index] if index < len(first) else one.get("items"))
        return self._any_of([one for one in found if isinstance(one, dict)])

    def _any_of(self, nodes: list[Any]) -> "Schema":
        return Schema(nodes[0] if len(nodes) == 1 else {"anyOf": nodes} if nodes else {}, self.root)

    def _expand(self, node: Any, budget: Iterator[int]) -> list[Node]:
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        if next(budget, None) is None:
            return [{INEXACT: True}]
        found = [{key: value for key, value in node.items() if key not in _COMBINING}]
        groups = [[one] for one in _as(list, node.get("allOf"))] + [
            _as(list, node.get(key)) for key in ("anyOf", "oneOf")
        ]
        for group in filter(None, [[self._target(node["$ref"])] if "$ref" in node else [], *groups][:_MOST_NODES]):
            options = [option for one in group[:_MOST_NODES] for option in self._expand(one, budget)]
            found = [*itertools.islice(itertools.starmap(_both, itertools.product(found, options)), _MOST_NODES)]
        return found

    def _target(self, reference: Any) -> Any:
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            start, *path = unquote(reference).split("/")
            node = {"#": self.root}[start]
            for step in path:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
            return node
        return {INEXACT: True}


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


def listed_values(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else _as(list, node.get("enum")) or None


def types_of(node: Node) -> frozenset[str]:
    """Of one alternative. `"number"` brings `"integer"`."""
    names = declared if isinstance(declared := node.get("type"), list) else [declared]
    found = {_PYTHON_NAMES.get(name, name) for name in names if isinstance(name, str)} & TYPES
    found = (
        found or {*map(type_of, listed_values(node) or ())} or {kind for key, kind in _IMPLIED.items() if key in node}
    )
    extra = ["integer"] * ("number" in found) + ["null"] * (node.get("nullable") is True)
    return frozenset(found.union(extra)) if found else TYPES


def _both(first: Node, second: Node) -> Node:
    both = second | first
    for key in first.keys() & second.keys() - NOTES:
        if first[key] == second[key]:
            continue
        both[INEXACT] = True
        if key == "properties":
            ours, theirs = _as(dict, first[key]), _as(dict, second[key])
            both[key] = ours | theirs | {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs}
        elif key == "type":
            both[key] = sorted(types_of(first) & types_of(second))
    return both


def _as(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else kind()
