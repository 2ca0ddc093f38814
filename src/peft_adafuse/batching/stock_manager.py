"""Carries `experts=` through Transformers' continuous batching, for the models that our engine can't run."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._compat.batching import HookedManager
from .._compat.torch import all_modules
from ..engine.inspection import fingerprint
from ..routing.choice import BASE, Choice
from ..tuner.report import DecodeReport
from ..tuner.state import Selection, State
from .admission import loading_order, selections_of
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


class RoutedManager(HookedManager):
    """Transformers' manager, whose `add_request` and `add_requests` take `experts=`."""

    @classmethod
    def take_over(cls, manager: Any, state: State, reason: str) -> "RoutedManager":
        """Make a stock manager one of these. `reason` says why our engine can't serve."""
        manager.__class__ = cls
        manager._attach(state, reason)
        manager._share_prefixes(False)  # its engine tells prefixes apart by their tokens alone
        return manager

    @property
    def report(self) -> DecodeReport:
        return self._steps.report

    def fits_model(self) -> bool:
        """Its graphs read the model's tensors where they lay."""
        return self._model_key == self._describe_model()

    def prepare(self, shares: bool, warm: bool) -> None:
        """For one `generate_batch` call. With `shares`, its requests all have the same experts."""
        if self.batch_processor is None:
            self._share_prefixes(shares and self._may_share)
        if warm and not self.warmed_up:
            self.warmup()

    def _describe_model(self) -> tuple[int, str | None]:
        return fingerprint(self._state.model, all_modules(self._state.model))[0], self._state.active_adapter()

    def _attach(self, state: State, reason: str) -> None:
        self._state, self._steps = state, PackedSteps(state, reason)
        self._model_key, self._may_share = self._describe_model(), self.continuous_batching_config.allow_block_sharing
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
        (selection,) = selections_of(self._state, experts, [input_ids])
        return self._submit(_Request(request_id or self._new_request_id(), selection, arguments))

    def add_requests(self, inputs: list[list[int]], *args: Any, experts: Any = None, **kwargs: Any) -> list[str]:
        return self.add_selected(inputs, selections_of(self._state, experts, inputs), *args, **kwargs)

    def add_selected(
        self, inputs: list[list[int]], selections: list[Choice | Selection], *args: Any, **kwargs: Any
    ) -> list[str]:
        names = super().add_requests(inputs, *args, experts=(deferred := _Deferred()), **kwargs)
        for index in loading_order(selections):
            self._submit(_Request(names[index], selections[index], deferred[names[index]]))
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
