"""Messages and tools in one form, however a client or a data set wrote them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
"""Clients and templates differ in what they call a message's reasoning."""

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]


class Chat(NamedTuple):
    """What a chat template is given.

    Attributes:
        asides: Texts that the template has no place for. Each goes before the call whose name has its mark.
    """

    messages: Messages
    tools: Tools | None = None
    asides: tuple[str, ...] = ()


class ChatError(ValueError):
    """What is wrong with a chat, and the field in which it is, such as `messages.2.role`."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(field, reason)
        self.field, self.reason = field, reason

    def __str__(self) -> str:
        return f"`{self.field}`: {self.reason}"


def join_parts(content: Any) -> Any:
    """A message's `content`, with a list of parts as one text."""
    return " ".join(map(_text_of, content)) if isinstance(content, list) else content


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def nest_function(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Some clients send a function's fields beside its `type`, as in OpenAI's Responses API."""
    if "function" in tool:
        return dict(tool)
    return {"type": tool.get("type", "function"), "function": {k: v for k, v in tool.items() if k != "type"}}


def with_function(entry: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """A call or a tool, with other fields in its `function`."""
    return {**entry, "function": entry["function"] | changes}


def standard_message(message: Mapping[str, Any], field: str) -> Message:
    """A message with one text as its `content`, its reasoning under every name, and its calls' arguments parsed."""
    fields = {name: value for name, value in message.items() if value is not None}
    try:
        fields["content"] = join_parts(fields.get("content", ""))
    except ValueError as error:
        raise ChatError(f"{field}.content", f"{error}.") from None
    if not isinstance(fields["content"], str):
        raise ChatError(f"{field}.content", f"It must be text; got {fields['content']!r:.80}.")
    fields["content"] = join_texts(fields["content"], fields.pop("refusal", ""))
    if reasoning := next(filter(None, map(fields.get, REASONING_NAMES)), None):
        fields = dict.fromkeys(REASONING_NAMES, reasoning) | fields
    if calls := fields.pop("tool_calls", None):
        try:
            fields["tool_calls"] = [_standard_call(call) for call in calls]
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            reason = "The prompt can't be made: each call needs a `function` with a `name`, and JSON `arguments`."
            raise ChatError(f"{field}.tool_calls", reason) from error
    return fields


def results_in_order(messages: Messages) -> Messages:
    """Most templates show no ids, so a result's place is all that tells which call it answers. It gets its name too."""
    unanswered: dict[str, list[tuple[int, int, str]]] = {}
    ranked, last_other = [], 0
    for index, message in enumerate(messages):
        rank = (last_other, len(messages))
        if message["role"] != "tool":
            rank, last_other = (index, -1), index
            if message["role"] != "assistant":
                unanswered.clear()
            made: dict[str, list[tuple[int, int, str]]] = {}
            for at, call in reversed([*enumerate(message.get("tool_calls", ()))]):
                made.setdefault(str(call.get("id")), []).append((index, at, call["function"]["name"]))
            unanswered |= made
        elif "tool_call_id" in message and (calls := unanswered.get(str(message["tool_call_id"]))):
            caller, at, name = calls.pop()
            rank, message = (caller, at), {"name": name, **message}
        ranked.append((rank, message))
    return [message for _, message in sorted(ranked, key=lambda entry: entry[0])]


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal"):
        raise ValueError(f"only parts of the type 'text' are supported, and this is {kind!r:.40}")
    if not isinstance(text := part.get(kind), str):
        raise ValueError(f"a part of the type {kind!r} needs a string in `{kind}`")
    return text


def _standard_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send arguments as a string, and chat templates take a dict."""
    function = call.get("function") or call
    name, arguments = function["name"], function["arguments"]
    if not isinstance(name, str):
        raise TypeError("A call's name isn't a string.")
    parsed = {"name": name, "arguments": json.loads(arguments or "{}") if isinstance(arguments, str) else arguments}
    return {"type": "function", **call, **({} if call.get("function") else parsed), "function": parsed}
