"""Records the routes of a thread's passes, or dictates them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor, nn

from ...routing.choice import Choice
from ...routing.record import Replay, RoutingRecord
from ...routing.sampled import SamplingRecord
from ..state import State, find_state


@contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingRecord]:
    """Record the route of every token that `model` reads in this thread, in `forward` or `generate`.

    `generate` never reads the last token that it writes, so that token has no route.
    """
    state = find_state(model)
    adapter = state.active_adapter()
    record = RoutingRecord([] if adapter is None else state.config(adapter)._names)
    channel = state.channel
    channel.scope = replace(channel.scope, records=(*channel.scope.records, record))
    try:
        yield record
    finally:  # records may close in any order
        others = tuple(other for other in channel.scope.records if other is not record)
        channel.scope = replace(channel.scope, records=others)


@contextmanager
def replay_routing(model: nn.Module, ids: Tensor, weights: Tensor) -> Iterator[None]:
    """Give the tokens that `model` reads in this thread a recorded route, so that two paths can be compared."""
    with find_state(model).channel.scoped(replay=Replay(ids, weights)):
        yield


@contextmanager
def remembering(state: State, adapter: str | None, choice: Choice) -> Iterator[None]:
    """Around a `generate` call: tell a trainer's `SampledRoutes` what the router chooses."""
    scope, record = state.channel.scope, SamplingRecord([])
    if (sampled := scope.sampled) is None or adapter != sampled.adapter or not choice.needs_router:
        yield
        return
    with state.channel.scoped(sampled=None, records=(*scope.records, record)):
        yield
    sampled.add_record(record)
