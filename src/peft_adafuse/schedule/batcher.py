"""A thread around a `Scheduler`, so that any other thread can submit requests."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..routing.choice import Choice
from ..tuner.report import DecodeReport
from ..tuner.state import Selection, find_state
from .request import Limits, Output, Request, Stats
from .scheduler import Scheduler

STOPPED = "The batcher stopped first."


class Batcher:
    """It holds the model only while requests are under way. Steps run under the autocast that it was made under.

    Args:
        model: A Transformers model with an AdaFuse adapter, or the base of an `ExpertPool`.
        deliver: Is given each step's outputs, on the batcher's thread.
        options: For the `Scheduler`.

    Attributes:
        failure: What ended the thread, if anything did. Every request then got it as its error.
    """

    def __init__(self, model: Any, limits: Limits, deliver: Callable[[list[Output]], None], **options: Any) -> None:
        state = find_state(model.eval())
        self._guard, self._device, self._deliver = state.guard, state.model.device, deliver
        self._autocast = _autocast_of(self._device)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        with self._guard.hold(exclusive=False):
            wake = functools.partial(self._inbox.put, lambda: None)
            self._scheduler = Scheduler(state, limits, wake=wake, **options)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._pauser: int | None = None
        self._accepting, self._draining = True, False
        self.failure: Exception | None = None

    @property
    def capacity(self) -> int:
        return self._scheduler.capacity

    @property
    def report(self) -> DecodeReport:
        return self._scheduler.report

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def fits_model(self) -> bool:
        return self._autocast == _autocast_of(self._device) and self._scheduler.fits_model()

    def warm_up(self) -> None:
        """Call it before `start`."""
        with self._guard.hold(exclusive=False), self._casting():
            self._scheduler.warm_up()

    def reopen(self) -> None:
        """Take requests again after `stop`. The prefixes are still there."""
        if not self._accepting and not self.is_running():
            self._wind_up()  # a `stop` may have come just as the thread ended
            self._accepting, self._draining, self.failure = True, False, None

    def start(self) -> None:
        if not self.is_running():
            self.reopen()
            guarded = self._guard.writer == threading.get_ident()  # the caller holds the model for us
            self._thread = threading.Thread(target=self._serve, args=(guarded,), name="adafuse-batcher", daemon=True)
            self._thread.start()

    def submit(self, request: Request, selection: Choice | Selection | None = None) -> None:
        """A bad request raises here. `selection` is its `experts`, if they are checked already."""
        selection = self._scheduler.check(request, selection)
        with self._lock:
            if not self._accepting:
                raise RuntimeError("The batcher has stopped.") from self.failure
            self._inbox.put(functools.partial(self._scheduler.add, request, selection))

    def cancel(self, request: Request) -> None:
        """Its pages and slots are free before the next step."""
        self._inbox.put(functools.partial(self._scheduler.cancel, request))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No step runs meanwhile, so the caller may change the weights. Running requests keep what they have cached."""
        if self._thread is None or not self.is_running():
            raise RuntimeError("The batcher isn't running, so it can't pause.")
        if self._pauser == threading.get_ident():
            yield
            return
        reached, resume = threading.Event(), threading.Event()

        def wait() -> None:
            self._publish(self._scheduler.land())
            reached.set()
            resume.wait()
            if self._scheduler.is_busy:
                self._scheduler.follow_model()

        self._inbox.put(wait)
        with contextlib.ExitStack() as stack:
            stack.callback(resume.set)
            while not reached.wait(0.1) and self.is_running():
                pass
            stack.enter_context(self._guard.in_place_of(self._thread.ident))
            stack.callback(setattr, self, "_pauser", None)
            self._pauser = threading.get_ident()
            yield

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def stop(self, drain: bool = False) -> None:
        """Take no more requests. Those that are open finish if `drain` is set, and else fail."""
        with self._lock:
            self._accepting = False

        def act() -> None:
            self._draining = True
            if not drain:
                self._publish(self._scheduler.land() + self._scheduler.fail_all(RuntimeError(STOPPED)))

        self._inbox.put(act) if self.is_running() else self._wind_up()

    def join(self, timeout: float | None = None) -> None:
        if self._pauser == threading.get_ident() and timeout is None:
            raise RuntimeError("The manager can't end during its own pause. Wait for it after the pause.")
        if self._thread is not None:
            self._thread.join(timeout)

    def _casting(self) -> AbstractContextManager:
        """Autocast's cache of weights would outlive a change to them."""
        return torch.autocast(self._device.type, self._autocast, self._autocast is not None, cache_enabled=False)

    def _serve(self, guarded: bool) -> None:
        scheduler, device = self._scheduler, self._device
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._guard.as_deputy() if guarded else contextlib.nullcontext())
                stack.enter_context(torch.cuda.device(device if device.type == "cuda" else -1))
                stack.enter_context(torch.no_grad())
                stack.enter_context(self._casting())
                while scheduler.has_work or not self._draining:
                    self._obey(waits=not scheduler.has_work)
                    if scheduler.has_work:
                        self._work(guarded)
            except Exception as error:
                self.failure = error
            self._wind_up()

    def _work(self, guarded: bool) -> None:
        """Until no request is under way. New ones are left for later while another thread waits to change the model."""
        scheduler, guard = self._scheduler, self._guard
        with contextlib.nullcontext() if guarded else guard.hold_after_writers():
            self._publish(scheduler.step())
            while scheduler.is_busy:
                self._obey(waits=scheduler.stalled)
                self._publish(scheduler.step(admits=guarded or not guard.is_wanted))

    def _obey(self, waits: bool) -> None:
        if waits:
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _publish(self, outputs: list[Output]) -> None:
        if outputs:
            self._deliver(outputs)

    def _wind_up(self) -> None:
        with self._lock:
            self._accepting = False
        error = self.failure or RuntimeError(STOPPED)
        self._publish(self._scheduler.fail_all(error))
        while not self._inbox.empty():
            if isinstance(action := self._inbox.get(), functools.partial):  # a request, or its cancellation
                action()
        self._publish(self._scheduler.fail_all(error))


def _autocast_of(device: torch.device) -> torch.dtype | None:
    """This thread's."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
