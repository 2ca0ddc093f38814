"""Transformers' continuous batching: its results and its kept manager, and how `generate` reads its settings."""

from typing import Any

import torch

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


def with_defaults(model: Any, config: Any) -> Any:
    """A copy, in which what `config` leaves unset comes from the model's configuration, and then from Transformers."""
    return model._prepare_generation_config(config)[0]


def processors_for(model: Any, config: Any, prompt: list[int]) -> Any:
    """The logits processors that `generate` would use for `prompt` alone. It writes to `config`."""
    device = model.device
    model._prepare_special_tokens(config, True, device=device)
    ids = torch.tensor([prompt], dtype=torch.long, device=device)
    return model._get_logits_processor(config, input_ids_seq_length=len(prompt), encoder_input_ids=ids, device=device)
