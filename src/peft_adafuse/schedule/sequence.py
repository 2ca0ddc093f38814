"""A request inside the scheduler, and its share of a step."""

from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..engine.step import Run
from ..routing.choice import Choice
from .building.guesser import Guesser
from .memory.pages import PrefixKey
from .memory.sliding import Window
from .request import Request


@dataclass(eq=False)
class Sequence:
    """A request inside the scheduler.

    Attributes:
        origin: What besides its tokens decides its keys and values; `None` if it shares no prefix.
        release: Gives back its slots in a pool.
        tokens: The prompt, and the answer as far as the host knows it.
        pending: How many of its tokens the steps in flight are picking.
        cached: The tokens whose keys and values are in `pages`, once the steps in flight have run.
        window: Its pages in the layers with a sliding window.
        state: Its recurrent state, while it runs.
        long: Whether it is past the length at which the rotary frequencies change.
        published: Its first pages that others may share.
        reused: The tokens of its prompt that it found in shared pages.
        guesser: If its steps may check guesses.
        ready: False while it sits out, until its mask for the next token is known.
        masked: The tokens of its answer that its mask has been told.
        stops: The lengths at which its recurrent state is to be kept for others.
    """

    request: Request
    choice: Choice
    origin: Hashable
    release: Callable[[], None]
    tokens: list[int] = field(init=False)
    pages: array = field(default_factory=lambda: array("i"))
    window: Window = field(default_factory=Window)
    state: int = 0
    long: bool = False
    keys: list[PrefixKey] = field(default_factory=list)
    pending: int = 0
    cached: int = 0
    published: int = 0
    reused: int | None = None
    guesser: Guesser | None = None
    ready: bool = True
    masked: int = 0
    stops: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)

    @property
    def group(self) -> Hashable:
        return self.request if self.request.group is None else self.request.group

    @property
    def written(self) -> int:
        """The tokens of its answer, pending ones included."""
        return len(self.tokens) + self.pending - len(self.request.prompt)

    @property
    def is_active(self) -> bool:
        """Whether it wants a share of the next step."""
        return self.ready and self.written < max(1, self.request.max_new_tokens)

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs and not self.written


class Portion(NamedTuple):
    """A sequence's share of a step.

    Attributes:
        picks: Whether the run's last output gives the sequence's next token.
        tree: The nodes of its tree, if the run is one. Past the root, they count as cached only once they prove right.
    """

    sequence: Sequence
    run: Run
    picks: bool
    tree: int = 0
