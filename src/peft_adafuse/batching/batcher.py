"""Serves many requests at once on one model, in a thread of its own."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..engine.graphs import available
from ..engine.guesser import Guesser, Memory
from ..engine.inspection import inspect_model
from ..engine.step import Step
from ..routing.choice import Choice
from ..tuner.report import DecodeReport
from ..tuner.state import Selection, find_state
from . import runner
from .admission import Admission, selections_of
from .checks import check_limits, check_request
from .flight import Answer, Flight
from .request import Limits, Output, Request, Stats
from .sampler import Draws
from .scheduler import Part, Sequence
from .unpaged import UnpagedRunner
from .weights import checksum

MODEL_CHANGED = "The model or its active adapter has changed since this manager was made. Make a new manager."


class Batcher:
    """Requests join and leave at every step. The host prepares the next step while the device runs this one.

    Args:
        model: A Transformers model with an AdaFuse adapter, or the base of an `ExpertPool`.
        deliver: Is given each step's outputs, on the batcher's thread.
        weights_change: Whether to look for changes to the model whenever work arrives at an idle batcher.
        most_tokens: What all requests together will need, if that is known. The cache is then no larger.

    Attributes:
        capacity: The most tokens of one request, prompt and answer.
        failure: What ended the thread, if anything did. Every request then got it as its error.
    """

    def __init__(
        self,
        model: Any,
        limits: Limits,
        deliver: Callable[[list[Output]], None],
        *,
        weights_change: bool = True,
        most_tokens: int | None = None,
    ) -> None:
        check_limits(limits)
        self._state = state = find_state(model.eval())
        self._deliver, self._weights_change, self._adapter = deliver, weights_change, state.active_adapter()
        self._limits, self._most_tokens = limits, most_tokens
        self._held: list[Sequence] = []  # until the runner is set up for a pool that has grown
        with state.guard.hold(exclusive=False):
            self._set_up()
        self._admission = Admission(state, limits.reuses_prefixes, lambda *arrival: self._post(self._arrive, *arrival))
        self._vocabulary = state.model.config.get_text_config().vocab_size
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: dict[Request, Sequence | None] = {}  # submitted and not ended; `None` until it has its experts
        self._answers: dict[Sequence, Answer] = {}
        self._outputs: list[Output] = []
        self._successors: Memory = {}
        self._flight: Flight | None = None
        self._checksum: list[int] | None = None
        self._thread: threading.Thread | None = None
        self._accepting, self._draining = True, False
        self.failure: Exception | None = None

    def _set_up(self) -> None:
        state, self._revision = self._state, self._state.revision
        self._setup = setup = runner.set_up(state, inspect_model(state), self._limits, self._most_tokens)
        self._inspection = inspect_model(state)  # a first pass may leave new buffers in a rotary embedding
        self._scheduler, self._shares, self.capacity = setup.scheduler, setup.shares, setup.capacity

    def _follow_pool(self) -> None:
        """Once the running requests have ended, replace a runner that can't serve the LoRAs of those that are held."""
        counts, held, self._held = self._scheduler.counts, self._held, []
        self._setup = self._setup._replace(runner=UnpagedRunner(self._state))  # frees the cache for the next one
        self._set_up()
        self._scheduler.counts.update(counts)
        for sequence in held:
            self._arrive(sequence.request, sequence)

    @property
    def report(self) -> DecodeReport:
        return self._setup.runner.report(self._setup.reasons)

    def fits_model(self) -> bool:
        """Whether the model is still the one that the batcher was made for, but for the values of its weights."""
        same = self.report.strategy == "off" or inspect_model(self._state)[1:] == self._inspection[1:]
        return same and self._state.active_adapter() == self._adapter

    def warm_up(self) -> None:
        """Compile and capture now what steps would otherwise wait for. Call it before `start`."""
        with self._state.guard.hold(exclusive=False):
            runner.warm_up(self._setup)

    def start(self) -> None:
        """A batcher that has stopped can start again, with its prefixes."""
        if not self.is_running():
            self._accepting, self._draining, self.failure = True, False, None
            guarded = self._state.guard.writer == threading.get_ident()  # the caller holds the model for us
            self._thread = threading.Thread(target=self._serve, args=(guarded,), name="adafuse-batcher", daemon=True)
            self._thread.start()

    def submit(self, request: Request, selection: Choice | Selection | None = None) -> None:
        """From any thread. A bad request raises here. `selection` is its `experts`, if they are checked already."""
        if self._state.active_adapter() != self._adapter:
            raise ValueError(MODEL_CHANGED)
        check_request(request, self._vocabulary, self.capacity)
        selection = selection or selections_of(self._state, request.experts, [request.prompt])[0]
        with self._lock:
            if not self._accepting:
                raise RuntimeError("The batcher has stopped.") from self.failure
            self._open[request] = None
            self._admission.enter(request, selection, lambda: request not in self._open)

    def cancel(self, request: Request) -> None:
        """From any thread. Its pages and slots are free before the next step."""
        self._post(self._close, request)

    def stats(self) -> Stats:
        scheduler, running = self._scheduler, len(self._scheduler.running)
        counts = [scheduler.counts[name] for name in Stats._fields[4:]]
        return Stats(running, max(0, len(self._open) - running), scheduler.pages.count, scheduler.pages.used, *counts)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No step runs meanwhile, so the caller may change the weights. Running requests keep what they have cached."""
        if not self.is_running():
            raise RuntimeError("The batcher isn't running, so it can't pause.")
        reached, resume = threading.Event(), threading.Event()

        def wait() -> None:
            self._land()
            reached.set()
            resume.wait()
            self._follow_model()

        self._post(wait)
        try:
            while not reached.wait(0.1) and self.is_running():
                pass
            yield
        finally:
            resume.set()

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def stop(self, drain: bool = False) -> None:
        """Take no more requests. Those that are open finish if `drain` is set, and else fail."""
        with self._lock:
            self._accepting = False

        def act() -> None:
            self._draining = True
            if not drain:
                self._fail_all(RuntimeError("The batcher stopped first."))

        if self.is_running():
            self._post(act)
        else:
            self._wind_up(RuntimeError("The batcher stopped first."))

    def join(self, timeout: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def _post(self, action: Callable[..., None], *arguments: Any) -> None:
        self._inbox.put(functools.partial(action, *arguments))

    def _serve(self, guarded: bool) -> None:
        device = self._state.model.device
        with contextlib.ExitStack() as stack:
            try:
                guard = self._state.guard
                stack.enter_context(guard.as_deputy() if guarded else guard.hold(exclusive=False))
                stack.enter_context(torch.cuda.device(device if device.type == "cuda" else -1))
                stack.enter_context(torch.no_grad())
                while self._open or not self._draining:
                    self._turn(overlaps=available(device))
            except Exception as error:
                self.failure = error
            self._wind_up(self.failure or RuntimeError("The batcher stopped first."))

    def _turn(self, overlaps: bool) -> None:
        """Launch a step, then read the one before it, and then launch the sampling, which needs what was read."""
        if self._held and not self._answers and self._flight is None:
            self._follow_pool()
        elif not self._answers and not self._outputs and self._flight is None:
            self._inbox.get()()
        while not self._inbox.empty():
            self._inbox.get()()
        if self._flight is not None and (self._flight.guesses or self._scheduler.wants_guesses):
            self._land()
        parts, result = self._scheduler.schedule(), None
        if parts:
            pending = [part.sequence for part in parts if part.sequence.pending > part.picks]
            leading = self._flight.tokens_of(pending) if self._flight is not None and pending else None
            try:
                step = Step([part.whole_run for part in parts], leading, any(part.guesses for part in parts))
                result = self._setup.runner.run(step)
            except torch.OutOfMemoryError as error:
                for part in parts:
                    self._fail(part.sequence.request, error.with_traceback(None))
        self._land()
        if result is not None:
            self._flight = Flight(parts, result, self._answers)
            self._scheduler.counts["steps"] += 1
        if not overlaps:
            self._land()

    def _land(self) -> None:
        flight, self._flight = self._flight, None
        for part, output in () if flight is None else flight.land():
            try:
                self._take(part, output)
            except Exception as error:  # from the request's mask
                output = Output(output.request, finish="error", error=error)
            self._outputs.append(output)
            if output.finish is not None:
                self._close(output.request)
        if self._outputs:
            outputs, self._outputs = self._outputs, []
            self._deliver(outputs)
        for sequence, answer in [item for item in self._answers.items() if item[0].request.mask is not None]:
            try:
                answer.allowed = sequence.request.mask.allowed() if answer.allowed is None else answer.allowed  # type: ignore
            except Exception as error:
                self._fail(sequence.request, error)

    def _take(self, part: Part, output: Output) -> None:
        sequence, request, answer = part.sequence, output.request, self._answers[part.sequence]
        if output.token is None:
            return
        self._scheduler.complete(part, output.token)
        if not request.max_new_tokens:
            output.token, output.logprobs, output.experts, output.finish = None, None, None, "length"
            return
        self._scheduler.counts["new_tokens"] += 1
        if output.token in request.end_tokens:
            output.finish = "stop"
        elif len(sequence.tokens) - len(request.prompt) == request.max_new_tokens:
            output.finish = "length"
        else:
            answer.draws.accept(output.token)
            if request.mask is not None:
                answer.allowed = None
                request.mask.accept(output.token)

    def _arrive(self, request: Request, outcome: Sequence | Exception) -> None:
        if isinstance(outcome, Exception):
            return self._fail(request, outcome)
        if request not in self._open:
            return outcome.release()
        if self._state.residency is not None and self._revision != self._state.revision:
            return self._held.append(outcome)
        outcome.origin = outcome.origin if self._shares else None
        if not self._answers and not self._follow_model():
            outcome.release()
            return self._fail(request, ValueError(MODEL_CHANGED))
        self._open[request], self._answers[outcome] = outcome, Answer(Draws(request))
        if self._setup.speculates and request.mask is None:  # a mask can't be asked about tokens that it hasn't seen
            memory = None if outcome.origin is None else self._successors
            outcome.guesser = Guesser(request.prompt, memory=memory, origin=outcome.origin)
        self._scheduler.add(outcome)

    def _follow_model(self) -> bool:
        """End the reuse of prefixes if the weights have changed. Returns whether the model can still be served."""
        if not self._weights_change:
            return True
        if not self.fits_model():
            for request in [request for request, sequence in list(self._open.items()) if sequence is not None]:
                self._fail(request, ValueError(MODEL_CHANGED))
            return False
        if self._shares and (now := checksum(self._state, self._inspection)) != self._checksum:
            self._checksum = now
            self._scheduler.forget_prefixes()
        return True

    def _close(self, request: Request) -> None:
        if (sequence := self._open.pop(request, None)) is not None:
            self._scheduler.remove(sequence)
            del self._answers[sequence]

    def _fail(self, request: Request, error: Exception) -> None:
        if request in self._open:
            self._close(request)
            self._outputs.append(Output(request, finish="error", error=error))

    def _fail_all(self, error: Exception) -> None:
        for request in list(self._open):
            self._fail(request, error)

    def _wind_up(self, error: Exception) -> None:
        """Leave no request open, and no slot held."""
        with self._lock:
            self._accepting, self._flight = False, None
        self._fail_all(error)
        self._admission.flush()
        while self._held:
            self._held.pop().release()
        while not self._inbox.empty():
            if (action := self._inbox.get()).func == self._arrive:  # type: ignore[attr-defined]
                action()
        self._land()
