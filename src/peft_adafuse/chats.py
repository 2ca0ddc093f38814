"""How messages and tools reach a chat template. The server and the readers of examples both render chats here."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
"""Clients and templates differ in what they call a message's reasoning."""
_ROLES = ("system", "user", "assistant", "tool")
_MARK = uuid.uuid4().hex
_MARKS = re.compile(rf"{_MARK}(\d+)x", re.IGNORECASE)
_TOOLS_VARIABLE = re.compile(r"""(?<![\w.'"])tools\b""")

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]]


class ChatError(ValueError):
    """What is wrong with a chat, and the field in which it is, such as `messages.2.role`."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(field, reason)
        self.field, self.reason = field, reason

    def __str__(self) -> str:
        return f"`{self.field}`: {self.reason}"


class Rendering(NamedTuple):
    """A chat in its template.

    Attributes:
        opening: The text after the last message.
        dropped: The parts of the chat that the template passed over.
    """

    tokens: list[int]
    opening: str
    dropped: list[ChatError]


def named_templates(templates: str | dict[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    """From any of the forms in which tokenizers keep them."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


def choose_template(templates: Mapping[str, str], tools: Tools | None) -> str | None:
    return (templates.get("tool_use") if tools else None) or templates.get("default")


def join_parts(content: Any) -> Any:
    """A message's `content`, with a list of parts as one text."""
    return " ".join(map(_text_of, content)) if isinstance(content, list) else content


def nest_function(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Some clients send a function's fields beside its `type`, as in OpenAI's Responses API."""
    if "function" in tool:
        return dict(tool)
    return {"type": tool.get("type", "function"), "function": {k: v for k, v in tool.items() if k != "type"}}


def standard_message(message: Mapping[str, Any], field: str) -> dict[str, Any]:
    """A message with one text as its `content`, its reasoning under every name, and its calls' arguments parsed."""
    fields = {name: value for name, value in message.items() if value is not None}
    try:
        fields["content"] = join_parts(fields.get("content", ""))
    except ValueError as error:
        raise ChatError(f"{field}.content", f"{error}.") from None
    if not isinstance(fields["content"], str):
        raise ChatError(f"{field}.content", f"It must be text; got {fields['content']!r:.80}.")
    fields["content"] = fields["content"] or fields.get("refusal", "")
    if reasoning := next(filter(None, map(fields.get, REASONING_NAMES)), None):
        fields = dict.fromkeys(REASONING_NAMES, reasoning) | fields
    if calls := fields.pop("tool_calls", None):
        try:
            fields["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            reason = "The prompt can't be made: each call needs a `function` with a `name`, and JSON `arguments`."
            raise ChatError(f"{field}.tool_calls", reason) from error
    return fields


def render_chat(
    tokenizer: Any,
    template: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Tools | None,
    variables: Mapping[str, Any],
    asks: bool = True,
) -> Rendering:
    """With `asks`, the tokens end by opening an answer.

    A second rendering, with a mark after each message's text, shows which of them the template passes over.
    """
    standard = [standard_message(message, f"messages.{index}") for index, message in enumerate(messages)]
    for message in standard:
        if message["role"] == "developer" and not _mentions(template, "developer"):
            message["role"] = "system"
    marked = [_marked(message, index) for index, message in enumerate(standard)]
    options = {**variables, "chat_template": template, "tools": tools, "add_generation_prompt": asks}
    try:
        tokens = tokenizer.apply_chat_template(standard, return_dict=True, **options)["input_ids"]
        pieces = _MARKS.split(tokenizer.apply_chat_template(marked, tokenize=False, **options))
    except Exception as error:  # a chat template may raise anything
        raise ChatError("messages", f"The prompt can't be made: {error}") from error
    dropped = [*_dropped(standard, {*map(int, pieces[1::2])}, "".join(pieces[::2]), template)]
    if tools and not _TOOLS_VARIABLE.search(template):
        dropped.insert(0, ChatError("tools", "This model's chat template doesn't show it any."))
    return Rendering(tokens, pieces[-1], dropped)


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal"):
        raise ValueError(f"only parts of the type 'text' are supported, and this is {kind!r:.40}")
    if not isinstance(text := part.get(kind), str):
        raise ValueError(f"a part of the type {kind!r} needs a string in `{kind}`")
    return text


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send arguments as a string, and chat templates take a dict."""
    function = call.get("function") or call
    name, arguments = function["name"], function["arguments"]
    parsed = {"name": name, "arguments": json.loads(arguments or "{}") if isinstance(arguments, str) else arguments}
    return {**call, "function": parsed} if call.get("function") else call | parsed


def _mentions(template: str, word: str) -> bool:
    return f"'{word}'" in template or f'"{word}"' in template


def _marked(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Many templates leave out the text beside a tool call, and some refuse it, so such a message gets no mark."""
    return message if "tool_calls" in message else {**message, "content": f"{message['content']}{_MARK}{index}x"}


def _dropped(messages: Messages, shown: set[int], own_text: str, template: str) -> Iterator[ChatError]:
    for index, message in enumerate(messages):
        role, field = message["role"], f"messages.{index}"
        if "audio" in message:
            yield ChatError(f"{field}.audio", "Only text is supported.")
        for name in ("tool_calls", "function_call"):
            if name in message and name not in template:
                yield ChatError(f"{field}.{name}", "This model's chat template would drop such calls.")
        if role not in _ROLES and not _mentions(template, role) and role not in own_text:
            yield ChatError(f"{field}.role", f"This model's chat template doesn't know the role {role!r}.")
        elif index not in shown and message["content"] and "tool_calls" not in message:
            yield ChatError(f"{field}.role", f"This model's chat template would drop this {role!r} message.")
