"""What the server's two processes tell each other: pickles on a socket pair, each after its length.

To the model go `("submit", jobs)`, `("cancel", number)` and `("call", number, method, arguments)`. Back come `Served`
or a start's error, and then `("step", rows)` and `("return", number, result)`.
"""

import pickle
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from ..sampling.settings import Logprobs, Sampling
from ..schedule.request import Request
from .errors import Refusal

LENGTH_BYTES = 4

Shares = list[tuple[int, float]]
Update = tuple[int, int | None, str | Refusal | None, Shares | None, Logprobs | None, list[Logprobs] | None, int]
"""A job's number and its `Output`: `token`, `finish`, `experts`, `logprobs`, `prompt_logprobs`, `cached_tokens`."""


class Constraint(NamedTuple):
    """A grammar in llguidance's Lark syntax. To it, the special tokens in `markers` are text, and no others exist."""

    grammar: str
    markers: frozenset[int] = frozenset()


@dataclass(eq=False)
class Job(Request):
    """A `Request` on its way to the batcher. The model's process turns `constraint` into its mask."""

    number: int = 0
    constraint: Constraint | None = None


class RoutingJob(NamedTuple):
    """A request, for the turn router: the argument of the call `"route"`. It has `prompts`, or else `messages`.

    Attributes:
        messages: Each one's role and text.
        among: The names that may be chosen; all by default.
    """

    prompts: list[list[int]]
    messages: list[tuple[str, str]]
    among: set[str] | None = None
    salt: str | None = None


class Served(NamedTuple):
    """What the model's process has loaded.

    Attributes:
        experts: An adapter's names; none for a pool.
        route_by: The router that serves `auto`, if there is one that can be used.
        taught: The names that the turn router can choose, if there is one, whether or not it serves `auto`.
        context: The most tokens of a request, prompt and answer.
        sampling: The model's own settings. `samples` says whether it samples unless a request says otherwise.
        new_tokens: The model's own limit on an answer.
        notes: For the operator.
    """

    model_type: str
    experts: list[str]
    route_by: str | None
    taught: list[str] | None
    context: int
    vocabulary_size: int
    end_tokens: frozenset[int]
    sampling: Sampling
    samples: bool
    new_tokens: int | None
    notes: list[str]


def pack(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES) + data


def read(stream: IO[bytes]) -> Any:
    """Wait for the next message. Raises `EOFError` once the other process has gone."""
    return pickle.loads(stream.read(int.from_bytes(stream.read(LENGTH_BYTES))))
