"""Serves many requests at once on one model, a step at a time."""

import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch

from ..engine.cache import Sizes
from ..engine.engine import Engine, Result
from ..engine.executors.unpaged import UnpagedRunner
from ..engine.inspection import inspect_model
from ..engine.step import Step
from ..routing.choice import Choice
from ..sampling.sampler import Draws
from ..sampling.trees import Forest
from ..tuner.report import DecodeReport
from ..tuner.state import Selection, State
from . import runner
from .admission import Admission, selections_of
from .building.guesser import MOST_GUESSES, Guesser
from .checks import check_limits, check_request
from .flight import Flight, Progress
from .request import Limits, Output, Request, Stats, TokenMask
from .sequence import Portion, Sequence
from .weights import checksum

MODEL_CHANGED = "The model or its active adapter has changed since this manager was made. Make a new manager."


class Scheduler:
    """Requests join and leave at every `step`. It owns their pages, prefixes and slots. One thread at a time uses it.

    Args:
        source: The sizes to set a runner up for. Or one that is ready, for a caller that will `seat` its own sequences.
        weights_change: Whether to look for changes to the model whenever work arrives at an idle scheduler.
        most_tokens: What all requests together will need, if that is known. The cache is then no larger.
        wake: With it, other threads load LoRAs and compute the masks of groups, and call it each time they finish.
            Without it, `step` does that work too.

    Attributes:
        capacity: The most tokens of one request, prompt and answer.
        stalled: Whether the last step found nothing to do. So will the next, until a request or a `wake` comes.
    """

    def __init__(
        self,
        state: State,
        source: Limits | runner.Equipment,
        *,
        weights_change: bool = True,
        most_tokens: int | None = None,
        wake: Callable[[], None] | None = None,
    ) -> None:
        self._state, self._most_tokens, self._wake, self._weights_change = state, most_tokens, wake, weights_change
        self._limits = source if isinstance(source, Limits) else None
        if isinstance(source, Limits):
            check_limits(source)
            self._adapter = state.active_adapter()
            self._vocabulary = state.model.config.get_text_config().vocab_size
            self._set_up()
        else:
            self._setup, self._builder = source, source.builder
        self.capacity, self.stalled = self._setup.capacity, False
        self._admission = Admission(state, isinstance(source, Limits) and source.reuses_prefixes, wake)
        self._new: dict[Request, Choice | Selection] = {}  # they hold nothing yet
        self._held: dict[Request, Sequence] = {}  # until there is a runner that can serve their LoRAs
        self._held_left = False
        self._seated: dict[Request, Sequence] = {}  # the builder's, waiting or running
        self._answers: dict[Sequence, Progress] = {}
        self._masking = ThreadPoolExecutor(1, "adafuse-masks")
        self._masks: queue.SimpleQueue[tuple[Sequence, numpy.ndarray | Exception]] = queue.SimpleQueue()
        self._outputs: list[Output] = []
        self._flight: Flight | None = None
        self._checksum: torch.Tensor | None = None

    def check(self, request: Request, selection: Choice | Selection | None = None) -> Choice | Selection:
        """From any thread. A bad request raises. Gives its `experts` as `add` takes them, unless they are passed."""
        if self._state.active_adapter() != self._adapter:
            raise ValueError(MODEL_CHANGED)
        check_request(request, self._vocabulary, self.capacity)
        return selection or selections_of(self._state, request.experts, [request.prompt], self._setup.repeatable)[0]

    def add(self, request: Request, selection: Choice | Selection) -> None:
        self._new[request] = selection

    def seat(self, sequence: Sequence) -> None:
        """Like `add`, for a request that is checked and has its experts."""
        self._answers[sequence] = Progress(Draws(sequence.request))
        self._seat(sequence)

    def cancel(self, request: Request) -> None:
        """Its pages and slots are free at once, and it gets no more outputs."""
        self._new.pop(request, None)
        self._admission.withdraw(request)
        if (sequence := self._held.pop(request, None)) is not None:
            sequence.release()
            self._held_left = True
        if (sequence := self._seated.pop(request, None)) is not None:
            self._builder.remove(sequence)
            del self._answers[sequence]

    def step(self, admits: bool = True) -> list[Output]:
        """Launch a step, retire the one before it, and then launch the sampling, which needs what that one picked.

        So on a GPU the host works while the device does, and the outputs are those of the step before. Without
        `admits`, requests that hold nothing yet are left for later.
        """
        self._admit(admits)
        flew = self._flight is not None
        if self._setup.guessing is not None and self._builder.must_land:
            self._retire()
        parts = self._builder.build()
        forest = self._forest_for(parts)
        result = self._run(parts, forest) if parts else None
        self._retire()
        if result is not None and any(part.sequence in self._answers for part in parts):
            self._sample(parts, result, forest)
        if not self._setup.overlaps:
            self._retire()
        self.stalled = not (flew or parts or self._outputs)
        return self._hand_over()

    def land(self) -> list[Output]:
        """Wait for the step in flight, and launch no other."""
        self._retire()
        return self._hand_over()

    def fail_all(self, error: Exception) -> list[Output]:
        """Leave no request open, and no slot held."""
        self._flight = None
        for request in [*self._seated, *self._held, *self._admission.requests, *self._new]:
            self._fail(request, error)
        self._admission.flush()
        return self._hand_over()

    @property
    def is_busy(self) -> bool:
        """Whether any request is under way. If none is, the scheduler holds nothing of the model's."""
        return bool(self._seated or self._held or self._outputs or self._flight or self._admission.is_busy)

    @property
    def has_work(self) -> bool:
        return bool(self._new) or self.is_busy

    @property
    def report(self) -> DecodeReport:
        return self._setup.runner.report(self._setup.reasons)

    def stats(self) -> Stats:
        """From any thread."""
        builder, running = self._builder, len(self._builder.running)
        requests = len(self._new) + len(self._admission.requests) + len(self._held) + len(self._seated)
        counts = [builder.counts[name] for name in Stats._fields[4:]]
        return Stats(running, max(0, requests - running), builder.pages.count, builder.pages.used, *counts)

    def warm_up(self) -> None:
        """Compile and capture now what steps would otherwise wait for."""
        runner.warm_up(self._setup)

    def fits_model(self) -> bool:
        """Whether the model is still the one that the scheduler was made for, but for the values of its weights."""
        same = self.report.strategy == "off" or inspect_model(self._state)[1:] == self._inspection[1:]
        return same and self._state.active_adapter() == self._adapter

    def follow_model(self) -> bool:
        """End the reuse of prefixes if the weights have changed. Returns whether the model can still be served."""
        if not self._weights_change:
            return True
        if not self._pool_has_changed and not self.fits_model():
            for request in list(self._seated):
                self._fail(request, ValueError(MODEL_CHANGED))
            return False
        if self._setup.shares:
            before, self._checksum = self._checksum, checksum(self._state, self._inspection)
            if before is None or not torch.equal(before, self._checksum):
                self._builder.forget_prefixes()
        return True

    def check_integrity(self) -> None:
        """For tests, between two steps. Raises `AssertionError` if a request, a page or a state is lost or doubled."""
        builder, stages = self._builder, [*self._new, *self._admission.requests, *self._held, *self._seated]
        assert len(stages) == len(set(stages)), "a request is in two stages"
        assert {*builder.running, *builder.waiting} == {*self._seated.values()} == {*self._answers}, "one is lost"
        builder.check_integrity()
        if isinstance(engine := self._setup.runner, Engine):
            sliding = 0 if builder.sliding is None else builder.sliding.pages.count
            engine.cache.check_integrity(Sizes(builder.pages.count, sliding, builder.states.count))

    def _set_up(self) -> None:
        assert self._limits is not None
        state, self._revision = self._state, self._state.revision
        self._setup = runner.set_up(state, inspect_model(state), self._limits, self._most_tokens)
        self._builder = self._setup.builder
        self._inspection = inspect_model(state)  # a first pass may leave new buffers in a rotary embedding

    def _admit(self, admits: bool) -> None:
        if self._held_left:
            self._seat_held()
        if admits and self._new:
            for request, selection in list(self._new.items()):
                outcome = self._admission.enter(request, selection)
                del self._new[request]
                if outcome is not None:
                    self._arrive(request, outcome)
        for arrival in self._admission.arrivals():
            self._arrive(*arrival)
        while self._held and (not self._seated or isinstance(self._setup.runner, UnpagedRunner)):
            self._replace_runner()  # meanwhile the next LoRA's loading may change the pool again
        while not self._masks.empty():
            self._take_mask(*self._masks.get())

    def _arrive(self, request: Request, outcome: Sequence | Exception) -> None:
        if isinstance(outcome, Exception):
            return self._fail(request, outcome)
        self._held[request] = outcome  # so that a failure below gives its slots back
        if self._pool_has_changed and (len(self._held) > 1 or not self._can_join(outcome)):
            return None
        if not (self._seated or self.follow_model()) or self._has_other_experts(outcome.choice):
            return self._fail(request, ValueError(MODEL_CHANGED))
        del self._held[request]
        self.seat(outcome)
        return None

    def _seat(self, sequence: Sequence) -> None:
        request, sequence.origin = sequence.request, sequence.origin if self._setup.shares else None
        if self._limits is not None:  # processors can't go back, and a group's masks are kept off the steps' path
            most = 0 if request.processors or (request.mask and request.group is not None) else MOST_GUESSES
            sequence.guesser = self._setup.guessing and Guesser(sequence.tokens, sequence.origin, most)
        self._seated[request] = sequence
        self._builder.add(sequence)
        if len(request.prompt) + request.max_new_tokens > self._setup.capacity:
            self._fail(request, ValueError(f"The cache has shrunk to {self._setup.capacity} tokens, which is too few."))

    def _seat_held(self) -> None:
        held, self._held, self._held_left = self._held, {}, False
        for arrival in held.items():
            self._arrive(*arrival)

    def _has_other_experts(self, choice: Choice) -> bool:
        """Whether experts were added or removed after `check` had turned their names into places."""
        return self._adapter is not None and choice.num_experts not in (
            0,
            self._state.config(self._adapter).num_experts,
        )

    @property
    def _pool_has_changed(self) -> bool:
        return self._state.residency is not None and self._revision != self._state.revision

    def _can_join(self, sequence: Sequence) -> bool:
        """Whether the engine is in use, and was set up with all that the sequence's LoRAs need."""
        assert self._state.residency is not None
        in_use = bool(self._seated) and isinstance(self._setup.runner, Engine)
        return in_use and self._state.residency.revision_for(sequence.choice) <= self._revision

    def _replace_runner(self) -> None:
        """For a pool that has changed. An engine's requests have ended first. Unpaged ones are computed again."""
        self._retire()
        old = self._builder
        self._setup = self._setup._replace(runner=UnpagedRunner(self._state))  # frees the cache for the next one
        self._set_up()
        self.capacity = min(self.capacity, self._setup.capacity)
        self._builder.counts.update(old.counts)
        for sequence in old.vacate():
            self._seat(sequence)
        self._seat_held()

    def _forest_for(self, parts: list[Portion]) -> Forest | None:
        if (rules := self._setup.guessing) is None or not (size := parts[0].tree if parts else 0):
            return None
        texts = []
        for sequence in (part.sequence for part in parts):
            assert sequence.guesser is not None
            left = len(sequence.request.prompt) + sequence.request.max_new_tokens - len(sequence.tokens)
            texts.append(sequence.guesser.on_device(rules.table, size, sequence.pending - 1, left))
        return Forest(rules, texts, size)

    def _run(self, parts: list[Portion], forest: Forest | None) -> Result | None:
        pending = [part.sequence for part in parts if part.sequence.pending > part.picks and not part.tree]
        leading = self._flight.tokens_of(pending) if self._flight is not None and pending else None
        try:
            return self._setup.runner.run(
                Step([part.run for part in parts], leading, None if forest is None else forest.grow)
            )
        except torch.OutOfMemoryError as error:
            for part in parts:
                self._fail(part.sequence.request, error.with_traceback(None))
            return None

    def _sample(self, parts: list[Portion], result: Result, forest: Forest | None) -> None:
        for sequence in [part.sequence for part in parts if part.sequence.request.mask is not None and part.picks]:
            if (answer := self._answers.get(sequence)) is not None:
                if answer.allowed is None:
                    self._take_mask(sequence, _next_mask(sequence))
                sequence.ready = sequence.request.group is None
        self._flight = Flight(parts, result, self._answers, self._setup.sampler, forest, self._setup.repeatable)
        self._builder.counts["steps"] += 1

    def _retire(self) -> None:
        flight, self._flight = self._flight, None
        for part, output, guessed in () if flight is None else flight.land():
            self._take(part, output, guessed)
            self._outputs.append(output)
            if output.finish is not None:
                self.cancel(output.request)

    def _take(self, part: Portion, output: Output, guessed: bool) -> None:
        sequence, request, answer = part.sequence, output.request, self._answers[part.sequence]
        if output.token is None:
            return
        self._builder.complete(part, output.token, guessed)
        if not request.max_new_tokens:
            output.token, output.logprobs, output.experts, output.finish = None, None, None, "length"
            return
        self._builder.counts["new_tokens"] += 1
        if output.finish or output.token in request.end_tokens:
            output.finish = "stop"
        elif len(sequence.tokens) - len(request.prompt) == request.max_new_tokens:
            output.finish = "length"
        else:
            answer.draws.accept(output.token)
            answer.allowed = None
            if not sequence.ready:
                self._mask_aside(sequence) if self._wake is None else self._masking.submit(self._mask_aside, sequence)

    def _mask_aside(self, sequence: Sequence) -> None:
        """A group's many masks would hold up every step. So each of its sequences sits out until it has its own."""
        if sequence in self._answers:
            self._masks.put((sequence, _next_mask(sequence)))
            if self._wake is not None:
                self._wake()

    def _take_mask(self, sequence: Sequence, outcome: numpy.ndarray | Exception) -> None:
        if (answer := self._answers.get(sequence)) is None:
            return
        if isinstance(outcome, Exception):
            self._fail(sequence.request, outcome)
        else:
            answer.allowed, sequence.ready = outcome, True

    def _fail(self, request: Request, error: Exception) -> None:
        self.cancel(request)
        self._outputs.append(Output(request, finish="error", error=error))

    def _hand_over(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs


def _next_mask(sequence: Sequence) -> numpy.ndarray | Exception:
    """Tell its mask the new tokens of the answer, and ask what may follow."""
    mask: TokenMask | None = sequence.request.mask
    assert mask is not None
    try:
        for token in sequence.tokens[len(sequence.request.prompt) + sequence.masked :]:
            mask.accept(token)
            sequence.masked += 1
        return mask.allowed()
    except Exception as error:
        return error
