"""What callers hand to a `Scheduler`, and what it hands back."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy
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


class TokenMask(Protocol):
    """Limits a request's next token, as a grammar does. An exception from either method fails that request alone."""

    def allowed(self) -> numpy.ndarray:
        """int32 words, with token `t` at bit `t % 32` of word `t // 32`. Tokens past the end are forbidden."""

    def accept(self, token: int) -> None:
        """Hear which token was picked."""


@dataclass(eq=False)
class Request:
    """One answer to write. The object is its own identity: outputs point to it, and `cancel` takes it.

    Attributes:
        max_new_tokens: 0 only reads the prompt, for `prompt_logprobs`.
        experts: A value of `experts=` for one row.
        end_tokens: The answer ends with the first of these.
        logprobs: With a number, each token comes with its log-probability and that many of the likeliest tokens.
        prompt_logprobs: Give those for the prompt's tokens too. Such a request reuses no prefix.
        counts_experts: Report each expert's share of the answer.
        cache_salt: Prefixes and guesses are shared only between requests with the same salt.
        min_new_tokens: End tokens are forbidden until the answer has so many tokens.
        processors: Transformers' logits processors, for this request alone. They are called once for each token, after
            the penalties and the bias of `sampling`. An exception fails this request alone.
        group: Requests with the same one, such as the choices of one answer, together get one request's share.
    """

    prompt: list[int]
    max_new_tokens: int
    experts: Any = None
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    mask: TokenMask | None = None
    logprobs: int | None = None
    prompt_logprobs: bool = False
    counts_experts: bool = False
    cache_salt: str | None = None
    min_new_tokens: int = 0
    processors: Callable[[Tensor, Tensor], Tensor] | None = None
    group: Hashable = None


class Logprobs(NamedTuple):
    """A token's log-probability under the model's own logits, and the likeliest tokens with theirs, best first.

    Attributes:
        sampled: Its log-probability after the request's sampling settings.
    """

    own: float
    top: list[tuple[int, float]]
    sampled: float


@dataclass
class Output:
    """What a step did for one request. The last output of a request has a `finish`; a cancelled one gets no last.

    Attributes:
        token: The new token, an end token too; `None` if the request ends without one.
        prompt_logprobs: In the first output only: one entry for each token of the prompt after its first.
        experts: With `counts_experts`: the route that wrote `token`, as each expert's index and weight.
        cached_tokens: How much of the prompt came from a reused prefix.
        error: The cause, when `finish` is `"error"`.
    """

    request: Request
    token: int | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    experts: list[tuple[int, float]] | None = None
    cached_tokens: int = 0
    finish: Literal["stop", "length", "error"] | None = None
    error: Exception | None = None


@dataclass(frozen=True)
class Limits:
    """The sizes of a `Scheduler`.

    Attributes:
        page_size: Tokens in a page of the cache. It is rounded up to a multiple of 16, for the kernels.
        pages: Pages of `page_size` tokens; by default as many as fit `memory_share`.
        memory_share: Of the device's free memory; by default 0.8 on a GPU and 0.1 elsewhere.
        context: The most tokens of one request; by default the model's own limit.
        step_tokens: The most tokens in a step. Longer prompts are read in chunks.
        running: The most requests in a step. Others wait.
        graphs: Whether to replay steps from CUDA graphs, where there are any.
        reuses_prefixes: Whether requests share the pages of a common prefix.
        speculates: Whether small batches check guessed tokens.
    """

    page_size: int = 16
    pages: int | None = None
    memory_share: float | None = None
    context: int | None = None
    step_tokens: int = 2048
    running: int = 256
    graphs: bool = True
    reuses_prefixes: bool = True
    speculates: bool = False


class Stats(NamedTuple):
    """A `Scheduler`'s state. The last six count from its start.

    Attributes:
        pages_used: By running requests. Pages that only keep a prefix for later don't count.
        prompt_tokens: Of admitted requests; `cached_tokens` of them came from reused prefixes.
        set_aside: How often a request gave up its pages, to be computed again.
        guessed_tokens: Of `new_tokens`, those that needed no step of their own.
    """

    running: int
    waiting: int
    pages: int
    pages_used: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    set_aside: int
    guessed_tokens: int
