"""The model's process: it loads, warms up, says what it serves, and takes messages until the link is closed."""

import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from ...experts.importing.sources import LoraError
from ...experts.library import add_expert
from ...loading import Sources
from ...pool.expert_pool import ExpertPool
from ...sampling.bias import Bias
from ...schedule.batcher import Batcher
from ...schedule.request import Output
from ...tuner.state import find_state
from .. import link
from ..errors import Refusal, bad_field, unusable_lora
from ..link import Job, Update
from ..log import start_logging
from ..settings import Settings
from ..vocabulary import Vocabulary
from .choosing import TurnChooser
from .describing import check_context, describe
from .masks import STACK_BYTES, Grammars

COMPILING_THREADS = 2

logger = logging.getLogger(__name__)


def run_worker(settings: Settings, sources: Sources, to_http: socket.socket) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # terminals and supervisors signal the whole group
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, name="watch-parent", daemon=True).start()
    start_logging()
    try:
        worker = Worker(settings, sources, to_http)
    except Exception as error:
        to_http.sendall(link.pack(str(error) or repr(error)))
    else:
        worker.run()


def _exit_with_parent() -> None:
    """Even if the parent is killed while the model loads: this process would keep the GPU's memory."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class Worker:
    """Passes jobs to the batcher, and sends back one message for each step.

    Grammars are compiled, LoRAs are read and turns are routed on other threads, so that they delay no other request.
    """

    def __init__(self, settings: Settings, sources: Sources, to_http: socket.socket) -> None:
        self._to_http, self._sending, self._submitting = to_http, threading.Lock(), threading.Lock()
        self._jobs: dict[int, Job] = {}
        self._lora_sources = dict(settings.loras)
        self._compiling, self._loading = ThreadPoolExecutor(COMPILING_THREADS), ThreadPoolExecutor(1)
        vocabulary = Vocabulary(sources.load_tokenizer())
        self._pool: ExpertPool | None = None
        if sources.adapter is None:
            sizes: dict[str, Any] = {"max_resident": settings.max_resident, "max_rank": settings.max_rank}
            self._pool = ExpertPool(model := sources.load_base(), settings.loras, **sizes)
            if settings.router is not None:
                self._pool.load_router(settings.router)
        else:
            model = sources.load_adapted(vocabulary.tokenizer).get_base_model()
        check_context(model, settings.limits.context)
        if model.device.type != "cpu" and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # the host's tensors are tiny, and waking other threads for them costs more
        self._tokenizer = vocabulary.tokenizer
        self._batcher = Batcher(model, settings.limits, self._deliver, weights_change=False)
        self._batcher.warm_up()
        # Only now, because sizing the cache drops the graphs that the turn router has captured.
        self._chooser = TurnChooser(find_state(model), vocabulary.tokenizer, self._return, settings.limits.repeatable)
        self._served = describe(model, self._batcher, settings, sources.base)
        self._grammars = Grammars(vocabulary, self._served.vocabulary_size)

    def run(self) -> None:
        gc.collect()
        gc.freeze()  # a full collection of the model's objects takes as long as 30 steps
        threading.stack_size(STACK_BYTES)
        self._batcher.start()
        threading.Thread(target=self._exit_on_failure, name="watch-batcher", daemon=True).start()
        self._send(self._served)
        with self._to_http.makefile("rb") as stream, contextlib.suppress(EOFError, ConnectionError):
            while True:
                match link.read(stream):
                    case "submit", jobs:
                        self._submit(jobs)
                    case "cancel", number:
                        self._cancel(number)
                    case "call", number, "route", (routing,):
                        self._chooser.submit(number, routing)
                    case "call", number, "load", arguments:
                        self._loading.submit(self._call, number, "load", arguments)
                    case "call", number, method, arguments:
                        self._call(number, method, arguments)
        self._batcher.stop()
        self._batcher.join()

    def stats(self) -> dict[str, int]:
        return self._batcher.stats()._asdict() | ({} if self._pool is None else self._pool.stats)

    def load(self, name: str, source: str, examples: list[Any] | None) -> None:
        """With `examples`, the router learns of the LoRA. Without, it knows that name as well as it did."""
        assert self._pool is not None
        try:
            if examples is None:
                self._pool._catalogue.register(name, source, read_now=True)
            else:
                options = {"examples": examples, "tokenizer": self._tokenizer, "replace": name in self._lora_sources}
                add_expert(self._pool, name, source, **options)
        except LoraError as error:
            logger.warning("%r", str(error))
            raise unusable_lora(error, [source]) from error
        except (ValueError, TypeError) as error:
            if examples is None:
                raise
            raise bad_field("examples", str(error)) from error
        self._lora_sources[name] = source

    def unload(self, name: str) -> None:
        assert self._pool is not None
        self._pool._catalogue.remove(name)
        del self._lora_sources[name]

    def _call(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = getattr(self, method)(*arguments)
        except Exception as error:
            result = error
        self._return(number, result)

    def _return(self, number: int, result: Any) -> None:
        self._send(("return", number, self._refusal(result) if isinstance(result, Exception) else result))

    def _submit(self, jobs: list[Job]) -> None:
        self._jobs.update((job.number, job) for job in jobs)
        if jobs[0].constraint is None:
            self._start(jobs)
        else:
            self._compiling.submit(self._start, jobs)

    def _start(self, jobs: list[Job]) -> None:
        """The jobs are one request's, which ends with the first of them that fails. They share their bias."""
        biases: dict[int, tuple[Any, Bias]] = {}  # by the id of the dict, which is kept so that its id stays its own
        for job in jobs:
            try:
                if id(given := job.sampling.logit_bias) not in biases:
                    biases[id(given)] = given, Bias(given)
                job.sampling = replace(job.sampling, logit_bias=biases[id(given)][1])
                job.group = jobs[0].number if len(jobs) > 1 else None
                if job.constraint is not None and job.number in self._jobs:
                    job.mask = self._grammars.mask(job.constraint, job.end_tokens)
                with self._submitting:
                    if job.number in self._jobs:
                        self._batcher.submit(job)
            except Exception as error:
                cause = Refusal(400, str(error)) if isinstance(error, ValueError | TypeError) else error
                self._deliver([Output(job, finish="error", error=cause)])
                return

    def _cancel(self, number: int) -> None:
        with self._submitting:
            if (job := self._jobs.pop(number, None)) is not None:
                self._batcher.cancel(job)

    def _deliver(self, outputs: list[Output]) -> None:
        rows: list[Update] = []
        for out in outputs:
            number = out.request.number  # type: ignore[attr-defined]
            finish = out.finish if out.error is None else self._refusal(out.error)
            if finish is not None:
                self._jobs.pop(number, None)
            rows.append((number, out.token, finish, out.experts, out.logprobs, out.prompt_logprobs, out.cached_tokens))
        self._send(("step", rows))

    def _refusal(self, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if self._batcher.failure is not None:
            return Refusal(503, "The model has crashed. The server's log says why.")
        if isinstance(error, LoraError):
            logger.warning("%r", str(error))
            return unusable_lora(error, list(self._lora_sources.values()))
        if isinstance(error, FloatingPointError):
            return Refusal(500, str(error), "numerical_error")
        logger.error("A request failed.", exc_info=error)
        return Refusal.unexpected()

    def _send(self, message: Any) -> None:
        data = link.pack(message)
        with self._sending, contextlib.suppress(ConnectionError):  # `run` notices that the link has closed
            self._to_http.sendall(data)

    def _exit_on_failure(self) -> None:
        self._batcher.join()
        if self._batcher.failure is not None:
            logger.error("The batcher has crashed.", exc_info=self._batcher.failure)
            os._exit(1)
