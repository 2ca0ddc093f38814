"""What callers hand to a `Scheduler`, and what it hands back."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy
from torch import Tensor

from ..sampling.settings import Logprobs, Sampling


class TokenMask(Protocol):
    """Limits a request's next token, as a grammar does. An exception from either method fails that request alone."""

    def allowed(self) -> numpy.ndarray:
        """int32 words, with token `t` at bit `t % 32` of word `t // 32`. Tokens past the end are forbidden."""

    def accept(self, token: int) -> None:
        """Hear which token was picked."""

    def fork(self) -> "TokenMask":
        """A copy, to try a guess on."""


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
        keeps_routes: Report the experts of every token that is read for it.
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
    keeps_routes: bool = False


@dataclass
class Output:
    """What a step did for one request. The last output of a request has a `finish`; a cancelled one gets no last.

    Attributes:
        token: The new token, an end token too; `None` if the request ends without one.
        prompt_logprobs: In the first output only: one entry for each token of the prompt after its first.
        experts: With `counts_experts`: the route that wrote `token`, as each expert's index and weight.
        routes: With `keeps_routes`, in the last output: the expert ids of each token that was read, by its index.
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
    routes: dict[int, list[int]] | None = None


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
        repeatable: Whether a request's results must not depend on the others, to the last bit.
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
    repeatable: bool = False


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
