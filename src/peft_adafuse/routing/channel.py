"""How a route reaches the layers, where PyTorch's `forward` has no argument for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from .._compat.threads import PerThread
from .choice import Choice
from .record import Replay, RoutingRecord
from .sampled import SampledRoutes


class Pass(Protocol):
    """One run through the blocks. It holds the route, and decides how an adapted layer applies it."""

    def linear(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...


@dataclass(frozen=True)
class Scope:
    """What the callers around a pass have asked of it.

    Attributes:
        default_choice: `experts=` for passes that are given none: that of the `generate` call or trainer batch.
        stops_at_router: Whether a pass ends with `RouterReached` where the router would run.
        records: The open `record_routing` contexts.
        replay: A route to use in place of the router's.
        sampled: Under a trainer that samples: takes the routes of its answers, and gives them to its passes.
    """

    default_choice: Choice | None = None
    stops_at_router: bool = False
    records: tuple[RoutingRecord, ...] = ()
    replay: Replay | None = None
    sampled: SampledRoutes | None = None


class Channel(PerThread):
    """What one thread is doing with one model. A shared attribute would mix up concurrent calls.

    Attributes:
        current: The pass that the layers are part of.
        decoding: Whether `current` is a decoding step that the forward hooks must leave alone.
    """

    def __init__(self) -> None:
        self.current: Pass | None = None
        self.scope = Scope()
        self.decoding = False

    @contextmanager
    def scoped(self, **changes: Any) -> Iterator[None]:
        """Change these fields of the scope for a while."""
        before = {name: getattr(self.scope, name) for name in changes}
        self.scope = replace(self.scope, **changes)
        try:
            yield
        finally:
            self.scope = replace(self.scope, **before)

    @contextmanager
    def driving(self, step: Pass) -> Iterator[None]:
        """Have the layers call `step`, and the forward hooks stand aside."""
        before = self.current, self.decoding
        self.current, self.decoding = step, True
        try:
            yield
        finally:
            self.current, self.decoding = before
