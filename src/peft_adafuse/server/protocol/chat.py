"""Turns a request's messages into a prompt, and refuses it if the model would miss a part."""

import functools
import logging
from typing import Any

import transformers

from ...chats.formats import PLAIN, as_json, find_format
from ...chats.messages import REASONING_NAMES, ChatError, Tools, join_texts
from ...chats.rendering import Renderer, Renderers, Rendering, named_templates
from ...chats.rewrites import describe_tools
from ..errors import bad_field
from ..link import Served
from ..loras import Conventions
from ..reading.markup import Markup
from ..vocabulary import Vocabulary
from .chat_body import ChatBody

_BOOKKEEPING = {"id", "index", "type", "status", "phase", "annotations", "parsed", "cache_control"}
_BOOKKEEPING |= {"provider_specific_fields", "reasoning_details", "thinking_blocks"}
"""What clients leave in the messages that they send back. None of it was meant for the model."""
_CHECKED_BY_RENDERING = {"name", "audio", "function_call", *REASONING_NAMES}

logger = logging.getLogger(__name__)


class ChatTemplate:
    """How one model chats: the base, or a LoRA with conventions of its own.

    Attributes:
        end_tokens: The base's, the LoRA's own, and those with which its format waits for a tool.
    """

    def __init__(self, vocabulary: Vocabulary, served: Served, own: Conventions) -> None:
        self._vocabulary, tokenizer = vocabulary, vocabulary.tokenizer
        sources = own.chat_templates or named_templates(tokenizer.chat_template)
        self._format = find_format("".join(sources.values()), served.model_type, frozenset(vocabulary.added))
        self._renderers = Renderers(tokenizer, sources, self._format.calls, own.special_tokens)
        self._response_template = own.response_template or getattr(tokenizer, "response_template", None)
        waits = {vocabulary.added[text] for text in self._format.ends if text in vocabulary.added}
        ends = served.end_tokens | own.end_tokens | waits
        self.end_tokens = frozenset(end for end in ends if end < served.vocabulary_size)
        self._has_warned = False

    @functools.cached_property
    def markup(self) -> Markup:
        """How the model marks reasoning and tool calls. Only chats need it."""
        try:
            return Markup(self._format, self._response_template, self._vocabulary)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            message = f"Transformers {transformers.__version__} can't read this model's `response_template`: {error!r}"
            raise bad_field("messages", message) from error

    def render(self, body: ChatBody) -> Rendering:
        tools = [tool.given for tool in body.callable_tools()] or None
        if (renderer := self._renderers.choose(tools)) is None:
            raise bad_field("messages", "This model has no chat template. Send a `prompt` to `/v1/completions`.")
        _check_messages(body, renderer)
        prompt = _render(renderer, body, tools, _describe_answer(body))
        if tools and (unseen := [part for part in prompt.dropped if part.field == "tools"]):
            if not body.must_call:
                raise bad_field("tools", f"{unseen[0].reason} It can only be made to call, with `tool_choice`.")
            prompt = _render(renderer, body, None, describe_tools(PLAIN, tools))
        for part in prompt.dropped:
            raise bad_field(part.field, part.reason)
        self._check_effort(body, renderer, prompt)
        if tools and not (body.must_call or self._format.calls or self.markup.own_calls or self._has_warned):
            self._has_warned = True
            logger.warning(
                "The server doesn't know how this model writes tool calls, so they may come back as content."
            )
        return prompt

    def _check_effort(self, body: ChatBody, renderer: Renderer, prompt: Rendering) -> None:
        if body.reasoning_effort is None or renderer.reasoning_switches:
            return
        if body.reasoning_effort != "none":
            if not renderer.reads("reasoning_effort"):
                raise bad_field("reasoning_effort", "This model's chat template has no way to set it.")
        elif self._format.channels is not None or self.markup.known.prefix(prompt.opening, None):
            raise bad_field("reasoning_effort", "This model always reasons.")


def _render(renderer: Renderer, body: ChatBody, tools: Tools | None, instruction: str) -> Rendering:
    variables: dict[str, Any] = {}
    if (effort := body.reasoning_effort) is not None:
        variables = dict.fromkeys(renderer.reasoning_switches, effort != "none")
        if effort != "none" or not variables:  # a template with a switch may know no such level
            variables["reasoning_effort"] = effort
    variables |= body.chat_template_kwargs or {}
    messages = [message.model_dump() for message in body.messages]
    try:
        return renderer.render(messages, tools, variables, body.ending, instruction)
    except ChatError as error:
        if effort is not None:  # this raises unless the effort is what the template refuses
            _render(renderer, body.model_copy(update={"reasoning_effort": None}), tools, instruction)
        raise bad_field(error.field if effort is None else "reasoning_effort", error.reason) from error


def _check_messages(body: ChatBody, renderer: Renderer) -> None:
    for index, message in enumerate(body.messages):
        for name, value in (message.model_extra or {}).items():
            if value and name not in _BOOKKEEPING and name not in _CHECKED_BY_RENDERING and not renderer.reads(name):
                raise bad_field(f"messages.{index}.{name:.80}", "This model's chat template would drop this field.")


def _describe_answer(body: ChatBody) -> str:
    """A grammar enforces a schema, but its descriptions are meant for the model to read."""
    if body.must_call or body.response_format is None or (given := body.response_format.json_schema) is None:
        return ""
    if not given.description and '"description": "' not in as_json(given.definition):
        return ""
    return join_texts(
        "## Answer format", given.description or "", f"Answer in JSON of this schema:\n{as_json(given.definition)}"
    )
