"""Adds, replaces, removes and renames the experts of a loaded adapter, or the LoRAs of a pool."""

import warnings
from collections.abc import Collection
from dataclasses import replace as replaced
from typing import Any

from torch import nn

from ..config import MAX_EXPERTS, MAX_RANK, AdaFuseConfig, unknown_expert
from ..tuner.state import Lender, State, find_state
from ..tuner.targeting.targets import Survey
from .fitting.entry import fit_adapter, fit_apart, teach_expert
from .importing.entry import check_ranks
from .importing.lora_reader import Lora, LoraReader, naming
from .importing.sources import LoraFiles, Source, check_source
from .reports import FitReport
from .reshaping import changing, set_experts


def add_expert(
    model: nn.Module,
    name: str,
    source: Source,
    *,
    examples: Any = None,
    tokenizer: Any = None,
    replace: bool = False,
    token: str | bool | None = None,
) -> FitReport | None:
    """Import one more LoRA into the active adapter or a pool, and teach the routers about it.

    The other experts stay as they are, and their examples aren't needed. A failure changes nothing. An optimizer made
    before no longer holds the adapter's weights. An adapter that isn't fitted yet is fitted whole if `examples` or
    `tokenizer` is given.

    Args:
        model: A model with an active AdaFuse adapter of LoRA experts, or an `ExpertPool`.
        name: The expert's name.
        source: A folder, or `org/repo[/subfolder][@revision]` on the Hub.
        examples: Of this expert alone, as `fit_router` takes them. Without any, the expert writes its own; and one that
            replaces another gets that one's requests.
        tokenizer: The model's, for examples that are text and for chat prompts.
        replace: Whether the LoRA takes the place of the expert of that name.
        token: For private repositories; by default, that of `hf auth login` or `HF_TOKEN`.

    Returns:
        A report like `fit_router`'s, if the router has learned anything.
    """
    state = find_state(model)
    names = _names_of(state)
    check_source(name, source)
    if not isinstance(replace, bool):
        raise TypeError(f"`replace` must be True or False; got {replace!r}.")
    if (replacing := name in names) and not replace:
        raise ValueError(f"The adapter has an expert {name!r}. Pass `replace=True` to put this LoRA in its place.")
    if replace and not replacing:
        raise unknown_expert(name, names)
    given: dict[str | None, Any] = {} if examples is None else {name: examples}
    if state.residency is not None:
        return _add_to_pool(state, state.residency, name, source, given, tokenizer)
    config = state.config(adapter := state.require_adapter())
    config._require_lora("joined by a LoRA")
    if not replacing and config.num_experts == MAX_EXPERTS:
        raise ValueError(f"An adapter holds at most {MAX_EXPERTS} experts.")
    survey = Survey.of(state.model)
    with naming(name, source):
        lora = LoraReader(state.model, survey).read(LoraFiles.find(source, token).read())
        check_ranks(lora, MAX_RANK, "the limit")

    was_fitted = state.turn_fit(adapter) is not None or (config._has_router and state.router_is_ready(adapter))
    experts: dict[str, int | Lora] = {own: index for index, own in enumerate(config._names)}
    with changing(state, adapter):
        set_experts(state, adapter, experts | {name: lora})
        _warn_if_inexact(config, name)
        if was_fitted and (given or not replacing):
            return teach_expert(state, name, examples, tokenizer)
        if not was_fitted and config._has_router and (given or tokenizer is not None):
            return fit_adapter(state, given, tokenizer, config.abstains or None, "turn")
    return None


def _add_to_pool(
    state: State, pool: Lender, name: str, source: Source, given: dict[str | None, Any], tokenizer: Any
) -> FitReport | None:
    """With examples, the router learns first. Without, the LoRA must be there to write its own."""
    with pool.teaching:
        fit, report = pool.turn_fit, None
        if given:
            fit, report = fit_apart(state, fit, given, [], tokenizer, None)
        was_there = name in pool.catalogue
        pool.catalogue.register(name, source, read_now=True)
        if fit is not None and name not in fit.taught and not was_there:
            try:
                fit, report = fit_apart(state, fit, {}, [name], tokenizer, None)
            except BaseException:
                pool.catalogue.remove(name)
                raise
        pool.turn_fit = fit
    return report


def remove_expert(model: nn.Module, name: str) -> None:
    """Take an expert out of the active adapter or a pool for good. The routers forget it."""
    state = find_state(model)
    if name not in (names := _names_of(state)):
        raise unknown_expert(name, names)
    if (pool := state.residency) is not None:
        with pool.teaching:
            pool.catalogue.remove(name)
            pool.turn_fit = pool.turn_fit and pool.turn_fit.without(name)
        return
    config = state.config(adapter := state.require_adapter())
    if config.num_experts == 1:
        raise ValueError(f"{name!r} is the adapter's only expert. Call `delete_adapter` or `unload` instead.")
    with changing(state, adapter):
        set_experts(state, adapter, {own: index for index, own in enumerate(config._names) if own != name})


def rename_expert(model: nn.Module, old: str, new: str) -> None:
    """Change the name that `experts=` takes for an expert of the active adapter or of a pool."""
    state = find_state(model)
    if old not in (names := _names_of(state)):
        raise unknown_expert(old, names)
    if not isinstance(new, str) or not new:
        raise TypeError(f"An expert's name must be text that isn't empty; got {new!r}.")
    if new != old and new in names:
        raise ValueError(f"The adapter has an expert {new!r} already.")
    if (pool := state.residency) is None:
        state.config(state.require_adapter()).expert_names = [new if name == old else name for name in names]
    elif new != old:
        with pool.teaching:
            pool.catalogue.rename(old, new)
            if (fit := pool.turn_fit and pool.turn_fit.without(new)) is not None:
                pool.turn_fit = replaced(fit, names=tuple(new if name == old else name for name in fit.names))


def _names_of(state: State) -> Collection[str]:
    return state.config(state.require_adapter())._names if state.residency is None else state.residency.catalogue


def _warn_if_inexact(config: AdaFuseConfig, name: str) -> None:
    causes = {"its experts are quantized": config.expert_bits, "it drops some blocks": config.dropped_layers}
    if found := [cause for cause, holds in causes.items() if holds]:
        warnings.warn(f"In this adapter {name!r} won't quite give its LoRA's output: {found[0]}.", stacklevel=3)
