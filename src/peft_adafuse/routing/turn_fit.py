"""What a fitted turn router knows. It is facts about the tokenizer and statistics, never an example's text or ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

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
        names: The experts, in the order of `means`, `counts` and `bars`.
        base: The model that it was fitted on, by name. `sample` is that model's features for a fixed text.
        token_kinds: uint8 `[vocabulary]`: the flags of `turns.tokens`.
        means: `[experts, 3, features]`, for each kind of message; `counts` `[experts, 3]` says of how many.
        bars: `[experts]`: the score above which an expert covers a text.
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
    requests: Tensor
    follow_ups: Tensor
    documents: Tensor
    scatter: Tensor
    texts: int

    def of_experts(self, names: Sequence[str]) -> Self:
        """With only these experts, in this order."""
        rows = [*map({name: row for row, name in enumerate(self.names)}.__getitem__, names)]
        return replace(self, names=tuple(names), means=self.means[rows], counts=self.counts[rows], bars=self.bars[rows])
