"""For learning what a chat template writes: render chats of known messages, and see what the results share."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

_Text = TypeVar("_Text", str, list[int])
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
"""Mistral's templates take only an id of nine characters."""


def probe_message(role: str, text: str) -> dict[str, Any]:
    """The role `"call"` gives an assistant's call of the tool `f`, without the text. `"tool"` answers that call."""
    if role == "call":
        return {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    return {"role": role, "content": text} | ({"name": "f", "tool_call_id": _CALL["id"]} if role == "tool" else {})


def shared_length(*sequences: Sequence[Any]) -> int:
    """Of their common start."""
    return sum(1 for _ in itertools.takewhile(lambda items: len({*items}) == 1, zip(*sequences, strict=False)))


def shared_start(first: _Text, *others: _Text) -> _Text:
    return first[: shared_length(first, *others)]
