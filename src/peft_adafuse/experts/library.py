"""Adds, replaces, removes and renames the experts of a loaded adapter."""

import warnings
from typing import Any

from torch import nn

from ..config import MAX_EXPERTS, MAX_RANK, AdaFuseConfig
from ..tuner.state import find_state
from ..tuner.targets import Survey
from .features import Reader
from .fitting import fit_all, teach_one
from .importing import check_ranks, warn_of_early_layers
from .lora_reader import Lora, LoraReader, naming
from .reports import FitReport
from .reshaping import changing, set_experts
from .sources import LoraFiles, Source, check_source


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
    """Import one more LoRA into the active adapter, and teach the router about it. A failure changes nothing.

    The other experts, and their rows of the router, stay as they are. An optimizer made before no longer holds the
    adapter's weights. A router that isn't fitted yet is fitted whole if `examples` or `tokenizer` is given.

    Args:
        model: A model with an active AdaFuse adapter of LoRA experts.
        name: The expert's name.
        source: A folder, or `org/repo[/subfolder][@revision]` on the Hub.
        examples: Of this expert alone, as `fit_router` takes them. Without any, the expert writes its own; and one that
            replaces another keeps that one's row of the router.
        tokenizer: The model's, for examples that are text and for chat prompts.
        replace: Whether the LoRA takes the place of the expert of that name.
        token: For private repositories; by default, that of `hf auth login` or `HF_TOKEN`.

    Returns:
        A report like `fit_router`'s, if the router has learned anything.
    """
    state = find_state(model)
    config = state.config(adapter := state.require_adapter())
    config._require_lora("joined by a LoRA")
    check_source(name, source)
    if not isinstance(replace, bool):
        raise TypeError(f"`replace` must be True or False; got {replace!r}.")
    if (replacing := name in config._names) and not replace:
        raise ValueError(f"The adapter has an expert {name!r}. Pass `replace=True` to put this LoRA in its place.")
    if replace:
        config._index_of(name)
    elif config.num_experts == MAX_EXPERTS:
        raise ValueError(f"An adapter holds at most {MAX_EXPERTS} experts.")
    reader = Reader(state, tokenizer)
    given = {} if examples is None else {name: reader.take(name, examples)}
    survey = Survey.of(state.model)
    with naming(name, source):
        lora = LoraReader(state.model, survey).read(LoraFiles.find(source, token).read())
        check_ranks(lora, MAX_RANK, "the limit")

    was_fitted = state.router(adapter) is not None and state.router_is_ready(adapter)
    experts: dict[str, int | Lora] = {own: index for index, own in enumerate(config._names)}
    with changing(state, adapter):
        set_experts(state, adapter, experts | {name: lora})
        warn_of_early_layers(survey, config, [lora])
        _warn_if_inexact(config, name)
        if was_fitted and (given or not replacing):
            return teach_one(reader, adapter, name, given.get(name))
        if not was_fitted and config._has_router and (given or tokenizer is not None):
            return fit_all(reader, adapter, given)
    return None


def remove_expert(model: nn.Module, name: str) -> None:
    """Take an expert out of the active adapter for good. The router gives its tokens to the next best."""
    state = find_state(model)
    config = state.config(adapter := state.require_adapter())
    removed = config._index_of(name)
    if config.num_experts == 1:
        raise ValueError(f"{name!r} is the adapter's only expert. Call `delete_adapter` or `unload` instead.")
    with changing(state, adapter):
        set_experts(state, adapter, {own: index for index, own in enumerate(config._names) if index != removed})


def rename_expert(model: nn.Module, old: str, new: str) -> None:
    """Change the name that `experts=` takes for an expert of the active adapter."""
    state = find_state(model)
    config = state.config(state.require_adapter())
    renamed = config._index_of(old)
    if not isinstance(new, str) or not new:
        raise TypeError(f"An expert's name must be text that isn't empty; got {new!r}.")
    if new != old and new in config._names:
        raise ValueError(f"The adapter has an expert {new!r} already.")
    config.expert_names = [new if index == renamed else name for index, name in enumerate(config._names)]


def _warn_if_inexact(config: AdaFuseConfig, name: str) -> None:
    causes = {"its experts are quantized": config.expert_bits, "it drops some blocks": config.dropped_layers}
    if found := [cause for cause, holds in causes.items() if holds]:
        warnings.warn(f"In this adapter {name!r} won't quite give its LoRA's output: {found[0]}.", stacklevel=3)
