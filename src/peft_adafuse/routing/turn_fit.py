"""What a fitted turn router knows. It is facts about the tokenizer and statistics, never an example's text or ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

Ids = tuple[int, ...]

OPENING, LATER, ANSWER = range(3)
"""The kinds of message in an expert's examples: a chat's first question, its other questions, and the answers."""


class Marks(NamedTuple):
    """The tokens that a chat template writes around messages. Each is empty if the template has no such thing.

    Attributes:
        head: What the base reads ahead of each message.
        user: Opens a user's message, as `assistant` opens an answer.
        result: Follows `user` where the message is really a tool's result.
        preambles: Follow `user` where the template puts system text or tools into the user's message.
    """

    head: Ids = ()
    user: Ids = ()
    user_end: Ids = ()
    assistant: Ids = ()
    assistant_end: Ids = ()
    result: Ids = ()
    preambles: tuple[Ids, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class TurnFit:
    """Its tensors are on the CPU, and never change.

    Attributes:
        names: The experts, in the order of `means`, `counts`, `bars` and `written`. Those have one more row, for the
            text that the user wants no expert for.
        base: The model that it was fitted on, by name. `sample` is that model's features for a fixed text.
        token_kinds: uint8 `[vocabulary]`: the flags of `turns.tokens`.
        means: `[experts + 1, 3, features]`, for each kind of message; `counts` says of how many.
        bars: `[experts + 1]`: the score above which an expert covers a text. `bar` is the part that all share.
        written: bool: whether an expert wrote its own examples.
        requests: `[kinds, features]`: the means of requests in general, as are `follow_ups` and `documents` of theirs.
        scatter: `[features, features]`: the sum, over `texts` texts, of the outer product of each one's distance from
            its mean.
    """

    names: tuple[str, ...]
    abstains: bool
    base: str | None
    sample: Tensor
    marks: Marks
    token_kinds: Tensor
    means: Tensor
    counts: Tensor
    bars: Tensor
    written: Tensor
    requests: Tensor
    follow_ups: Tensor
    documents: Tensor
    scatter: Tensor
    texts: int
    bar: float

    def of_experts(self, names: Sequence[str]) -> Self:
        """With only these experts, in this order. A new one has no messages, and so is never chosen."""
        places = {name: row for row, name in enumerate(self.names)}
        rows = [*(places.get(name, -1) for name in names), -1]
        known = torch.tensor([*(name in places for name in names), True], device="cpu")
        means, counts = self.means[rows] * known[:, None, None], self.counts[rows] * known[:, None]
        bars, written = self.bars[rows], self.written[rows]
        return replace(self, names=tuple(names), means=means, counts=counts, bars=bars, written=written)

    def without(self, name: str) -> Self:
        return self.of_experts([own for own in self.names if own != name])

    @property
    def taught(self) -> list[str]:
        """The experts that can be chosen."""
        return [name for name, count in zip(self.names, self.counts[:, OPENING].tolist(), strict=False) if count]
