"""Transformers' continuous batching: its results, its kept manager, and its engine with the hooks for routing."""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .patches import upstream

_BATCHING = "transformers.generation.continuous_batching"
ContinuousBatchingManager: Any = upstream(f"{_BATCHING}:ContinuousBatchingManager")
GenerationOutput = upstream(f"{_BATCHING}.requests:GenerationOutput")
RequestStatus = upstream(f"{_BATCHING}.requests:RequestStatus")

_CHILD = "__child#"


def cached_manager(model: Any) -> Any:
    return getattr(model, "_cached_continuous_batching_manager", None)


def cache_manager(model: Any, manager: Any) -> None:
    """Keep `manager` for the model's next call, where Transformers keeps its own. `None` keeps none."""
    vars(model).pop("_cached_continuous_batching_manager", None)
    if manager is not None:
        model._cached_continuous_batching_manager = manager


def result_names(request_id: str, sequences: int) -> list[str]:
    """The ids of a request's results, in the order that `generate_batch` gives them."""
    return [*(f"{request_id}{_CHILD}{index}" for index in range(sequences - 1)), request_id]


def stock_manager(model: Any, config: Any, batching_config: Any, longest: int, new: int, requests: int) -> Any:
    """What Transformers' own `init_continuous_batching` gives for such a workload."""
    hints = upstream(f"{_BATCHING}.utils:WorkloadHints")(longest, new, requests)
    return type(model).init_continuous_batching.__wrapped__(model, config, batching_config, hints)


class HookedManager(ContinuousBatchingManager):
    """A subclass fills in the first three methods. The ids that they see are those of the caller's requests."""

    def _using_model(self, engine_thread: bool) -> AbstractContextManager:
        """Around the engine's life, and around a warm-up."""
        raise NotImplementedError

    def _turn(self) -> AbstractContextManager:
        """Around a turn of the engine's loop, which starts by taking in every request added so far."""
        raise NotImplementedError

    def _step(self, requests: list[tuple[str, int]], input_ids: Tensor, static: bool) -> AbstractContextManager[bool]:
        """Around a step, on its stream. `requests` have their token counts, and any tokens past them are padding.

        With `static` the engine wants to capture, replay or compile the step. The context says whether it may.
        """
        raise NotImplementedError

    def _live_requests(self) -> set[str]:
        if (processor := self.batch_processor) is None:
            return set()
        scheduler = processor.scheduler
        return {name.partition(_CHILD)[0] for name in (*scheduler.active_requests, *scheduler.waiting_requests)}

    def _new_request_id(self) -> str:
        with self._request_lock:
            self._request_counter += 1
            return f"req_{self._request_counter - 1}"

    def _fail(self, request_id: str, prompt: list[int], error: str) -> None:
        for name in result_names(request_id, self.num_return_sequences):
            self.output_router.deliver(GenerationOutput(name, prompt, error=error, status=RequestStatus.FAILED))

    def _share_prefixes(self, shares: bool) -> None:
        self.continuous_batching_config.allow_block_sharing = self._use_prefix_sharing = shares

    @property
    def _is_sharded(self) -> bool:
        return self.distributed_helper.tp_size > 1

    def warmup(self) -> None:
        with self._using_model(engine_thread=False):
            super().warmup()

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        with self._using_model(engine_thread=True):
            super()._run_generation_loop(*args, **kwargs)

    def _generation_loop_body(self, *args: Any, **kwargs: Any) -> bool:
        with self._turn():
            return super()._generation_loop_body(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """The method that makes the processor has changed its name between releases; this attribute hasn't."""
        if name == "batch_processor" and value is not None:
            value.model_runner.compute_batch = functools.partial(self._compute_batch, value.model_runner)
        super().__setattr__(name, value)

    def _compute_batch(self, runner: Any, model: Any, batch: dict[str, Any]) -> None:
        io = runner.inputs_and_outputs
        host = io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io
        requests = [(part.state.request_id.partition(_CHILD)[0], part.query_length) for part in host.requests_in_batch]

        def eager(*args: Any, **kwargs: Any) -> tuple[Callable[..., None], bool]:
            return runner._forward_process_and_sample, False

        stream = io.compute_stream
        on_stream = (
            contextlib.nullcontext() if stream is None else torch.get_device_module(stream.device).stream(stream)
        )
        with on_stream, self._step(requests, batch["input_ids"], runner.pad_inputs) as static:
            runner._get_forward_fn = functools.partial(type(runner)._get_forward_fn, runner) if static else eager
            type(runner).compute_batch(runner, model, batch)
