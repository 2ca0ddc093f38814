"""Turns messages into a prompt, and makes sure that the chat template drops none of them."""

import functools
import json
import re
import uuid
from typing import Any, NamedTuple

import transformers

from ..errors import Refusal, bad_field
from ..link import Served
from ..loras import Conventions, named_templates
from ..vocabulary import Vocabulary
from .chat_body import ChatBody, Message
from .formats import FIELDS, REASONING, Markup, known_template

_ROLES = ("system", "user", "assistant", "tool")
_MARK = uuid.uuid4().hex
_MARKS = re.compile(rf"{_MARK}(\d+)x", re.IGNORECASE)


class ChatPrompt(NamedTuple):
    """A rendered chat. `opening` is the text after its last message, and `tools` are as the template got them."""

    tokens: list[int]
    opening: str
    tools: list[dict[str, Any]] | None


class ChatTemplate:
    """How one model chats: the base, or a LoRA with conventions of its own.

    Attributes:
        end_tokens: The base's, and the LoRA's own.
    """

    def __init__(self, vocabulary: Vocabulary, served: Served, own: Conventions) -> None:
        self._vocabulary, self._tokenizer, self._special_tokens = vocabulary, vocabulary.tokenizer, own.special_tokens
        self._sources = own.chat_templates or named_templates(self._tokenizer.chat_template)
        self.end_tokens = frozenset(end for end in served.end_tokens | own.end_tokens if end < served.vocabulary_size)
        self._response_template = (
            own.response_template
            or getattr(self._tokenizer, "response_template", None)
            or known_template(served.model_type, "".join(self._sources.values()))
        )

    @functools.cached_property
    def markup(self) -> Markup | None:
        """How the model marks reasoning and tool calls, if that is known. Only chats need it."""
        try:
            return None if self._response_template is None else Markup(self._response_template, self._vocabulary)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            message = f"Transformers {transformers.__version__} can't read this model's `response_template`: {error!r}"
            raise bad_field("messages", message) from error

    def render(self, body: ChatBody) -> ChatPrompt:
        """A second rendering, with a mark after each message's text, shows which of them the template passes over."""
        tools = [tool.given for tool in body.callable_tools()] or None
        if (source := (tools and self._sources.get("tool_use")) or self._sources.get("default")) is None:
            raise bad_field("messages", "This model has no chat template. Send a `prompt` to `/v1/completions`.")
        if tools and body.tool_mode == "auto" and "tools" not in source:
            raise bad_field("tools", "This model's chat template doesn't show it any, so it can only be made to call.")
        messages = [_for_template(message, f"messages.{index}", source) for index, message in enumerate(body.messages)]
        marked = [_marked(message, index) for index, message in enumerate(messages)]
        effort = {} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort}
        options = {**self._special_tokens, **effort, **(body.chat_template_kwargs or {})}
        options |= {"chat_template": source, "tools": tools, "add_generation_prompt": True}
        try:
            tokens = self._tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
            pieces = _MARKS.split(self._tokenizer.apply_chat_template(marked, tokenize=False, **options))
        except Exception as error:  # a chat template may raise anything
            raise Refusal(400, f"The prompt can't be made: {error}", param="messages") from error
        _check_shown(messages, shown={*map(int, pieces[1::2])}, own_text="".join(pieces[::2]), source=source)
        return ChatPrompt(tokens, pieces[-1], tools)


def _mentions(source: str, word: str) -> bool:
    return f"'{word}'" in source or f'"{word}"' in source


def _for_template(message: Message, place: str, source: str) -> dict[str, Any]:
    fields = {name: value for name, value in message.model_dump().items() if value is not None}
    fields["content"] = message.content or message.refusal or ""
    if message.role == "developer" and not _mentions(source, "developer"):
        fields["role"] = "system"
    for name in ("audio", "function_call"):
        if name in fields and not (name == "function_call" and name in source):
            raise bad_field(f"{place}.{name}", "This server doesn't support it.")
    names = [name for name, meaning in FIELDS.items() if meaning == REASONING]  # clients and templates differ
    if reasoning := next(filter(None, map(fields.get, names)), None):
        fields = dict.fromkeys(names, reasoning) | fields
    if fields.pop("tool_calls", None):
        fields["tool_calls"] = [_with_parsed_arguments(call, place) for call in message.tool_calls or ()]
        if "tool_calls" not in source:
            raise bad_field(f"{place}.tool_calls", "This model's chat template would drop them.")
    return fields


def _with_parsed_arguments(call: dict[str, Any], place: str) -> dict[str, Any]:
    """OpenAI's clients send arguments as a string, and chat templates take a dict."""
    try:
        function = call.get("function") or call
        name, arguments = function["name"], function["arguments"]
        parsed = {"name": name, "arguments": json.loads(arguments or "{}") if isinstance(arguments, str) else arguments}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        message = "The prompt can't be made: each call needs a `function` with a `name`, and JSON `arguments`."
        raise bad_field(f"{place}.tool_calls", message) from error
    return {**call, "function": parsed} if call.get("function") else call | parsed


def _marked(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Many templates leave out the text beside a tool call, and some refuse it, so such a message gets no mark."""
    return message if "tool_calls" in message else {**message, "content": f"{message['content']}{_MARK}{index}x"}


def _check_shown(messages: list[dict[str, Any]], shown: set[int], own_text: str, source: str) -> None:
    for index, message in enumerate(messages):
        role = message["role"]
        if role not in _ROLES and not _mentions(source, role) and role not in own_text:
            raise bad_field(f"messages.{index}.role", f"This model's chat template doesn't know the role {role!r}.")
        if index not in shown and message["content"] and "tool_calls" not in message:
            raise bad_field(f"messages.{index}.role", f"This model's chat template would drop this {role!r} message.")
