"""How a route reaches the layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from .._compat.threads import PerThread
from .choice import Choice
from .record import Replay, RoutingRecord


class Pass(Protocol):
    """One run through the blocks. It holds the route, and decides how an adapted layer applies it."""

    def linear(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...


class Channel(PerThread):
    """What one thread is doing with one model. A shared attribute would mix up concurrent calls.

    Attributes:
        current: The pass that the layers are part of.
        finished: The last pass's balance loss, from the end of the blocks until the model adds it.
        requested: `experts=` of the model's `forward`, on its way to the decoder.
        standing: `experts=` for passes that are given none: that of the `generate` call or trainer batch in progress.
        stops_at_router: Whether a pass ends with `RouterReached` where the router would run.
        decoding: Whether `current` is a decoding step that the forward hooks must leave alone.
        records: The open `record_routing` contexts.
        replay: A route to use in place of the router's.
        report: What the last `generate` used.
        batch: The `generate_batch` call in progress.
    """

    def __init__(self) -> None:
        self.current: Pass | None = None
        self.finished: Any = None
        self.requested: Choice | None = None
        self.standing: Choice | None = None
        self.stops_at_router = False
        self.decoding = False
        self.records: tuple[RoutingRecord, ...] = ()
        self.replay: Replay | None = None
        self.report: Any = None
        self.batch: Any = None

    @contextmanager
    def driving(self, step: Pass) -> Iterator[None]:
        """Have the layers call `step`, and the forward hooks stand aside."""
        before = self.current, self.decoding
        self.current, self.decoding = step, True
        try:
            yield
        finally:
            self.current, self.decoding = before
