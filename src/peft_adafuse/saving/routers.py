"""The files that a fit adds to an adapter's folder: the turn router, and the token router's summaries."""

import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
from peft.utils import CONFIG_NAME
from torch import Tensor

from ..routing.summary import Summary
from ..tuner.state import State, find_state
from .errors import LoadError
from .files import parse_weights, read_whole
from .reading import SUMMARIES_NAME, Save
from .turn_file import TURNS_NAME, read_turn_fit, write_turn_fit


def write_routers(model: Any, folder: Path) -> None:
    """Beside each adapter in `folder`. PEFT puts "default" at the top, and Transformers the active adapter."""
    state = find_state(model)
    at_top = state.active_adapter() if model is state.model else "default"
    for adapter in state.configs():
        if not ((own := folder if adapter == at_top else folder / adapter) / CONFIG_NAME).is_file():
            continue
        if state.config(adapter).route_by == "turn" or state.turn_fit(adapter) is not None:
            write_turn_fit(state.require_turn_fit(adapter), own)
        if (router := state.router(adapter)) is not None and any(router.summaries):
            tensors = {
                f"{key}/{part}": tensor.clone()
                for key, summary in zip(_keys(state, adapter), router.summaries, strict=True)
                for part, tensor in (summary._asdict() if summary else {}).items()
            }
            safetensors.torch.save_file(tensors, own / SUMMARIES_NAME)


def read_routers(model: Any, adapter: str, save: Save) -> None:
    """A file that `generate` doesn't need may be missing, and is only warned of if it can't be read."""
    config = (state := find_state(model)).config(adapter)
    try:
        fit = None if (file := save.files.get(TURNS_NAME)) is None else read_turn_fit(file)
        if fit is None and config.route_by == "turn":
            raise LoadError(f"Can't load {save.source}. The adapter routes by turn, and its {TURNS_NAME} is missing.")
        if fit is not None and len(fit.names) != config.num_experts:
            raise LoadError(f"Can't load {file}. It has {len(fit.names)} experts, not {config.num_experts}.")
    except Exception as error:
        if config.route_by == "turn":
            raise
        warnings.warn(f"{error} Only `choose_experts` and `add_expert` would use it.", stacklevel=1)
        fit = None
    config._record(_turn_fit=fit)
    _read_summaries(state, adapter, save)


def _read_summaries(state: State, adapter: str, save: Save) -> None:
    if (router := state.router(adapter)) is None:
        return
    router.summaries, keys = [None] * len(router.summaries), _keys(state, adapter)
    try:
        if (file := save.files.get(SUMMARIES_NAME)) is not None:
            tensors = parse_weights(file, read_whole(file))
            router.summaries = [_summary(tensors, key, router.weight.shape[1]) for key in keys]
    except Exception as error:
        problem = f"{SUMMARIES_NAME} of {save.source} can't be read ({error})."
        warnings.warn(f"{problem} Only `add_expert` uses it.", stacklevel=1)


def _keys(state: State, adapter: str) -> list[str]:
    config = state.config(adapter)
    return [*(f"experts/{name}" for name in config._names), *["none"] * config.abstains]


def _summary(tensors: dict[str, Tensor], key: str, features: int) -> Summary | None:
    if f"{key}/mean" not in tensors:
        return None
    summary = Summary(*(tensors[f"{key}/{part}"].float() for part in Summary._fields))
    fits = [(part.ndim, part.shape[-1]) for part in summary] == [(1, features), (2, features), (1, features)]
    if not fits or not all(part.isfinite().all() for part in summary):
        raise ValueError(f"`{key}` doesn't fit this router")
    return summary
