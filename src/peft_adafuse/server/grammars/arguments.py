"""Holds a call's arguments to their schema, in the syntax that its model writes them in."""

import json
from collections.abc import Callable

import regex

from ...chats.formats import JSON, KEY, Literals, Tags, as_json
from ..reading.tags import TAG_KEY
from ..reading.values import BARE_KEY
from ..schema import NOTES, TYPES, Node, Schema, listed_values, types_of
from .rules import ANYTHING, SPACE, Inexpressible, Rules, either, escaped, pattern
from .strings import string_patterns, without

MAX_MEMBERS = 64
"""llguidance counts those that an object has had in one word."""
_OBJECT = NOTES | {"type", "properties", "required", "additionalProperties"}
_ARRAY = NOTES | {"type", "items"}
_PYTHON_WORDS = {"boolean": "/True|False/", "null": '"None"'}
_BRACKETS = {"object": r"\{", "array": r"[\[(]"}
_COMMA = pattern(r",\s*")

Member = Callable[[str | None, Schema], str]
"""The rule for one member, from its name and its schema. `None` is any name."""


def arguments_rule(rules: Rules, syntax: Literals | Tags, schema: Schema) -> str:
    if syntax == JSON:
        return _json_object(rules, schema)
    if len(schema.alternatives) != 1 or (unknown := schema.alternatives[0].keys() - _OBJECT):
        raise Inexpressible(
            "several alternatives" if len(schema.alternatives) != 1 else f"`{min(unknown):.40}` at its top"
        )
    if isinstance(syntax, Tags):
        return _members(rules, schema.part(schema.alternatives[0]), _Tagged(rules, syntax).member, "")
    return _Dialect(rules, syntax).object(schema.part(schema.alternatives[0]), syntax.brackets, syntax.assign)


def _json_object(rules: Rules, schema: Schema) -> str:
    """llguidance's own JSON has members in the schema's order, so it serves only where we can't list them."""

    def member(name: str | None, own: Schema) -> str:
        return f"/{escaped(as_json(name))}{SPACE}:{SPACE}/ {rules.json(own)}"

    top, *others = schema.alternatives or [{}]
    if others or top.keys() - _OBJECT or top.get("additionalProperties") or not schema.names:
        return rules.json(schema)
    try:
        members = _members(rules, schema.part(top), member, pattern(r"\s*,\s*"))
    except Inexpressible:
        return rules.json(schema)
    return rf"/\{{{SPACE}/ {members} /{SPACE}\}}/"


def _members(rules: Rules, schema: Schema, member: Member, separator: str) -> str:
    """Each once, in any order, since a model that had to skip one could never come back to it."""
    declared, required = schema.node.get("properties", {}), schema.node.get("required", [])
    if not (
        isinstance(declared, dict) and isinstance(required, list) and all(isinstance(one, str) for one in required)
    ):
        raise Inexpressible("malformed `properties` or `required`")
    names = [name for name in dict.fromkeys([*required, *declared]) if declared.get(name) is not False]
    if not {*required} <= {*names}:
        raise Inexpressible("a required property that can't exist")
    if len(names) > MAX_MEMBERS:
        raise Inexpressible(f"an object with over {MAX_MEMBERS} properties")
    if not names:
        if declared or schema.node.get("additionalProperties") is False:
            return '""'
        one = rules.rule(member(None, schema.member("")))
        return f"({one} ({separator} {one})*)?"
    each, rest = [rules.rule(member(name, schema.member(name))) for name in names], rules.name()
    later = [f"{separator} {one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(each)]
    rules.define(f"{rest}::_", " | ".join([f'"" %if is_ones([0:{len({*required})}])' if required else '""', *later]))
    return either(*(f"{one} {rest}::{1 << bit:#x}" for bit, one in enumerate(each))) + "?" * (not required)


def _scalars(rules: Rules, node: Node, schema: Schema, types: frozenset[str]) -> list[str]:
    """In JSON, or as Python writes them, which many templates do."""
    return (
        [rules.json(schema.part({"allOf": [node], "type": sorted(types)})), *_python_words(node, types)]
        if types
        else []
    )


def _python_words(node: Node, types: frozenset[str]) -> list[str]:
    return [word for kind, word in _PYTHON_WORDS.items() if kind in types and listed_values(node) is None]


def _texts(node: Node) -> str | None:
    """A terminal for the strings of an alternative, or `None` if any will do."""
    if (listed := listed_values(node)) is not None:
        return either(*(f"/{escaped(one)}/" if one else '""' for one in listed if isinstance(one, str)))
    return " & ".join(string_patterns(node)) or None


def _allows_text(node: Node) -> bool:
    return "string" in types_of(node) and any(isinstance(one, str) for one in listed_values(node) or [""])


class _Tagged:
    def __init__(self, rules: Rules, syntax: Tags) -> None:
        self._rules, self._syntax = rules, syntax
        self._pad = r"/\n?/" * syntax.padded

    def member(self, name: str | None, schema: Schema) -> str:
        if name is not None and not (regex.fullmatch(TAG_KEY, name) and name == name.strip()):
            raise Inexpressible(f"the name {name!r:.40}")
        key = self._syntax.key.replace(KEY, TAG_KEY if name is None else escaped(name))
        return f"{pattern(key)} {self._value(schema)}"

    def _value(self, schema: Schema) -> str:
        """The reader takes what begins like an object or an array for one, so a string may not begin so."""
        rules, close = self._rules, escaped(self._syntax.close)
        end, options = f"{self._pad} /{close}/", []
        is_free = any(_allows_text(node) and _texts(node) is None for node in schema.alternatives)
        containers = {*_BRACKETS} & schema.types if schema.types != TYPES else set()
        if is_free and not containers:
            return rules.up_to(close)
        unlike = "".join(f" & ~/\\s*{_BRACKETS[kind]}{ANYTHING}/" for kind in sorted(containers))
        for node in schema.alternatives:
            if _allows_text(node):
                if (texts := _texts(node)) is None:
                    options.append(rules.shortest(f"/{ANYTHING}{close}/{unlike}"))
                else:
                    unpadded = r" & ~/\n(?s:.*)|(?s:.*)\n/" * self._syntax.padded
                    options.append(rules.terminal(f"({texts} & {without(self._syntax.close)}{unpadded}{unlike}) {end}"))
            others = types_of(node) & containers if is_free else types_of(node) - {"string"}
            options += [f"{one} {rules.terminal(end)}" for one in _scalars(rules, node, schema, others)]
        if not options:
            raise Inexpressible("a value that can't exist")
        return f"{self._pad} {either(*options)}"


class _Dialect:
    """Where a value can't be held to its schema in the dialect, it is written in JSON, which the reader takes too."""

    def __init__(self, rules: Rules, syntax: Literals) -> None:
        self._rules, self._quote = rules, syntax.quote
        self._values: dict[str, str] = {}

    def object(self, schema: Schema, brackets: str = "{}", assign: str = ":", depth: int = 0) -> str:
        def member(name: str | None, own: Schema) -> str:
            key = r"[-.\w]+" if name is None else escaped(name if regex.fullmatch(BARE_KEY, name) else as_json(name))
            return f"/{key}{assign} ?/ {self._value(own, depth + 1)}"

        return f'"{brackets[0]}" {_members(self._rules, schema, member, _COMMA)} "{brackets[1]}"'

    def _value(self, schema: Schema, depth: int) -> str:
        if self._quote is None or depth > 8:
            words = [word for node in schema.alternatives for word in _python_words(node, types_of(node))]
            return either(self._rules.json(schema), *words)
        if (name := self._values.get(key := json.dumps(schema.node))) is None:
            name = self._values[key] = self._rules.name()
            options = [one for node in schema.alternatives for one in self._options(schema.part(node), depth)]
            self._rules.define(name, either(*options) if options else self._rules.json(schema))
        return name

    def _options(self, schema: Schema, depth: int) -> list[str]:
        assert self._quote is not None
        node, rules, quote = schema.node, self._rules, escaped(self._quote)
        options, left = [], types_of(node) - {"string"}
        if _allows_text(node):
            texts = _texts(node)
            body = (
                rules.up_to(quote) if texts is None else rules.terminal(f"({texts} & {without(self._quote)}) /{quote}/")
            )
            options.append(f"/{quote}/ {body}")
        if "object" in left and node.keys() <= _OBJECT:
            options, left = [*options, self.object(schema, depth=depth)], left - {"object"}
        if (
            "array" in left
            and node.keys() <= _ARRAY | {"minItems", "maxItems"}
            and not isinstance(node.get("items"), list | bool)
        ):
            options, left = [*options, self._array(schema, depth)], left - {"array"}
        return options + _scalars(rules, node, schema, left)

    def _array(self, schema: Schema, depth: int) -> str:
        least, most = schema.node.get("minItems", 0), schema.node.get("maxItems")
        if not (type(least) is int and type(most) in (int, type(None))):
            raise Inexpressible("malformed `minItems` or `maxItems`")
        item = self._value(schema.item(0), depth + 1)
        more = "" if most == 1 else f"({_COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return '"[" "]"' if most == 0 else f'"[" ({item} {more}){"?" * (least == 0)} "]"'
