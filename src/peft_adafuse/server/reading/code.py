"""Tells whether a text ends inside Markdown's code, where a call is only an example."""

import re

_FENCE = re.compile(r"^\s*(`{3,}(?![^`]*`)|~{3,})|(`{3,})[\w+#-]*\s*$")
"""At a line's start, or else at its end, as models also write them."""
_TICKS = re.compile(r"`+")


def ends_in_code(text: str) -> bool:
    """A span's end can't be seen yet, so one counts only if its backticks are the last thing written."""
    fence, span = "", None
    for line in text.split("\n"):
        span = None
        for ticks in _TICKS.finditer(line):
            span = ticks if span is None else None if ticks[0] == span[0] else span
        if (found := _FENCE.search(line)) is None:
            continue
        mark = found[1] or found[2]
        if fence:
            fence, span = "" if mark.startswith(fence) else fence, None
        elif found[1] or (span is not None and span.start() == found.start(2)):
            fence = mark
    return bool(fence) or (span is not None and not span.string[span.end() :].strip())
