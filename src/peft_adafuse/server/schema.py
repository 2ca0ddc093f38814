"""What a JSON schema allows at one place, however it is written. It may be malformed, as nothing has checked it."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from operator import ge, gt, le, lt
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
_WORK_PER_BYTE, _MOST_WORK = 8, 1 << 17
"""In keywords and members that are copied. A few references to combinations could otherwise take minutes."""
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_PYTHON_NAMES = {kind.__name__: name for kind, name in _TYPE_OF.items()}
_BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}

Node = dict[str, Any]


class _Whole:
    """What the parts of one schema share."""

    def __init__(self, root: Any) -> None:
        self.root, self.known = root, dict[tuple[int, ...], "Schema"]()

    @functools.cached_property
    def work_left(self) -> int:
        """Worked out on first use, as most of a request's tools are never called."""
        return min(_MOST_NODES + _WORK_PER_BYTE * len(json.dumps(self.root)), _MOST_WORK)


class Schema:
    """A whole schema, or a part of one. Where it is too intricate, it allows anything."""

    def __init__(self, node: Any, whole: _Whole | None = None) -> None:
        self.node, self._whole = node, whole or _Whole(node)

    @property
    def root(self) -> Any:
        """What a `$ref` points into."""
        return self._whole.root

    def part(self, node: Any) -> "Schema":
        return Schema(node, self._whole)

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

    def surely_allows(self, scalar: Any) -> bool:
        """Whether an alternative allows a value that is no string, object or array, as far as we can check it."""

        def holds(key: str, limit: Any) -> bool:
            if key in _BOUNDS and type(scalar) in (int, float):
                return type(limit) in (int, float) and _BOUNDS[key](scalar, limit)
            return key not in ("multipleOf", INEXACT, "not", "if")

        def is_listed(node: Node) -> bool:
            return any(type_of(one) == kind and one == scalar for one in listed_values(node) or [scalar])

        kind = type_of(scalar)
        fitting = (one for one in self.alternatives if kind in types_of(one) and is_listed(one))
        return any(all(itertools.starmap(holds, one.items())) for one in fitting)

    def lists(self, text: str) -> bool:
        """Whether this string is among its `enum` or `const` values."""
        return any(text in (listed_values(one) or ()) for one in self.alternatives)

    def member(self, name: str) -> "Schema":
        found = [own[name] for one in self.alternatives if name in (own := _as(dict, one.get("properties")))]
        for one in () if found else self.alternatives:
            patterned = itertools.islice(_as(dict, one.get("patternProperties")).values(), _MOST_NODES)
            others = [*patterned, one.get("additionalProperties")]
            found += [other for other in others if isinstance(other, dict)]
        return self._any_of(found)

    def item(self, index: int) -> "Schema":
        found = []
        for one in self.alternatives:
            first = _as(list, one.get("prefixItems", one.get("items")))
            found.append(first[index] if index < len(first) else one.get("items"))
        return self._any_of([one for one in found if isinstance(one, dict)])

    def _any_of(self, nodes: list[Any]) -> "Schema":
        nodes, known = [*{id(node): node for node in nodes}.values()][:_MOST_NODES], self._whole.known
        if (key := tuple(map(id, nodes))) not in known:
            known[key] = self.part(nodes[0] if len(nodes) == 1 else {"anyOf": nodes} if nodes else {})
        return known[key]

    def _expand(self, node: Any, budget: Iterator[int]) -> list[Node]:
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        self._whole.work_left -= 1 + len(node)
        if next(budget, None) is None or self._whole.work_left < 0:
            return [{INEXACT: True}]
        found = [{key: value for key, value in node.items() if key not in _COMBINING}]
        groups = [[one] for one in _as(list, node.get("allOf"))] + [
            _as(list, node.get(key)) for key in ("anyOf", "oneOf")
        ]
        for group in filter(None, [[self._target(node["$ref"])] if "$ref" in node else [], *groups][:_MOST_NODES]):
            options = [option for one in group[:_MOST_NODES] for option in self._expand(one, budget)]
            pairs = [*itertools.islice(itertools.product(found, options), _MOST_NODES)]
            self._whole.work_left -= sum(map(_merging_work, pairs))
            if self._whole.work_left < 0:
                return [{INEXACT: True}]
            found = [*itertools.starmap(_both, pairs)]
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


def _merging_work(pair: tuple[Node, Node]) -> int:
    members = [len(_as(dict, node.get("properties"))) for node in pair]
    return sum(map(len, pair)) + sum(members) * all(members)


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
