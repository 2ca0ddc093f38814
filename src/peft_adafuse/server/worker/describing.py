"""What the model's process tells the HTTP process, and the operator, once it has loaded."""

import math
from typing import Any

from ...loading import end_tokens
from ...sampling.settings import Sampling
from ...schedule.batcher import Batcher
from ...schedule.runner import model_context
from ...tuner.checks import some
from ...tuner.state import find_state
from ...turns.pinning import turn_router
from ..link import Served
from ..settings import Settings

_APPLIED = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"}
_APPLIED |= {"max_new_tokens", "eos_token_id"}
_HARMLESS = {"bos_token_id", "pad_token_id", "max_length", "use_cache", "cache_implementation", "transformers_version"}


def check_context(model: Any, asked: int | None) -> None:
    """A model whose config sets no limit may be given any."""
    has_limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if asked is not None and has_limit and asked > (own := model_context(model)):
        raise ValueError(f"`--max-model-len` is {asked}, which is longer than the model's context of {own} tokens.")


def describe(model: Any, batcher: Batcher, settings: Settings, base: str) -> Served:
    own = model.generation_config
    experts, route_by, notes = _experts(model, settings)
    router = turn_router(find_state(model))
    sampling = Sampling(
        repetition_penalty=own.repetition_penalty or 1.0,
        logit_bias=dict.fromkeys(own.suppress_tokens or (), -math.inf),
        temperature=1.0 if own.temperature is None else own.temperature,
        top_k=own.top_k or 0,
        top_p=1.0 if own.top_p is None else own.top_p,
        min_p=own.min_p or 0.0,
    )
    return Served(
        model_type=model.config.model_type,
        experts=experts,
        route_by=route_by,
        taught=None if router is None else router.fit.taught,
        context=batcher.capacity,
        vocabulary_size=model.config.get_text_config().vocab_size,
        end_tokens=end_tokens(own.eos_token_id),
        sampling=sampling,
        samples=bool(own.do_sample),
        new_tokens=own.max_new_tokens,
        notes=[
            f"Loaded {base} in {str(model.dtype).removeprefix('torch.')} on {model.device}.",
            *notes,
            *_speed(batcher, settings),
            *_unapplied_defaults(own),
            f"A request may have {batcher.capacity} tokens, prompt and answer.",
        ],
    )


def _experts(model: Any, settings: Settings) -> tuple[list[str], str | None, list[str]]:
    if settings.adapter is None:
        note = f"A pool of {len(settings.loras)} LoRAs has {settings.max_resident} slots."
        notes = [f"{note} Each is read on its first use."]
        if (router := turn_router(find_state(model))) is None:
            return [], None, notes
        unknown = settings.loras.keys() - set(router.fit.taught)
        notes.append(f"`auto` is routed by turn, over {len(settings.loras) - len(unknown)} of them.")
        if unknown:
            notes.append(f"Warning: the router doesn't know {some(sorted(unknown))}, so `auto` never chooses those.")
        return [], "turn", notes
    config = (state := find_state(model)).config(adapter := state.require_adapter())
    notes = [f"The adapter {settings.adapter} has {config.num_experts} experts."]
    route_by = config.route_by if config.route_by == "turn" or state.router(adapter) is not None else None
    if not state.router_is_ready(adapter) and route_by != "turn":
        route_by = None
        notes.append("Its router is untrained, so there is no model `auto`.")
    elif route_by is not None:
        notes.append(f"`auto` is routed by {route_by}.")
    if config.modules_to_save or config.trainable_token_indices:
        notes.append("Its `modules_to_save` and trained tokens apply to the model `base` too.")
    return config._names, route_by, notes


def _speed(batcher: Batcher, settings: Settings) -> list[str]:
    report = batcher.report
    path = "the fused step" if report.fused else "the model's own modules"
    graphs = "with" if report.graph else "without"
    notes = [
        f"Requests run on {path}, {graphs} CUDA graphs" + (f", because {report.reason}." if report.reason else ".")
    ]
    if settings.limits.running == 1:
        notes.append("They wait their turn, because `--no-continuous-batching` was given.")
    return notes


def _unapplied_defaults(config: Any) -> list[str]:
    lost = [
        f"{name}={value}"
        for name, value in config.to_diff_dict().items()
        if value and name not in _APPLIED | _HARMLESS and not name.startswith("_")
    ]
    return [f"Warning: the server doesn't apply the model's {', '.join(lost)}."] if lost else []
