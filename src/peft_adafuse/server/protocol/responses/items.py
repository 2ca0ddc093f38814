"""Turns the items of a request's `input` into a chat's messages."""

import base64
from typing import Any

from ....chats.messages import Message, Messages, join_texts
from ...errors import bad_field

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_PACKED = "adafuse:"


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It needs no secret: they got the text too."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def full_name(namespace: Any, name: str) -> str:
    """A function in a namespace, as the model sees it. Chat templates know none."""
    return f"{namespace}.{name}" if namespace else name


def read_items(items: list[dict[str, Any]]) -> tuple[Messages, list[int]]:
    """With the index of each message's first item. The reasoning, text and calls of one answer are one message."""
    messages: Messages = []
    origins = []
    for index, item in enumerate(items):
        message = _message(item, f"input.{index}")
        if messages and _continues(last := messages[-1], message):
            for field in ("content", "reasoning_content"):
                last[field] = join_texts(last.get(field, ""), message.get(field, ""))
            last.setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
            origins.append(index)
    return messages, origins


def _continues(last: Message, message: Message) -> bool:
    if not last["role"] == message["role"] == "assistant":
        return False
    return bool(message.get("tool_calls") or last.get("tool_calls") or not last.get("content"))


def _message(item: dict[str, Any], place: str) -> Message:
    match item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference"):
        case "message":
            if item.keys() & {"tool_calls", "reasoning_content"}:
                raise bad_field(place, "Calls and reasoning are items of their own in this API.")
            return item | {"role": _string(item, "role", place), "content": _text(item, "content", place)}
        case "reasoning":
            return {"role": "assistant", "reasoning_content": _reasoning(item, place)}
        case "function_call":
            name = full_name(item.get("namespace"), _string(item, "name", place))
            function = {"name": name, "arguments": _string(item, "arguments", place)}
            call = {"id": _string(item, "call_id", place), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            return {
                "role": "tool",
                "tool_call_id": _string(item, "call_id", place),
                "content": _text(item, "output", place),
            }
        case "item_reference":
            raise bad_field(
                f"{place}.type", "This server stores nothing, so send the item and not an `item_reference`."
            )
        case kind:
            known = "`message`, `reasoning`, `function_call` and `function_call_output`"
            raise bad_field(f"{place}.type", f"The items may be {known}, and this is {kind!r:.80}.")


def _string(item: dict[str, Any], field: str, place: str) -> str:
    if not isinstance(value := item.get(field), str):
        raise bad_field(f"{place}.{field}", "It must be a string.")
    return value


def _text(item: dict[str, Any], field: str, place: str) -> str:
    if not isinstance(parts := item.get(field), list):
        return _string(item, field, place)
    texts = []
    for index, part in enumerate(parts):
        kind, own_place = part.get("type") if isinstance(part, dict) else None, f"{place}.{field}.{index}"
        if kind != "refusal" and kind not in _TEXT_PARTS:
            raise bad_field(f"{own_place}.type", f"Only text is supported, and this is {kind!r:.80}.")
        texts.append(_string(part, "refusal" if kind == "refusal" else "text", own_place))
    return " ".join(texts)


def _reasoning(item: dict[str, Any], place: str) -> str:
    if item.get("content"):
        return _text(item, "content", place)
    packed = item.get("encrypted_content") and _string(item, "encrypted_content", place)
    if item.get("summary") and not (packed or "").startswith(_PACKED):
        return _text(item, "summary", place)
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode() if packed else ""
    except ValueError:
        raise bad_field(f"{place}.encrypted_content", "It wasn't made by this server, so it can't be read.") from None
