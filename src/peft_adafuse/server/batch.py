"""Transformers' continuous batching, set up to share a model with `generate`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from .._compat.generation import attention_implementation, switch_attention
from .._compat.server import WorkloadHints
from .settings import Sampling, Settings

MEMORY_SHARES = {"cuda": 0.7, "other": 0.1}
"""Of the free memory, for the engine's cache. Transformers' own 90% of a GPU would leave `generate` no room."""


class Batch:
    """
    Attributes:
        capacity: The most tokens of one request that the engine's cache holds.
    """

    def __init__(self, model: Any, settings: Settings, context: int) -> None:
        self._model, self._own_attention = model, attention_implementation(model.config)
        on_gpu = model.device.type == "cuda"
        defaults = {
            "per_request_processors": True,
            "max_memory_percent": MEMORY_SHARES["cuda" if on_gpu else "other"],
            "max_requests_per_batch": settings.max_requests,
            "use_cuda_graph": on_gpu,  # our kernels run only in captured steps
            "auto_switch_to_flash": settings.loading["attn_implementation"] is None,
        }
        # A request can set only those processors that the engine starts with, so none of these values is neutral.
        sampling = GenerationConfig(do_sample=True, temperature=0.5, top_k=2, top_p=0.5, eos_token_id=-1)
        config = ContinuousBatchingConfig(**defaults | settings.batching)
        try:
            self.manager = model.init_continuous_batching(sampling, config, WorkloadHints(max_prompt_length=context))
            self.manager.warmup()
        except BaseException:
            switch_attention(model.config, self._own_attention)
            raise
        self.attention = attention_implementation(model.config)
        self.capacity = self.manager.batch_processor.cache.max_single_request_tokens
        self.manager.start()

    def add(self, name: str, tokens: list[int], most: int, ends: list[int], experts: Any, sampling: Sampling) -> bool:
        """Whether the engine took the request. It samples in every row, so greedy search is a `top_k` of 1."""
        options = {"temperature": 1.0, "top_k": 1, "top_p": 1.0}
        if sampling.temperature:
            options = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
        added = self.manager.add_request(
            tokens, name, max_new_tokens=most, streaming=True, eos_token_id=ends or -1, experts=experts, **options
        )
        return added is not None

    @property
    def runs(self) -> bool:
        return self.manager.is_running() and self.failure is None

    @property
    def failure(self) -> Exception | None:
        return self.manager.background_thread_status.fatal_error

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hand the model back as it was loaded. Neither side's graph capture would survive the other's work."""
        with self.manager.pause():
            switch_attention(self._model.config, self._own_attention)
            try:
                yield
            finally:
                switch_attention(self._model.config, self.attention)
