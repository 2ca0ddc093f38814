"""Brings a row's messages and tools into the form of a chat request, from OpenAI's files and from ShareGPT's."""

import json
from collections.abc import Mapping
from typing import Any

from ...chats.messages import Messages, Tools, nest_function, standard_message

_ROLES = {"human": "user", "function": "tool", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"), "assistant")
_KEYS = {"from": "role", "value": "content"}


def parsed(column: str, value: Any) -> Any:
    """A list or a dict, which a table's cell can only hold as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Its `{column}` is text that isn't JSON ({error}): {value!r:.80}.") from None


def read_messages(column: str, value: Any) -> Messages:
    if not isinstance(messages := parsed(column, value), list):
        raise ValueError(f"Its `{column}` must be a list of dicts with a `role` and a `content`; got {value!r:.80}.")
    return [_read_message(f"{column}.{index}", message) for index, message in enumerate(messages)]


def read_history(value: Any) -> Messages:
    """Alpaca's earlier turns."""
    pairs = parsed("history", value)
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return read_messages("history", pairs)
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return read_messages("history", [{"role": role, "content": text} for role, text in turns])


def read_tools(column: str, value: Any) -> Tools | None:
    if not isinstance(tools := parsed(column, value), list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise ValueError(f"Its `{column}` must be a list of dicts, one for each function; got {value!r:.80}.")
    return [nest_function(tool) for tool in tools] or None


def _read_message(field: str, given: Any) -> dict[str, Any]:
    pairs = given.items() if isinstance(given, Mapping) else ()
    message = {_KEYS.get(name := str(key).lower(), name): value for key, value in pairs if value is not None}
    says = message.keys() & {"content", "tool_calls", "function_call", "refusal"} or message == {"role": "assistant"}
    if not (isinstance(message.get("role"), str) and says):
        raise ValueError(
            f"Its `{field}` must be a dict with a `role` and a `content`, or with `from` and `value`; "
            f"got {given!r:.80}."
        )
    role = message["role"].strip().lower()
    calls = message.pop("content" if role == "function_call" else "function_call", None)
    if calls := parsed(field, calls):
        functions = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return standard_message(message | {"role": _ROLES.get(role, role)}, field)
