"""Turns a request's messages into a prompt, and refuses it if the chat template would drop a part."""

import functools
from typing import Any, NamedTuple

import transformers

from ...chats import ChatError, choose_template, named_templates, render_chat
from ..errors import bad_field
from ..link import Served
from ..loras import Conventions
from ..vocabulary import Vocabulary
from .chat_body import ChatBody
from .formats import Markup, known_template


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
        tools = [tool.given for tool in body.callable_tools()] or None
        if (source := choose_template(self._sources, tools)) is None:
            raise bad_field("messages", "This model has no chat template. Send a `prompt` to `/v1/completions`.")
        effort = {} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort}
        variables = {**self._special_tokens, **effort, **(body.chat_template_kwargs or {})}
        messages = [message.model_dump() for message in body.messages]
        try:
            tokens, opening, dropped = render_chat(self._tokenizer, source, messages, tools, variables)
        except ChatError as error:
            raise bad_field(error.field, error.reason) from error
        for part in dropped:
            if part.field != "tools":
                raise bad_field(part.field, part.reason)
            if not body.must_call:
                raise bad_field("tools", f"{part.reason} It can only be made to call, with `tool_choice`.")
        return ChatPrompt(tokens, opening, tools)
