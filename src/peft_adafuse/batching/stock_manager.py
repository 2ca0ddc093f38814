"""Carries `experts=` through Transformers' continuous batching, whose engine would drop it."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._compat.batching import HookedManager, cached_manager
from .._compat.patches import STOCK_BATCHING, patch
from .._compat.wrapping import PendingCall
from ..generate.fingerprint import Fingerprint, fingerprint
from ..routing.choice import BASE, Choice
from ..tuner.state import State, optional_state
from .stock_steps import PackedSteps


@dataclass(eq=False)
class _Request:
    """`selection` becomes `choice` when the request enters the engine; `lease` then holds a pool's slots for it."""

    name: str
    selection: Any
    arguments: dict[str, Any]
    choice: Choice = BASE
    cancelled: bool = False
    lease: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


@dataclass
class _Batch:
    """A `generate_batch` call in progress."""

    selections: list[Any]
    shares_prefixes: bool
    manager: "RoutedManager | None" = None


class RoutedManager(HookedManager):
    """Transformers' manager, whose `add_request` and `add_requests` take `experts=`."""

    def _attach(self, state: State, model_key: Fingerprint) -> None:
        self._state, self._model_key, self._steps = state, model_key, PackedSteps(state)
        self._lock = threading.Lock()
        self._requests: dict[str, _Request] = {}
        self._entered: list[_Request] = []
        self._admissions = ThreadPoolExecutor(1, "adafuse-slots")
        sharded_router = self._is_sharded and state.residency is None
        self._unlisted = state.choose(None) if sharded_router else BASE  # for another rank's requests, or a warm-up's
        self._closed = self._guarded_by_caller = False

    def add_request(
        self, input_ids: list[int], request_id: str | None = None, *args: Any, experts: Any = None, **kwargs: Any
    ) -> str | None:
        arguments = {"input_ids": input_ids, "args": args, "kwargs": kwargs}
        if isinstance(experts, _Deferred):
            experts[request_id] = arguments
            return request_id
        (selection,) = selections_of(self._state, experts, 1)
        return self._submit(_Request(request_id or self._new_request_id(), selection, arguments))

    def add_requests(self, inputs: list[list[int]], *args: Any, experts: Any = None, **kwargs: Any) -> list[str]:
        batch, deferred = self._state.channel.batch, _Deferred()
        selections = batch.selections if batch is not None else selections_of(self._state, experts, len(inputs))
        names = super().add_requests(inputs, *args, experts=deferred, **kwargs)
        by_name = dict(zip(names, selections, strict=True))
        requests = [_Request(name, by_name[name], arguments) for name, arguments in deferred.items()]
        if self._state.residency is not None:  # so that each LoRA is loaded once
            requests.sort(key=lambda request: getattr(request.selection, "choice", request.selection).mixes)
        for request in requests:
            self._submit(request)
        return names

    def cancel_request(self, request_id: str) -> None:
        if (request := self._requests.get(request_id)) is not None:
            request.cancelled = True
        super().cancel_request(request_id)

    def start(self) -> None:
        self._closed, self._guarded_by_caller = False, self._state.guard.writer == threading.get_ident()
        super().start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Unless it is a hard stop, requests that wait for a slot enter the engine first."""
        if not self.is_running():
            self._close()
        elif not hard_stop:
            wait([self._admissions.submit(lambda: None)], timeout)
        super().stop(block, timeout, keep_for_next_session, hard_stop)

    def _submit(self, request: _Request) -> str | None:
        if self._state.active_adapter() != self._steps.adapter:
            raise ValueError("The active adapter has changed since this manager was made. Make a new manager.")
        if self._is_sharded and request.selection != self._unlisted:
            raise ValueError("Under tensor parallelism, continuous batching can't take `experts=`. Use `generate`.")
        with self._lock:
            self._requests[request.name] = request
        if isinstance(request.selection, Choice):
            return self._enter(request)
        self._admissions.submit(self._admit, request)
        return request.name

    def _admit(self, request: _Request) -> None:
        """Runs in a thread of its own, so that the engine goes on while a LoRA is fetched or a slot awaited."""
        try:
            if self._enter(request) is None:
                raise CancelledError
        except Exception as error:
            if not request.cancelled:
                message = "The manager stopped first." if isinstance(error, CancelledError) else str(error)
                self._fail(request.name, request.arguments["input_ids"], message)

    def _enter(self, request: _Request) -> str | None:
        name, arguments = None, request.arguments
        try:
            lease = self._state.lease(request.selection, lambda: request.cancelled or self._closed)
            request.choice = request.lease.enter_context(lease)
            name = super().add_request(arguments["input_ids"], request.name, *arguments["args"], **arguments["kwargs"])
        finally:
            with self._lock:
                if name is None or self._closed:
                    self._forget(request)
                else:
                    self._entered.append(request)
        if request.cancelled:  # perhaps before the engine knew of it
            super().cancel_request(request.name)
        return name

    def _forget(self, request: _Request) -> None:
        request.lease.close()
        if self._requests.get(request.name) is request:
            del self._requests[request.name]

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            while self._entered:
                self._forget(self._entered.pop())

    @contextlib.contextmanager
    def _using_model(self, engine_thread: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if engine_thread:
                stack.callback(self._close)
            if not (engine_thread and self._guarded_by_caller):
                stack.enter_context(self._state.guard.hold(exclusive=False))
            with self._steps.idle():
                yield

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Requests leave the engine by finishing, failing or being cancelled. Looking for them catches every way."""
        taken_in = len(self._entered)
        yield
        live = self._live_requests()
        with self._lock:
            for request in [request for request in self._entered[:taken_in] if request.name not in live]:
                self._entered.remove(request)
                self._forget(request)

    def _step(self, requests: list[tuple[str, int]], input_ids: Tensor, static: bool) -> AbstractContextManager[bool]:
        choices = [getattr(self._requests.get(name), "choice", self._unlisted) for name, _ in requests]
        return self._steps.step(choices, [length for _, length in requests], input_ids, static)


class _Deferred(dict):
    """Collects the calls that the stock `add_requests` makes, which tells the ids only at its end."""


def selections_of(state: State, experts: Any, count: int) -> list[Any]:
    """Check `experts=`, and give each of `count` requests its part."""
    if isinstance(experts, Choice):
        experts.check_rows(count)
        return [experts.row(index) for index in range(count)]
    if isinstance(experts, list) and len(experts) != count:
        raise ValueError(f"`experts` has {len(experts)} entries, but there are {count} prompts.")
    if isinstance(experts, list) and any(isinstance(entry, list) for entry in experts):
        raise TypeError("`experts` holds a list in a list. Each prompt takes a name, a dict or None.")
    selections = (
        [state.select(entry) for entry in experts] if isinstance(experts, list) else [state.select(experts)] * count
    )
    if any(isinstance(selection, Choice) and selection.needs_router for selection in selections):
        state.require_ready_router(state.require_adapter())
    return selections


def route_continuous_batching() -> None:
    patch("transformers:GenerationMixin.init_continuous_batching", _init_manager)
    patch("transformers:GenerationMixin.generate_batch", _generate_batch)


def _init_manager(call: PendingCall) -> Any:
    model = call["self"]
    state, cached = optional_state(model), cached_manager(model)
    if state is None and not isinstance(cached, RoutedManager):
        return call()
    model_key = fingerprint(model.eval(), model.device)
    if cached is not None and getattr(cached, "_model_key", None) != model_key:  # its graphs are of another model
        model.destroy_cached_continuous_batching_manager()
    manager = call()
    if state is None:
        return manager
    batch = state.channel.batch
    if not isinstance(manager, RoutedManager):
        manager.__class__ = RoutedManager
        manager._attach(state, model_key)
        if batch is None or not batch.shares_prefixes:  # the engine tells prefixes apart by their tokens alone
            manager._forbid_prefix_sharing()
    if batch is not None:
        batch.manager = manager
    return manager


def _generate_batch(call: PendingCall) -> Any:
    """The stock method only logs the errors of its requests, so they are checked before it starts."""
    if (state := optional_state(call["self"])) is None:
        return call()
    STOCK_BATCHING.require()
    channel, experts = state.channel, call["experts"]
    selections = selections_of(state, channel.scope.default_choice if experts is None else experts, len(call["inputs"]))
    alike = all(selection == selections[0] for selection in selections)
    channel.batch = batch = _Batch(selections, alike and not call["persistent_manager"])
    try:
        with state.guard.hold(exclusive=True):  # the engine changes the model's attention while it runs
            return call()
    finally:
        channel.batch, channel.report = None, batch.manager and batch.manager._steps.report
