"""Turns users' examples into tokens: strings, and rows with text, a prompt and a completion, or chat messages."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor

from ..tuner.balance import IGNORED_LABEL

ROWS_AT_ONCE, TOKENS_AT_ONCE = 16, 2048
KINDS = "a string, or a row with `text`, with `prompt` and `completion`, or with chat `messages`"
Messages = list[dict[str, Any]]


class Tokens(NamedTuple):
    """A text's ids, of which those from `start` on count: for a loss, or for a fit."""

    ids: list[int]
    start: int = 0


class Example(NamedTuple):
    """A text and perhaps its answer. If it came as a chat, `messages` hold both too."""

    prompt: str
    answer: str | None = None
    messages: Messages | None = None

    @classmethod
    def of(cls, given: Any) -> "Example":
        row: Any = {"text": given} if isinstance(given, str) else given
        if not isinstance(row, Mapping):
            raise TypeError(f"It must be {KINDS}; got {given!r:.80}.")
        row = {key: value for key, value in row.items() if value is not None}
        if "messages" in row:
            return cls._of_chat(row["messages"])
        if isinstance(row.get("prompt"), list) and isinstance(answer := row.get("completion", []), list):
            return cls._of_chat(row["prompt"] + answer)
        keys = ["prompt", "completion"] if "completion" in row else ["text" if "text" in row else "prompt"]
        if not row.keys() >= set(keys):
            raise ValueError(f"It must be {KINDS}, and has values for {list(row)!r:.200}.")
        for key in keys:
            if not isinstance(row[key], str):
                raise TypeError(f"Its `{key}` must be text; got {row[key]!r:.80}.")
        if not any(row[key].strip() for key in keys):
            raise ValueError("It is empty.")
        return cls(*(row[key] for key in keys))

    @classmethod
    def _of_chat(cls, messages: Any) -> "Example":
        if not (
            isinstance(messages, list) and messages and all(isinstance(m, Mapping) and "role" in m for m in messages)
        ):
            raise ValueError(
                f"Its messages must be a list of dicts with a `role` and a `content`; got {messages!r:.80}."
            )
        # Arrow gives all messages of a column the same keys, and fills the gaps with `None`.
        messages = [{"content": ""} | {key: value for key, value in m.items() if value is not None} for m in messages]
        texts = [_text_of(message["content"]) for message in messages]
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            return cls("\n".join([*texts[:-1], ""]), texts[-1], messages)
        return cls("\n".join(texts), None, messages)


def _text_of(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        return "".join(part.get("text") or "" for part in content)
    if not isinstance(content, str):
        raise TypeError(f"A message's `content` must be text; got {content!r:.80}.")
    return content


def is_batch(given: Any) -> bool:
    return isinstance(given, Mapping) and any(isinstance(given.get(k), Tensor) for k in ("input_ids", "inputs_embeds"))


def each_example(name: Any, given: Any, has_tokenizer: bool, most: int | None = None) -> Iterator[Any]:
    """Each `Example` or tokenized batch in `given`. Of more than `most` examples, it takes some, evenly if it can."""
    if isinstance(given, Mapping) and not is_batch(given) and _has_columns(given):
        given = [dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True)]
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        given = [given]
    rows: Any = given
    if (
        most
        and hasattr(rows, "__len__")
        and hasattr(rows, "__getitem__")
        and len(rows) > most
        and not is_batch(rows[0])
    ):
        numbered: Any = ((index, rows[index]) for index in range(0, len(rows), -(-len(rows) // most)))
    else:
        numbered = enumerate(rows)
    texts = itertools.count(1)
    for index, row in numbered:
        if is_batch(row):
            yield row
            continue
        if not has_tokenizer:
            raise TypeError(
                "Without `tokenizer=`, examples are batches with `input_ids` as a tensor `[rows, tokens]`, as "
                '`tokenizer(texts, padding=True, return_tensors="pt")` gives.'
            )
        try:
            yield Example.of(row)
        except (TypeError, ValueError) as error:
            raise type(error)(f"Can't use example {index + 1} of {name!r}. {error}") from None
        if next(texts) == most:
            return


def _has_columns(given: Mapping[str, Any]) -> bool:
    """Whether it is a slice of a data set, such as `dataset[:40]`."""
    lists = [given.get(key) for key in ("text", "prompt", "messages") if isinstance(given.get(key), list)]
    return bool(lists and lists[0]) and not isinstance(lists[0][0], Mapping)  # type: ignore[index]


class Encoder:
    """A tokenizer, with the two forms in which a model meets a text.

    Attributes:
        preamble: The tokens that the chat template puts ahead of whatever a user writes; `None` without a template.
    """

    def __init__(self, tokenizer: Any, longest: int) -> None:
        if not callable(tokenizer) or not hasattr(tokenizer, "eos_token_id"):
            raise TypeError(f"`tokenizer` must be the model's tokenizer itself; got {tokenizer!r:.80}.")
        self.tokenizer, self._longest = tokenizer, longest
        self.preamble: list[int] | None = None
        if getattr(tokenizer, "chat_template", None):
            first, second = (self._render([{"role": "user", "content": text}]) for text in ("a", "1 2"))
            self.preamble = first[: _shared_length(first, second)]

    def plain(self, example: Example) -> Tokens:
        """The answer counts, if there is one."""
        prompt = self.tokenizer(example.prompt)["input_ids"]
        if example.answer is None:
            return Tokens(prompt[: self._longest])
        answer, end = self.tokenizer(example.answer, add_special_tokens=False)["input_ids"], self.tokenizer.eos_token_id
        return Tokens([*prompt, *answer, *([] if end is None else [end])][: self._longest], len(prompt))

    def chat(self, example: Example) -> Tokens:
        """As the server would send it. The answer counts, if there is one."""
        turns = [("user", example.prompt), *([] if example.answer is None else [("assistant", example.answer)])]
        messages = example.messages or [{"role": role, "content": text.strip()} for role, text in turns]
        ids = self._render(messages)
        start = 0 if example.answer is None else _shared_length(ids, self._render(messages[:-1]))
        return Tokens(ids[: self._longest], start)

    def as_given(self, example: Example) -> Tokens:
        return self.plain(example) if example.messages is None or self.preamble is None else self.chat(example)

    def in_both_forms(self, example: Example) -> list[Tokens]:
        """Everything counts but the preamble, which says nothing about the text."""
        forms = [Tokens(self.plain(example).ids)]
        if self.preamble is not None:
            forms.append(Tokens(ids := self.chat(example).ids, _shared_length(ids, self.preamble)))
        return forms

    def _render(self, messages: Messages) -> list[int]:
        asks = messages[-1]["role"] != "assistant"
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=asks, return_dict=True)[
                "input_ids"
            ]
        except TemplateError as error:
            raise ValueError(f"The chat template refuses {messages!r:.200}: {error}") from error


def _shared_length(first: list[int], second: list[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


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
