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

from ..._compat import batching
from ..._compat.batching import ContinuousBatchingManager, GenerationOutput, RequestStatus
from ...routing.choice import Choice
from ...routing.sampled import SampledRoutes
from ...schedule.admission import loading_order, selections_of
from ...schedule.batcher import Batcher
from ...schedule.request import Output, Request
from ...tuner.report import DecodeReport
from ...tuner.state import Selection, State
from .settings import RequestMaker, limits_of


class Workload(NamedTuple):
    """All that a manager will be asked for, which spares it memory and graphs. `tokens` may be unknown."""

    requests: int
    tokens: int | None


@dataclasses.dataclass
class _Result:
    """A request's result so far."""

    output: Any
    streaming: bool


class Manager(ContinuousBatchingManager):
    """`add_request` and `add_requests` also take `experts=`, and the fields of `Sampling` for those requests alone.

    It is a subclass so that Transformers recognises it. It shares no code with its base class.

    Attributes:
        sampled: Is told the routes of each answer, for a trainer.
    """

    def __init__(
        self, state: State, generation_config: Any, batching_config: Any, repeatable: bool, workload: Workload | None
    ) -> None:
        self.model, self._repeatable = state.model, repeatable
        self.sampled: SampledRoutes | None = None
        self.configure(generation_config, batching_config)
        self.warmed_up = workload is not None  # one known workload needs only some of the graphs
        self._state, self._numbers = state, itertools.count()
        self._results: dict[Request, _Result] = {}
        self._requests: dict[str, Request] = {}
        self._queue: queue.Queue[Any] = queue.Queue()
        self._handlers: dict[str, tuple[Callable[[Any], None], asyncio.AbstractEventLoop]] = {}
        self._limits = limits = limits_of(batching_config, repeatable)
        options: dict[str, Any] = {}
        if workload is not None:  # its caller has the model to itself
            limits = dataclasses.replace(limits, running=min(limits.running, workload.requests))
            options = {"most_tokens": workload.tokens, "weights_change": False}
        self._batcher: Batcher | None = Batcher(state.model, limits, self._deliver, **options)
        self._last_report = self._batcher.report

    def configure(self, generation_config: Any, batching_config: Any) -> None:
        """For the requests to come. The cache keeps its sizes."""
        self._maker = RequestMaker(self.model, generation_config, batching_config)
        self.continuous_batching_config = batching_config
        self.num_return_sequences = self._maker.config.num_return_sequences

    @property
    def generation_config(self) -> Any:
        return self._maker.config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self.configure(config, self.continuous_batching_config)

    @property
    def batcher(self) -> Batcher:
        """One that was freed by `stop` is made anew."""
        self._batcher = self._batcher or Batcher(self.model, self._limits, self._deliver)
        return self._batcher

    @property
    def report(self) -> DecodeReport:
        return self._last_report if self._batcher is None else self._batcher.report

    def fits(self, batching_config: Any, repeatable: bool) -> bool:
        """Whether its cache and graphs can serve the model as it is now, with the sizes in `batching_config`."""
        return (
            self._batcher is not None
            and self._limits == limits_of(batching_config, repeatable)
            and self._batcher.fits_model()
        )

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
        selections, name = (
            selections_of(self._state, experts, [input_ids], self._repeatable),
            request_id or f"req_{next(self._numbers)}",
        )
        return name if self._add([input_ids], selections, [name], *args, **kwargs) else None

    def add_requests(self, inputs: list[list[int]], *args: Any, experts: Any = None, **kwargs: Any) -> list[str]:
        return self.add_selected(inputs, selections_of(self._state, experts, inputs, self._repeatable), *args, **kwargs)

    def add_selected(
        self, inputs: list[list[int]], selections: list[Choice | Selection], *args: Any, **kwargs: Any
    ) -> list[str]:
        names = [f"req_{next(self._numbers)}" for _ in inputs]
        self._add(inputs, selections, names, *args, **kwargs)
        return names

    def cancel_request(self, request_id: str) -> None:
        for name in batching.result_names(request_id, self.num_return_sequences):
            if (request := self._requests.pop(name, None)) is not None:
                self._results.pop(request, None)
                self.batcher.cancel(request)

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> Any:
        """Without a `timeout` it waits for as long as the manager runs."""
        while self.is_running() or not self._queue.empty():
            with contextlib.suppress(queue.Empty):
                result = self._queue.get(timeout=0.1 if timeout is None else timeout)
                if request_id in (None, result.request_id):
                    return result
                return self._queue.put(result)
            if timeout is not None:
                break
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
        prompts: list[list[int]],
        selections: list[Choice | Selection],
        names: list[str],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **settings: Any,
    ) -> bool:
        """As in Transformers, a request that can't be served gets a failed result, and a stopped manager takes none."""
        maker, batcher, sampling = self._maker, self.batcher, self._maker.sampling(settings)
        for index in loading_order(selections):
            prompt, parent = [*map(int, prompts[index])], names[index]
            for name in batching.result_names(parent, self.num_return_sequences):
                output = GenerationOutput(name, prompt, timestamps=[] if record_timestamps else None)
                own, request = (
                    maker.seeded(sampling, str(prompt) if self._repeatable else parent, name.removeprefix(parent)),
                    Request(prompt, 0),
                )
                try:
                    request = maker.request(prompt, own, max_new_tokens, eos_token_id, batcher.capacity)
                    request.keeps_routes = self.sampled is not None
                    self._results[request], self._requests[name] = _Result(output, streaming), request
                    batcher.submit(request, selections[index])
                except ValueError as error:
                    self._results[request] = _Result(output, streaming)
                    self._deliver([Output(request, finish="error", error=error)])
                except RuntimeError as error:
                    if self._results.pop(request, None) is None:  # it isn't the batcher's refusal
                        raise
                    del self._requests[name]
                    warnings.warn(f"The request {parent!r} was dropped, with any after it. {error}", stacklevel=3)
                    return False
        return True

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
                self._requests.pop(output.request_id, None)
                output.lifespan, output.error = (began, now), None if step.error is None else str(step.error)
                output.status = RequestStatus.FINISHED if step.error is None else RequestStatus.FAILED
                if self.sampled is not None and step.routes is not None:
                    self.sampled.add_known([*output.prompt_ids, *output.generated_tokens], step.routes)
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
