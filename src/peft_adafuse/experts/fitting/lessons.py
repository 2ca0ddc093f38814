"""An expert's examples, in the forms that the two routers learn from."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from ...tuner.passes.balance import IGNORED_LABEL
from ...turns.finding import Finder, Turn, Turns
from ...turns.trunk import context_of
from ..calibration import Batch, prompts_of
from ..examples import Encoder, Example, Tokens, each_example
from ..reports import Name

MOST_EXAMPLES, LONGEST = 512, 1024
"""Of an expert's texts, and of the tokens that the token router reads of each. Neither router gains from more."""


class Lesson(NamedTuple):
    """The examples are numbered: first the texts, and then the rows of the batches.

    Attributes:
        texts: Each in the forms in which a model may meet it.
        chats: With the numbers of their examples. A row that packs several texts has as many.
    """

    texts: list[list[Tokens]]
    batches: list[Batch]
    chats: list[tuple[int, Turns]]
    written: bool = False

    def held_out(self) -> list[Turns]:
        return [chat for number, chat in self.chats if is_held_out(number)]


def is_held_out(number: Any) -> Any:
    """One example in five, for a report. A single example isn't."""
    return number % 5 == 1


def take_examples(name: Name, given: Any, has_tokenizer: bool) -> list[Any]:
    """Checks them, before any work is done."""
    if not (found := list(each_example(name, given, has_tokenizer, MOST_EXAMPLES))):
        raise ValueError(f"The examples hold no tokens for {name!r}.")
    return found


class LessonReader:
    """Makes lessons for one model and its tokenizer.

    Attributes:
        encoder: `None` without a tokenizer, as is `whole`, which cuts no text.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.encoder = None if tokenizer is None else Encoder(tokenizer, min(LONGEST, context_of(model)))
        self.whole = None if tokenizer is None else Encoder(tokenizer, 1 << 62)

    def read(self, examples: list[Any], finder: Finder, by_token: bool = True) -> Lesson:
        """Without `by_token`, it is for the turn router alone."""
        texts = [one for one in examples if isinstance(one, Example)]
        batches = [one for one in examples if not isinstance(one, Example)]
        chats = [[self._chat(one, finder)] for one in texts]
        chats += [own for batch in batches for own in _rows(batch, finder)]
        forms = [self.encoder.in_both_forms(one) for one in texts if self.encoder and by_token]
        return Lesson(forms, batches, [(number, chat) for number, own in enumerate(chats) for chat in own if chat])

    def _chat(self, example: Example, finder: Finder) -> Turns:
        assert self.whole is not None
        if example.messages is None and self.whole.is_chat(example):
            return finder.in_ids(self.whole.chat(example).ids)
        messages = [(message["role"], message["content"]) for message in example.messages or ()]
        pair = [("user", example.prompt), ("assistant", example.answer or "")]
        return finder.in_messages(messages or pair, self.whole.tokenizer)


def _rows(batch: Mapping[str, Any], finder: Finder) -> Iterator[list[Turns]]:
    """The chats of each row. In a text without a template's marks, the tokens that have labels are the answer."""
    if (prompts := prompts_of(batch)).is_floating_point():
        yield from [[]] * len(prompts)
        return

    def column(key: str, default: int) -> numpy.ndarray:
        given = batch.get(key)
        fits = isinstance(given, Tensor) and given.shape == prompts.shape
        return given.cpu().numpy() if fits else numpy.full(prompts.shape, default)  # type: ignore[union-attr]

    columns = column("input_ids", 0), column("labels", 0), column("position_ids", 1)
    for real, *row in zip(column("attention_mask", 1) > 0, *columns, strict=True):
        ids, labels, positions = (values[real] for values in row)
        starts = sorted({0, *numpy.flatnonzero(positions == 0), len(ids)})
        yield [_of_ids(ids[a:b], labels[a:b], finder) for a, b in itertools.pairwise(starts)]


def _of_ids(ids: numpy.ndarray, labels: numpy.ndarray, finder: Finder) -> Turns:
    start = int((labels != IGNORED_LABEL).argmax())
    if start < 2 or finder.has_marks(ids) or not (asked := finder.in_ids(ids[:start])):
        return finder.in_ids(ids)
    return [Turn(asked[0].question, *(turn.question for turn in finder.in_ids(ids[start:])))]
