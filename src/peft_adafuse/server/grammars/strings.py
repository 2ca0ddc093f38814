"""Holds a string to its schema where it has no quotes and no escapes, so that llguidance's JSON doesn't apply."""

import re

from ..schema import INEXACT, NOTES, Node
from .rules import ANYTHING, Inexpressible, escaped, pattern

_LEAP_DAY = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])-02-29"
_DAYS = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:[0-9]{{4}}-(?:{_DAYS})|{_LEAP_DAY})"
_HOURS = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[-+]{_HOURS})"
_LABEL = "[0-9A-Za-z](?:[-0-9A-Za-z]{0,61}[0-9A-Za-z])?"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_CLOCK = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:[0-9]+W|{_CLOCK}|(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)(?:{_CLOCK})?)",
    "email": rf"[-+_0-9A-Za-z]+(?:\.[-+_0-9A-Za-z]+)*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": f"(?:{_GROUP}:){{7}}{_GROUP}|(?:{_GROUP}(?::{_GROUP}){{0,3}})?::(?:{_GROUP}(?::{_GROUP}){{0,2}})?",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][-+.0-9A-Za-z]*:(?:[-._~:/?#@!$&'()*+,;=0-9A-Za-z]|%{_HEX}{{2}})+",
}
"""Each allows the usual ways to write a value of its format, and nothing invalid."""
_OTHER_TYPES = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "items", "minItems"}
_OTHER_TYPES |= {"maxItems", "prefixItems", "properties", "required", "additionalProperties"}
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


def string_patterns(node: Node) -> list[str]:
    """A string of this alternative must match them all. Any string will do if there are none."""
    found = []
    for key, value in node.items():
        if key in ("minLength", "maxLength") and isinstance(value, int):
            found.append(f"/(?s:.{{{value},}})/" if key == "minLength" else f"/(?s:.{{0,{value}}})/")
        elif key == "pattern" and isinstance(value, str):
            found.append(pattern(_whole_match(value)))
        elif key == "format" and isinstance(value, str) and value in _FORMATS:
            found.append(pattern(_FORMATS[value]))
        elif key == INEXACT:
            raise Inexpressible("so intricate a combination of schemas")
        elif key != "type" and key not in NOTES | _OTHER_TYPES and not key.startswith("x-"):
            raise Inexpressible(f"`{key:.40}` on a string")
    return found


def without(text: str) -> str:
    return f"/{ANYTHING}/ & ~/{ANYTHING}{escaped(text)}{ANYTHING}/"


def _whole_match(source: str) -> str:
    """A schema's pattern is searched for, and a grammar's must cover the text."""
    starts, ends = source.startswith("^"), source.endswith("$") and not source.endswith(r"\$")
    inner = source[starts : len(source) - ends].replace("$|^", "|").replace(r"\s*", r"\s{0,}")
    inner = re.sub(r"\\.", lambda found: _ASCII_CLASSES.get(found[0], found[0]), inner)
    return f"{'' if starts else ANYTHING}(?:{inner}){'' if ends else ANYTHING}"
