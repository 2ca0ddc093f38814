"""What a sampler is told, and what it tells of a token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """How one request picks its tokens. The settings apply in this order.

    Attributes:
        repetition_penalty: As in Transformers, on the tokens of the prompt and of the answer.
        frequency_penalty: Taken off a token's logit once for each time that the answer holds it.
        presence_penalty: Taken off once if the answer holds the token at all.
        logit_bias: Added to these tokens' logits. Minus infinity forbids a token.
        temperature: 0 takes the likeliest token, the first of several equal ones, and draws nothing.
        top_k: 0 keeps all tokens.
        seed: Starts the request's own random stream; `None` takes a fresh one.
    """

    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None


class Sampled(Protocol):
    """What a sampler reads of a request."""

    prompt: list[int]
    sampling: Sampling
    end_tokens: frozenset[int]
    min_new_tokens: int
    processors: Callable[[Tensor, Tensor], Tensor] | None


class Logprobs(NamedTuple):
    """A token's log-probability under the model's own logits, and the likeliest tokens with theirs, best first.

    Attributes:
        sampled: Its log-probability after the request's sampling settings.
    """

    own: float
    top: list[tuple[int, float]]
    sampled: float


class Pick(NamedTuple):
    """What came of one row of logits.

    Attributes:
        token: `None` if the row had no finite logit to pick, or if its processors raised `error`.
        ends: Whether the sampler has found that the answer ends with it.
    """

    token: int | None
    logprobs: Logprobs | None = None
    error: Exception | None = None
    ends: bool = False


class Picked(Protocol):
    """The picks of a step."""

    @property
    def tokens(self) -> Tensor:
        """For each row of logits, on the device."""

    def at(self, row: int) -> Pick:
        """Once the device has caught up. Rows are asked for in order."""
