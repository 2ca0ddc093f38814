"""What the server's two processes tell each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Settings:
    """The command line.

    Attributes:
        loading: Options of Transformers' `ModelLoader`.
        batching: Fields of Transformers' `ContinuousBatchingConfig`.
        continuous_batching: `None` means where the model allows it.
    """

    adapter: str | None
    base: str | None
    loras: dict[str, str]
    max_resident: int
    max_rank: int
    loading: dict[str, Any]
    batching: dict[str, Any]
    continuous_batching: bool | None
    host: str
    port: int
    max_model_len: int | None
    max_body_bytes: int
    max_requests: int


class Sampling(NamedTuple):
    """A temperature of 0 is greedy search."""

    temperature: float
    top_k: int
    top_p: float
    seed: int | None = None
    repetition_penalty: float | None = None
    sequence_bias: dict[tuple[int], float] | None = None

    @property
    def batchable(self) -> bool:
        """Continuous batching has no setting of these for one request."""
        return self.seed is None and not self.repetition_penalty and not self.sequence_bias


class Offer(NamedTuple):
    """What the model's process serves.

    Attributes:
        routed: Whether there is a router that can be used.
        context: The most tokens of a request, prompt and answer.
        defaults: For requests that leave a setting out; `samples` says whether they sample at all.
        notes: For the operator.
    """

    experts: list[str]
    routed: bool
    context: int
    vocabulary: int
    defaults: Sampling
    samples: bool
    notes: list[str]
