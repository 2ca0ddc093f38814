"""Transformers' continuous-batching manager, as its users know it, on our engine."""

import asyncio
import contextlib
import dataclasses
import itertools
import queue
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._compat import batching
from .._compat.batching import ContinuousBatchingManager, GenerationOutput, RequestStatus
from ..routing.choice import Choice
from ..tuner.report import DecodeReport
from ..tuner.state import Selection, State
from .admission import loading_order, selections_of
from .batcher import Batcher
from .request import Output, Request
from .settings import limits_of, sampling_of


class Workload(NamedTuple):
    """All that a manager will be asked for, which spares it memory and graphs. `tokens` may be unknown."""

    requests: int
    tokens: int | None


@dataclasses.dataclass
class _Result:
    """A request's result so far, with the id of the request that it is a child of, or else its own."""

    parent: str
    output: Any
    streaming: bool


class Manager(ContinuousBatchingManager):
    """`add_request` and `add_requests` also take `experts=`, and the fields of `Sampling` for those requests alone.

    It is a subclass so that Transformers recognises it. It shares no code with its base class.
    """

    def __init__(self, state: State, generation_config: Any, batching_config: Any, workload: Workload | None) -> None:
        self.model, self.generation_config, self.continuous_batching_config = (
            state.model,
            generation_config,
            batching_config,
        )
        self.num_return_sequences = generation_config.num_return_sequences or 1
        self.warmed_up = workload is not None  # one known workload needs only some of the graphs
        self._state, self._numbers = state, itertools.count()
        self._results: dict[Request, _Result] = {}
        self._queue: queue.Queue[Any] = queue.Queue()
        self._handlers: dict[str, tuple[Callable[[Any], None], asyncio.AbstractEventLoop]] = {}
        limits, most_tokens = limits_of(batching_config), workload and workload.tokens
        limits = dataclasses.replace(limits, running=min(limits.running, workload.requests)) if workload else limits
        self._batcher: Batcher | None = Batcher(state.model, limits, self._deliver, most_tokens=most_tokens)
        self._last_report = self._batcher.report

    @property
    def batcher(self) -> Batcher:
        """One that was freed by `stop` is made anew."""
        self._batcher = self._batcher or Batcher(self.model, limits_of(self.continuous_batching_config), self._deliver)
        return self._batcher

    @property
    def report(self) -> DecodeReport:
        return self._last_report if self._batcher is None else self._batcher.report

    def fits_model(self) -> bool:
        return self._batcher is not None and self._batcher.fits_model()

    def warmup(self) -> None:
        self.batcher.warm_up()
        self.warmed_up = True

    def is_running(self) -> bool:
        return self._batcher is not None and self._batcher.is_running()

    def start(self) -> None:
        self.batcher.start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        if self._batcher is None:
            return
        self._batcher.stop(drain=not hard_stop)
        if block:
            self._batcher.join(timeout)
        if keep_for_next_session:
            batching.cache_manager(self.model, self)
        elif not self.is_running():
            self._last_report, self._batcher = self.report, None

    def join(self, stop_trigger_time: float = 0.0, timeout: float | None = None) -> None:
        if self._batcher is not None:
            self._batcher.join(timeout)

    def destroy(self) -> None:
        self.stop()

    @contextlib.contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        if release_memory:
            warnings.warn("AdaFuse's engine keeps its cache during a pause. Stop the manager to free it.", stacklevel=3)
        with self.batcher.paused():
            yield 0 if release_memory else None

    def add_request(
        self, input_ids: list[int], request_id: str | None = None, *args: Any, experts: Any = None, **kwargs: Any
    ) -> str | None:
        (selection,) = selections_of(self._state, experts, [input_ids])
        return self._add(selection, input_ids, request_id or f"req_{next(self._numbers)}", *args, **kwargs)

    def add_requests(self, inputs: list[list[int]], *args: Any, experts: Any = None, **kwargs: Any) -> list[str]:
        return self.add_selected(inputs, selections_of(self._state, experts, inputs), *args, **kwargs)

    def add_selected(
        self, inputs: list[list[int]], selections: list[Choice | Selection], *args: Any, **kwargs: Any
    ) -> list[str]:
        names = [f"req_{next(self._numbers)}" for _ in inputs]
        if self.generation_config.eos_token_id is None:
            kwargs.setdefault("eos_token_id", getattr(self.model.config, "eos_token_id", None))
        for index in loading_order(selections):
            self._add(selections[index], inputs[index], names[index], *args, **kwargs)
        return names

    def cancel_request(self, request_id: str) -> None:
        for request, result in list(self._results.items()):
            if request_id in (result.parent, result.output.request_id) and self._results.pop(request, None) is not None:
                self.batcher.cancel(request)

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> Any:
        if self._queue.empty() and not self.is_running():
            return None
        with contextlib.suppress(queue.Empty):
            if request_id in (None, (result := self._queue.get(timeout=timeout)).request_id):
                return result
            self._queue.put(result)
        return None

    def __iter__(self) -> Iterator[Any]:
        while self.is_running() or not self._queue.empty():
            if (result := self.get_result(timeout=0.1)) is not None:
                yield result

    def request_id_iter(self, request_id: str) -> Iterator[Any]:
        while self.is_running():
            if (result := self.get_result(request_id, timeout=0.1)) is not None:
                yield result
                if result.is_finished():
                    return

    def register_result_handler(self, request_id: str, callback: Callable[[Any], None]) -> None:
        self._handlers[request_id] = (callback, asyncio.get_running_loop())

    def _add(
        self,
        selection: Choice | Selection,
        prompt: list[int],
        name: str,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **settings: Any,
    ) -> str | None:
        """As in Transformers, a request that can't be served gets a failed result, and a stopped manager takes none."""
        config, prompt = self.generation_config, [*map(int, prompt)]
        most = config.max_new_tokens if max_new_tokens is None else max_new_tokens
        most = max(1, self.batcher.capacity - len(prompt)) if most is None else most
        ends = config.eos_token_id if eos_token_id is None else eos_token_id
        end_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
        logprobs = 0 if self.continuous_batching_config.return_logprobs else None
        for own_name in batching.result_names(name, self.num_return_sequences):
            sampling = sampling_of(config, self.continuous_batching_config, settings, own_name.removeprefix(name), name)
            request = Request(prompt, most, None, sampling, end_tokens, logprobs=logprobs)
            output = GenerationOutput(own_name, prompt, timestamps=[] if record_timestamps else None)
            self._results[request] = _Result(name, output, streaming)
            try:
                self.batcher.submit(request, selection)
            except ValueError as error:
                self._deliver([Output(request, finish="error", error=error)])
            except RuntimeError as error:
                del self._results[request]
                warnings.warn(f"The request {name!r} was dropped. {error}", stacklevel=3)
                return None
        return name

    def _deliver(self, outputs: list[Output]) -> None:
        now = time.perf_counter()
        for step in outputs:
            if (result := self._results.get(step.request)) is None:
                continue
            output = result.output
            if step.token is not None:
                output.generated_tokens.append(step.token)
                output.logprobs += [] if step.logprobs is None else [step.logprobs.sampled]
                if output.timestamps is not None:
                    output.timestamps.append(now)
            began = now if output.lifespan[0] < 0 else output.lifespan[0]
            output.lifespan, output.status = (began, -1), RequestStatus.DECODING
            if step.finish is not None:
                self._results.pop(step.request, None)
                output.lifespan, output.error = (began, now), None if step.error is None else str(step.error)
                output.status = RequestStatus.FINISHED if step.error is None else RequestStatus.FAILED
                self._publish(output)
            elif result.streaming:
                lists = {name: getattr(output, name) for name in ("generated_tokens", "logprobs", "timestamps")}
                self._publish(dataclasses.replace(output, **{n: v.copy() for n, v in lists.items() if v is not None}))

    def _publish(self, output: Any) -> None:
        find = self._handlers.pop if output.is_finished() else self._handlers.get
        if (handler := find(output.request_id, None)) is None:
            self._queue.put(output)
        else:
            handler[1].call_soon_threadsafe(handler[0], output)
