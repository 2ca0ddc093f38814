"""`generate_batch` and `init_continuous_batching` on a model with an AdaFuse adapter. Other models pass through."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import transformers
from tqdm.auto import tqdm

from .._compat import batching
from .._compat.patches import STOCK_BATCHING, patch
from .._compat.wrapping import PendingCall
from ..engine.inspection import inspect_model
from ..engine.layout import empty_cache, rotary_limit, why_not_plain
from ..tuner.state import State, optional_state
from ..turns.pinning import leaves_to_turns
from .admission import selections_of
from .manager import Manager, Workload
from .runner import find_path
from .settings import why_not_our_sampler
from .stock_manager import RoutedManager

logger = logging.getLogger(__name__)


def patch_batching() -> None:
    patch("transformers:GenerationMixin.init_continuous_batching", _init_manager)
    patch("transformers:GenerationMixin.generate_batch", _generate_batch)


def _init_manager(call: PendingCall) -> Any:
    model = call["self"]
    state, cached = optional_state(model), batching.cached_manager(model)
    if state is None:
        if isinstance(cached, Manager | RoutedManager):
            model.destroy_cached_continuous_batching_manager()
        return call()
    return _manager(state, call["generation_config"], call["continuous_batching_config"], call)


def _manager(
    state: State, config: Any, batching_config: Any, stock: Callable[[], Any], workload: Workload | None = None
) -> Manager | RoutedManager:
    """The model's kept manager, or a new one: ours where the engine can run, and else Transformers' with routes."""
    model = state.model.eval()
    if (cached := batching.cached_manager(model)) is not None:
        if isinstance(cached, Manager | RoutedManager) and cached.fits_model():
            return cached if isinstance(cached, Manager) else stock()
        model.destroy_cached_continuous_batching_manager()
    config = model.generation_config if config is None else config
    batching_config = batching_config or getattr(config, "continuous_batching_config", None)
    batching_config = batching_config or transformers.ContinuousBatchingConfig()
    with state.guard.hold(exclusive=False):
        found = (unserved := why_not_our_sampler(config)) or find_path(state, inspect_model(state))
    # Transformers' engine packs no states, and doesn't read a text again where LongRoPE needs that.
    if not isinstance(found, str) or why_not_plain(empty_cache(model)) or rotary_limit(model):
        if unserved:
            raise ValueError(f"Continuous batching can't serve {type(model).__name__} here: {unserved}.")
        if config.min_new_tokens or config.min_length:
            warnings.warn("Continuous batching ignores `min_new_tokens` and `min_length`.", stacklevel=2)
        return Manager(state, config, batching_config, workload)
    STOCK_BATCHING.require()
    return RoutedManager.take_over(stock(), state, found)


def _generate_batch(call: PendingCall) -> Any:
    """Unlike the stock method it raises, rather than logs, what is wrong with the call as a whole."""
    if (state := optional_state(model := call["self"])) is None:
        return call()
    prompts, experts, keeps = call["inputs"], call["experts"], call["persistent_manager"]
    experts = state.channel.scope.default_choice if experts is None else experts
    selections = selections_of(state, experts, prompts)
    if not prompts:
        return {}
    config, batching_config = call["generation_config"] or model.generation_config, call["continuous_batching_config"]
    new = config.max_new_tokens if call["max_new_tokens"] is None else call["max_new_tokens"]
    copies = config.num_return_sequences or 1
    tokens = None if new is None else copies * sum(len(prompt) + new for prompt in prompts)
    known = None if keeps else Workload(copies * len(prompts), tokens)

    def stock() -> Any:
        workload = (max(map(len, prompts)), new or 0, copies * len(prompts))
        return batching.stock_manager(model, config, batching_config, *workload)

    with state.guard.hold(exclusive=True):  # a kept manager serves one call at a time
        manager = _manager(state, config, batching_config, stock, known)
        if isinstance(manager, Manager):
            manager.generation_config, manager.num_return_sequences = config, copies
        else:
            manager.prepare(shares=not keeps and selections.count(selections[0]) == len(prompts), warm=call["warmup"])
        manager.start()
        try:
            options = {"max_new_tokens": new, "record_timestamps": call["record_timestamps"]}
            names = manager.add_selected(prompts, selections, **options)
            results = _collect(manager, [one for name in names for one in batching.result_names(name, copies)], call)
            if leaves_to_turns(state, experts):
                done = results.values()
                state.kept.note_sampled(([*one.prompt_ids, *one.generated_tokens], len(one.prompt_ids)) for one in done)
            return results
        finally:
            manager.stop(keep_for_next_session=keeps, hard_stop=True)
            state.last.report = manager.report
            if not keeps:
                manager.destroy()
                batching.cache_manager(model, None)


def _collect(manager: Manager | RoutedManager, names: list[str], call: PendingCall) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with tqdm(total=len(names), unit="request", disable=not call["progress_bar"]) as bar:
        while len(results) < len(names):
            running, result = manager.is_running(), manager.get_result(timeout=1)
            if result is not None and result.is_finished():
                results[result.request_id] = result
                bar.update()
            elif result is None and not running:
                raise RuntimeError("Continuous batching stopped before it had finished every request.")
    if failed := [name for name in names if results[name].error is not None]:
        logger.error("%d requests failed, such as %s: %r", len(failed), failed[0], results[failed[0]].error)
    return {name: results[name] for name in names}
