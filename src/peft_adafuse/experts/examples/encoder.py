"""Turns examples into tokens, and those into batches."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...chats.formats import find_format
from ...chats.messages import ChatError, Messages
from ...chats.probes import shared_length, shared_start
from ...chats.rendering import Renderers, named_templates
from ...tuner.passes.balance import IGNORED_LABEL
from .rows import Example
from .templated import Markers, TemplatedText, looks_templated

ROWS_AT_ONCE, TOKENS_AT_ONCE = 16, 2048


class Tokens(NamedTuple):
    """A text's ids, of which those from `start` on count: for a loss, or for a fit."""

    ids: list[int]
    start: int = 0

    @property
    def prompt(self) -> list[int]:
        """A text that counts from its start is all prompt."""
        return self.ids[: self.start or None]


class Encoder:
    """A tokenizer, with the two forms in which a model meets a text. Each form is cut to `longest` tokens.

    Attributes:
        preamble: The tokens that the chat template puts ahead of whatever a user writes; `None` without a template.
    """

    def __init__(self, tokenizer: Any, longest: int) -> None:
        if not callable(tokenizer) or not hasattr(tokenizer, "eos_token_id"):
            raise TypeError(f"`tokenizer` must be the model's tokenizer itself; got {tokenizer!r:.80}.")
        self.tokenizer, self._longest = tokenizer, longest
        self._templates = named_templates(getattr(tokenizer, "chat_template", None))
        calls = find_format("".join(self._templates.values())).calls
        self._renderers = Renderers(tokenizer, self._templates, calls, {})
        self._markers: Markers | None = None
        self.preamble: list[int] | None = None
        if "default" in self._templates:
            first, second = (self._chat(Example(text)).ids for text in ("a", "1 2"))
            self.preamble = shared_start(first, second)
            self._markers = Markers.of(tokenizer, self._templates["default"])

    def plain(self, example: Example) -> Tokens:
        """Without the chat template. The answer counts, if there is one."""
        return self._cut(self._plain(example))

    def chat(self, example: Example) -> Tokens:
        """As the server would send it. The answer counts, if there is one."""
        return self._cut(self._chat(example))

    def is_chat(self, example: Example) -> bool:
        """Whether it came as a chat that this tokenizer can render: as messages, or already in the template."""
        return self.preamble is not None and (example.messages is not None or self._templated(example) is not None)

    def as_given(self, example: Example) -> Tokens:
        """Whole, however long it is."""
        return self._chat(example) if self.is_chat(example) else self._plain(example)

    def for_loss(self, name: Any, examples: Sequence[Example]) -> list[Tokens]:
        """Each as it was given, with one warning for those of the set `name` that don't fit."""
        whole = [self.as_given(example) for example in examples]
        long = {number: text for number, text in enumerate(whole, start=1) if len(text.ids) > self._longest}
        if long:
            left_out = sum(text.start >= self._longest for text in long.values())
            numbers = ", ".join(map(str, itertools.islice(long, 10))) + ", ..." * (len(long) > 10)
            warnings.warn(
                f"Of the {len(whole)} examples of {name!r}, these are longer than the context of {self._longest} "
                f"tokens: {numbers}. Cut short: {len(long) - left_out}. Left out of the loss, as the prompt alone "
                f"fills the context: {left_out}.",
                stacklevel=2,
            )
        return [self._cut(text) for text in whole]

    def in_both_forms(self, example: Example) -> list[Tokens]:
        """Everything counts but the preamble, which says nothing about the text."""
        forms = [Tokens(self.plain(example).ids)]
        if self.preamble is not None:
            forms.append(Tokens(ids := self.chat(example).ids, shared_length(ids, self.preamble)))
        return forms

    def _cut(self, text: Tokens) -> Tokens:
        return Tokens(text.ids[: self._longest], text.start)

    def _plain(self, example: Example) -> Tokens:
        if templated := self._templated(example):
            example = Example(templated.prompt, templated.answer)
        elif self.preamble is None and (example.tools or any("tool_calls" in one for one in example.messages or ())):
            warnings.warn("The tokenizer has no chat template, so `tools` and `tool_calls` are left out.", stacklevel=1)
        start, end = self.tokenizer.bos_token, self.tokenizer.eos_token_id
        prompt = self.tokenizer(example.prompt)["input_ids"]
        if start and example.prompt.startswith(start):  # the text has its own
            prompt = self._ids(example.prompt)
        if example.answer is None:
            return Tokens(prompt)
        answer = self._ids(example.answer)
        return Tokens([*prompt, *answer, *([] if end is None or answer[-1:] == [end] else [end])], len(prompt))

    def _chat(self, example: Example) -> Tokens:
        if templated := self._templated(example):
            ids = self._ids(templated.whole)
            return Tokens(ids, 0 if templated.answer is None else shared_length(ids, self._ids(templated.asking)))
        turns = [("user", example.prompt), *([] if example.answer is None else [("assistant", example.answer)])]
        messages = example.messages or [{"role": role, "content": text.strip()} for role, text in turns]
        ids = self._render(example, messages, asks=messages[-1]["role"] != "assistant")
        return Tokens(ids, 0 if example.answer is None else self._answer_start(example, messages[:-1], ids))

    def _answer_start(self, example: Example, earlier: Messages, ids: list[int]) -> int:
        asking = self._render(example, earlier, asks=True)
        start = shared_length(ids, asking)
        if start < len(asking) and start < shared_length(asking, self._render(example, earlier, asks=False)):
            # Once a chat is answered, Mistral's templates drop its system message and gpt-oss's its earlier reasoning.
            other = {"role": "assistant", "content": "\N{SNOWMAN}"}
            return max(start, shared_length(ids, self._render(example, [*earlier, other], asks=False)))
        return start

    def _templated(self, example: Example) -> TemplatedText | None:
        if example.messages is not None:
            return None
        found = self._markers.read(example.prompt, example.answer) if self._markers else None
        if found is None and self._markers and looks_templated(example.prompt):
            warnings.warn(
                "Some examples have been through another model's chat template, so its markers are read as part of "
                "their text. Give them as `messages`.",
                stacklevel=1,
            )
        return found

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _render(self, example: Example, messages: Messages, asks: bool) -> list[int]:
        if (renderer := self._renderers.choose(example.tools)) is None:
            raise ValueError("The tokenizer has no chat template.")
        try:
            rendering = renderer.render(messages, example.tools, example.variables or {}, "ask" if asks else "close")
        except ChatError as error:
            raise ValueError(f"The chat template refuses {messages!r:.200}. {error}") from error
        for part in rendering.dropped:
            warnings.warn(f"A part of some examples is left out. {part}", stacklevel=1)
        return rendering.tokens


def in_batches(texts: Sequence[Tokens]) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Batches of texts of like length, padded on the right, each with the indices of its texts."""
    waiting = sorted((index for index, text in enumerate(texts) if text.ids), key=lambda index: -len(texts[index].ids))
    while waiting:
        width = len(texts[waiting[0]].ids)
        count = max(1, min(ROWS_AT_ONCE, TOKENS_AT_ONCE // width))
        indices, waiting = waiting[:count], waiting[count:]
        own = [texts[index] for index in indices]
        ids, places = torch.tensor([text.ids + [0] * (width - len(text.ids)) for text in own]), torch.arange(width)
        real = places < torch.tensor([len(text.ids) for text in own])[:, None]
        counted = real & (places >= torch.tensor([text.start for text in own])[:, None])
        labels = ids.masked_fill(~counted, IGNORED_LABEL)
        yield indices, {"input_ids": ids, "attention_mask": real.long(), "labels": labels}
