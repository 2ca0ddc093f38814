"""Runs requests: a lone one on `generate`, which is fastest, and several in Transformers' continuous batching."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._compat.server import EngineDeadError
from ..tuner.state import find_state
from .batch import Batch
from .loading import end_tokens
from .settings import Sampling

TURN_SECONDS = 0.1
"""A request that can't join the batch takes turns with it."""

logger = logging.getLogger(__name__)

Send = Callable[[list[int], list[int], list[tuple[int | None, Exception | None]]], None]
"""Takes requests' numbers, a new token for each, and the requests that have ended."""


@dataclass
class Job:
    """`batched` is how many tokens had been written when the job joined the batch."""

    number: int
    prompt: list[int]
    max_new_tokens: int
    experts: Any
    sampling: Sampling
    tokens: list[int] = field(default_factory=list)
    batched: int | None = None


class Runner:
    def __init__(self, model: Any, batch: Batch | None, send: Send) -> None:
        self._model, self._batch, self._send = model, batch, send
        self._state, self._ends = find_state(model), end_tokens(model.generation_config)
        self._lock = threading.RLock()
        self._jobs: dict[int, Job] = {}
        self._alone = ThreadPoolExecutor(1, "generate")
        if batch is not None:
            threading.Thread(target=self._relay, args=(batch,), name="batch-results", daemon=True).start()

    def submit(self, job: Job) -> None:
        try:
            selection = self._state.select(job.experts)
        except ValueError as error:
            return self._send([], [], [(job.number, ValueError(str(error)))])
        with self._lock:
            self._jobs[job.number] = job
            if self._belongs_in_batch(job):
                self._join_batch(job)
            else:
                self._alone.submit(self._run_alone, job, selection)

    def cancel(self, number: int) -> None:
        with self._lock:
            if (job := self._jobs.pop(number, None)) and job.batched is not None and self._batch is not None:
                self._batch.manager.cancel_request(str(number))

    def close(self) -> None:
        for number in list(self._jobs):
            self.cancel(number)
        self._alone.shutdown()
        if self._batch is not None:
            self._batch.manager.stop(hard_stop=True)

    def _belongs_in_batch(self, job: Job) -> bool:
        return self._batch is not None and job.sampling.batchable and len(self._jobs) > 1

    def _join_batch(self, job: Job) -> None:
        """The batch reads what `generate` has written so far as part of the prompt."""
        assert self._batch is not None
        with self._lock:
            job.batched, left = len(job.tokens), job.max_new_tokens - len(job.tokens)
            request = (str(job.number), job.prompt + job.tokens, left, self._ends, job.experts, job.sampling)
            if job.number in self._jobs and not self._batch.add(*request):
                self._end(job, "Continuous batching has stopped.")

    def _end(self, job: Job, failure: Any = None) -> None:
        """The cause goes to the log alone, since it may hold the operator's paths."""
        with self._lock:
            self._jobs.pop(job.number, None)
        error = None
        if failure is not None:
            logger.error("A request for the experts %r failed: %s", job.experts, failure)
            error = RuntimeError(f"The request for the experts {job.experts!r} failed. The server's log says why.")
        self._send([], [], [(job.number, error)])

    def _relay(self, batch: Batch) -> None:
        while (output := batch.manager.get_result(timeout=1)) is not None or batch.runs:
            numbers, tokens, ended = [], [], []
            while output is not None:  # one message for a step's tokens
                if (job := self._jobs.get(int(output.request_id))) is not None:
                    new = output.generated_tokens[len(job.tokens) - (job.batched or 0) :]
                    job.tokens += new
                    numbers += [job.number] * len(new)
                    tokens += new
                    if output.error is not None or output.is_finished():
                        ended.append((job, output.error))
                output = batch.manager.get_result(timeout=0)
            if tokens:
                self._send(numbers, tokens, [])
            for job, error in ended:
                self._end(job, error)
        if batch.failure is not None:
            self._die(batch.failure)

    def _die(self, cause: Any) -> None:
        with self._lock:
            error = EngineDeadError("Continuous batching has stopped. The server's log says why.")
            logger.error("Continuous batching has stopped: %s", cause)
            self._send([], [], [(number, error) for number in (None, *self._jobs)])

    def _run_alone(self, job: Job, selection: Any) -> None:
        try:
            with self._state.lease(
                selection, lambda: job.number not in self._jobs
            ) as choice:  # the batch may free a slot
                self._generate(job, choice)
        except CancelledError:  # also how a job leaves for the batch
            if job.number in self._jobs:
                self._join_batch(job)
        except Exception as error:
            self._end(job, repr(error))
        else:
            self._end(job)

    def _generate(self, job: Job, choice: Any) -> None:
        turn, turn_began = contextlib.ExitStack(), 0.0

        def check() -> None:
            if job.number not in self._jobs or self._belongs_in_batch(job):
                raise CancelledError

        def begin_turn() -> None:
            nonlocal turn_began
            turn.enter_context(self._turn(job))
            turn_began = time.monotonic()

        def take(token: int) -> None:
            job.tokens.append(token)
            self._send([job.number], [token], [])
            if token not in self._ends and len(job.tokens) < job.max_new_tokens:
                check()
            if time.monotonic() > turn_began + TURN_SECONDS and self._batch_has_work():
                turn.close()
                time.sleep(TURN_SECONDS)
                begin_turn()

        check()
        with turn:
            begin_turn()
            prompt = torch.tensor([job.prompt], device=self._model.device)
            self._model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=job.max_new_tokens,
                experts=choice,
                streamer=_Streamer(take),
                **_generate_options(job.sampling),
            )

    def _batch_has_work(self) -> bool:
        with self._lock:
            return any(job.batched is not None for job in self._jobs.values())

    @contextlib.contextmanager
    def _turn(self, job: Job) -> Iterator[None]:
        with contextlib.nullcontext() if self._batch is None else self._batch.paused():
            try:
                yield
            finally:
                if job.sampling.seed is not None:
                    torch.seed()  # or one request's seed would decide what the others draw


@dataclass
class _Streamer:
    take: Callable[[int], None]

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim == 1:  # the prompt comes with its rows
            self.take(int(tokens))

    def end(self) -> None:
        pass


def _generate_options(sampling: Sampling) -> dict[str, Any]:
    def reseed(input_ids: Tensor, scores: Tensor) -> Tensor:
        """Before each draw, because the batch draws from the same generator in its turns."""
        torch.manual_seed(hash((sampling.seed, input_ids.shape[1])))
        return scores

    options: dict[str, Any] = {"do_sample": bool(sampling.temperature)}
    if sampling.temperature:
        options |= {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    if sampling.seed is not None:
        options["logits_processor"] = [reseed]
    extras = {"repetition_penalty": sampling.repetition_penalty, "sequence_bias": sampling.sequence_bias}
    return options | {name: value for name, value in extras.items() if value}
