"""Renders a chat in its template, and finds what the template would leave out."""

import functools
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import regex

from .formats import Calls
from .mending import find_mends, mended
from .messages import Chat, ChatError, Messages, Tools, results_in_order, standard_message, with_function
from .rewrites import ASIDE, Mend, with_instruction

Ending = Literal["ask", "close", "continue"]
"""Whether a prompt opens an answer, ends with its last message, or leaves that open."""
_ROLES = ("system", "user", "assistant", "tool")
_SWITCHES = ("enable_thinking", "thinking")
_MARK = uuid.uuid4().hex
_MARKS = re.compile(rf"{_MARK}(\d+)x", re.IGNORECASE)
_ASIDES = re.compile(rf"{ASIDE}(\d+)x")


class Rendering(NamedTuple):
    """A chat in its template.

    Attributes:
        opening: The text after the last message.
        dropped: The parts of the chat that the template passed over.
    """

    text: str
    tokens: list[int]
    opening: str
    dropped: list[ChatError]


def named_templates(templates: str | dict[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    """From any of the forms in which tokenizers keep them."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


class Renderer:
    """One chat template. `calls` is how its model writes them, if that is known."""

    def __init__(self, tokenizer: Any, source: str, calls: Calls | None, special_tokens: Mapping[str, str]) -> None:
        self.source, self._tokenizer, self._calls, self._special_tokens = source, tokenizer, calls, special_tokens
        self._instructing = ("system", "developer") if self._mentions("developer") else ("system",)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Tools | None,
        variables: Mapping[str, Any],
        ending: Ending,
        instruction: str = "",
    ) -> Rendering:
        """A second rendering, with a mark on each text and name, shows which of them the template passes over.

        An `instruction` is added to the system message.
        """

        def write(chat: Chat) -> str:
            ordered = results_in_order(with_instruction(chat.messages, instruction) if instruction else chat.messages)
            return self._write(mended(chat._replace(messages=ordered), self._mends), variables, ending)

        standard = [standard_message(message, f"messages.{index}") for index, message in enumerate(messages)]
        for message in standard:
            if message["role"] == "developer" and "developer" not in self._instructing:
                message["role"] = "system"
        try:
            marked, parts = _marked(Chat(standard, tools))
            text, probed = write(Chat(standard, tools)), write(marked)
            tokens = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        except Exception as error:  # a chat template may raise anything
            raise ChatError("messages", f"The prompt can't be made: {error}") from error
        pieces = _MARKS.split(probed)
        shown = {*map(int, pieces[1::2])}
        dropped = [part for index, part in enumerate(parts) if part is not None and index not in shown]
        return Rendering(text, tokens, pieces[-1], [*self._unknown(standard, "".join(pieces[::2])), *dropped])

    def reads(self, name: str) -> bool:
        """Whether the template has this word, as a variable or as a field."""
        return name in self._words

    @functools.cached_property
    def reasoning_switches(self) -> list[str]:
        """The variables with which the template turns its model's reasoning on and off."""

        def asked(name: str, value: bool) -> str:
            try:
                return self._write(Chat([{"role": "user", "content": "a"}]), {name: value}, "ask")
            except Exception:  # a chat template may raise anything
                return ""

        return [name for name in _SWITCHES if asked(name, True) != asked(name, False)]

    @functools.cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.source))

    @functools.cached_property
    def _mends(self) -> list[Mend]:
        return find_mends(lambda chat: self._write(chat, {}, "ask"), self._calls, self._instructing)

    def _write(self, chat: Chat, variables: Mapping[str, Any], ending: Ending) -> str:
        options = {**self._special_tokens, **variables, "chat_template": self.source, "tools": chat.tools}
        options |= {"add_generation_prompt": ending == "ask", "continue_final_message": ending == "continue"}
        text = self._tokenizer.apply_chat_template(chat.messages, tokenize=False, **options)
        return self._with_asides(text, chat.asides) if chat.asides else text

    def _with_asides(self, text: str, asides: tuple[str, ...]) -> str:
        assert self._calls is not None
        pieces, waiting = _ASIDES.split(text), dict(enumerate(asides))
        for at in range(1, len(pieces), 2):
            before, aside, pieces[at] = pieces[at - 1], waiting.pop(int(pieces[at]), None), ""
            if aside is not None and (opens := regex.search(f"(?r){self._calls.opens}", before)):
                pieces[at - 1] = before[: opens.start()] + self._calls.aside.format(aside) + before[opens.start() :]
        return "".join(pieces)

    def _unknown(self, messages: Messages, own_text: str) -> Iterator[ChatError]:
        for index, message in enumerate(messages):
            role, field = message["role"], f"messages.{index}"
            if "audio" in message:
                yield ChatError(f"{field}.audio", "Only text is supported.")
            if "function_call" in message and not self.reads("function_call"):
                yield ChatError(f"{field}.function_call", "This model's chat template would drop such calls.")
            if role not in _ROLES and not self._mentions(role) and role not in own_text:
                yield ChatError(f"{field}.role", f"This model's chat template doesn't know the role {role!r}.")

    def _mentions(self, word: str) -> bool:
        return f"'{word}'" in self.source or f'"{word}"' in self.source


class Renderers:
    """A model's chat templates, by name."""

    def __init__(
        self, tokenizer: Any, sources: Mapping[str, str], calls: Calls | None, special_tokens: Mapping[str, str]
    ) -> None:
        self._all = {name: Renderer(tokenizer, source, calls, special_tokens) for name, source in sources.items()}

    def choose(self, tools: Tools | None) -> Renderer | None:
        return (self._all.get("tool_use") if tools else None) or self._all.get("default")


def _marked(chat: Chat) -> tuple[Chat, list[ChatError | None]]:
    """With the error for each mark, should it not show. An empty text's mark only tells where its message ends."""
    parts: list[ChatError | None] = []

    def mark(text: Any, field: str, reason: str) -> str:
        parts.append(ChatError(field, f"This model's chat template {reason}.") if text else None)
        return f"{text}{_MARK}{len(parts) - 1}x"

    def named(entries: Tools, field: str, reason: str) -> Tools:
        return [with_function(one, name=mark(one["function"].get("name", ""), field, reason)) for one in entries]

    tools, messages = chat.tools and named(chat.tools, "tools", "doesn't show it any"), []
    for index, given in enumerate(chat.messages):
        message, role, field = dict(given), given["role"], f"messages.{index}"
        if "tool_calls" not in given:
            message["content"] = mark(given["content"], f"{field}.role", f"would drop this {role!r} message")
        else:
            message["tool_calls"] = named(given["tool_calls"], f"{field}.tool_calls", "would drop such calls")
            if given["content"]:
                message["content"] = mark(given["content"], f"{field}.content", "would drop the text beside a call")
        if role != "tool" and given.get("name"):
            message["name"] = mark(given["name"], f"{field}.name", "would drop this name")
        messages.append(message)
    return Chat(messages, tools), parts
