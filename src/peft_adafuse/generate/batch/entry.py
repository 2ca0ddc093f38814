"""`generate_batch` and `init_continuous_batching` on a model with an AdaFuse adapter. Other models pass through."""

import copy
import logging
from typing import Any

import transformers
from tqdm.auto import tqdm

from ..._compat import batching
from ..._compat.patches import patch
from ..._compat.wrapping import PendingCall
from ...schedule.admission import selections_of
from ...tuner.state import State, optional_state
from ...turns.pinning import leaves_to_turns
from ..call import require_flags
from .manager import Manager, Workload

logger = logging.getLogger(__name__)

_ONLY_IN_GENERATE = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_DEFAULT_LENGTH = 20
"""`generate` passes its default as `max_length`, and means that many new tokens."""


def patch_batching() -> None:
    patch("transformers:GenerationMixin.init_continuous_batching", _init_manager)
    patch("transformers:GenerationMixin.generate_batch", _generate_batch)


def _init_manager(call: PendingCall) -> Any:
    if (state := optional_state(model := call.args[0])) is None:
        if isinstance(batching.cached_manager(model), Manager):
            model.destroy_cached_continuous_batching_manager()
        return call()
    repeatable = call.kwargs.pop("adafuse_repeatable", False)
    if any(hasattr(weight, "device_mesh") for weight in model.parameters()):
        raise ValueError(
            "A manager can't serve sharded weights, because its ranks would take different steps. Call "
            "`generate_batch` with the same prompts on every rank."
        )
    return _manager(
        state, call["generation_config"] or model.generation_config, call["continuous_batching_config"], repeatable
    )


def _manager(
    state: State, config: Any, batching_config: Any, repeatable: bool, workload: Workload | None = None
) -> Manager:
    """The model's kept manager with these settings, or a new one. One that somebody has started again is theirs."""
    require_flags(adafuse_repeatable=repeatable)
    model = state.model.eval()
    batching_config = batching_config or getattr(config, "continuous_batching_config", None)
    batching_config = batching_config or transformers.ContinuousBatchingConfig()
    if (cached := batching.cached_manager(model)) is not None and not cached.is_running():
        if isinstance(cached, Manager) and cached.fits(batching_config, repeatable):
            cached.configure(config, batching_config)
            cached.batcher.reopen()
            return cached
        model.destroy_cached_continuous_batching_manager()
    return Manager(state, config, batching_config, repeatable, workload)


def _generate_batch(call: PendingCall) -> Any:
    """Unlike the stock method it raises, rather than logs, what is wrong with the call as a whole."""
    if (state := optional_state(model := call["self"])) is None:
        return call()
    prompts, experts, keeps = call["inputs"], call["experts"], call["persistent_manager"]
    experts = state.channel.scope.default_choice if experts is None else experts
    repeatable = call.kwargs.get("adafuse_repeatable", False)
    selections = selections_of(state, experts, prompts, repeatable)
    if not prompts:
        return {}
    if state.residency is not None:
        state.guard.refuse_in_pause()
    config = _config_of(call)
    new = model.generation_config.max_new_tokens if config.max_new_tokens is None else config.max_new_tokens
    copies = config.num_return_sequences or model.generation_config.num_return_sequences or 1
    tokens = None if new is None else copies * sum(len(prompt) + new for prompt in prompts)
    known = None if keeps else Workload(copies * len(prompts), tokens)

    with state.guard.hold(exclusive=True):  # a kept manager serves one call at a time
        manager = _manager(state, config, call["continuous_batching_config"], repeatable, known)
        manager.sampled = state.channel.scope.sampled
        try:
            names = manager.add_selected(prompts, selections, record_timestamps=call["record_timestamps"])
            manager.start()  # only now, so that the steps don't depend on timing, and all ranks take the same
            results = _collect(manager, [one for name in names for one in batching.result_names(name, copies)], call)
            if leaves_to_turns(state, experts):
                done = results.values()
                state.kept.note_sampled(([*one.prompt_ids, *one.generated_tokens], len(one.prompt_ids)) for one in done)
            return results
        finally:
            manager.stop(keep_for_next_session=keeps, hard_stop=True)
            state.last.report, manager.sampled = manager.report, None
            if not keeps:
                batching.cache_manager(model, None)


def _config_of(call: PendingCall) -> Any:
    """As in `generate`, a keyword may stand for any setting."""
    if refused := [name for name in _ONLY_IN_GENERATE if call.kwargs.get(name)]:
        raise ValueError(f"`generate_batch` takes no `{refused[0]}`. Use `generate`.")
    config = copy.copy(call["generation_config"] or call["self"].generation_config)
    given = call.kwargs | {"max_new_tokens": call["max_new_tokens"]}
    vars(config).update({name: value for name, value in given.items() if name in vars(config) and value is not None})
    limited = config.max_new_tokens is not None or "max_length" in given or call["self"].generation_config.max_length
    if given.get("cache_implementation") == "paged" and config.max_length == _DEFAULT_LENGTH and not limited:
        config.max_new_tokens = _DEFAULT_LENGTH
    return config


def _collect(manager: Manager, names: list[str], call: PendingCall) -> dict[str, Any]:
    """A kept manager may still hold results of a call that was interrupted."""
    results: dict[str, Any] = {}
    wanted = set(names)
    with tqdm(total=len(names), unit="request", disable=not call["progress_bar"]) as bar:
        while len(results) < len(names):
            running, result = manager.is_running(), manager.get_result(timeout=1)
            if result is not None and result.request_id in wanted and result.is_finished():
                results[result.request_id] = result
                bar.update()
            elif result is None and not running:
                raise RuntimeError("Continuous batching stopped before it had finished every request.")
    if failed := [name for name in names if results[name].error is not None]:
        logger.error("%d requests failed, such as %s: %r", len(failed), failed[0], results[failed[0]].error)
    return {name: results[name] for name in names}
