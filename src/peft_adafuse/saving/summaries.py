"""The file in which a fitted router's summaries are saved. Outputs don't depend on it, so it is part of no format."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from peft.utils import CONFIG_NAME
from torch import Tensor

from ..routing.summary import Summary
from ..tuner.state import State, find_state
from .files import parse_weights, read_whole

SUMMARIES_NAME = "router_summaries.safetensors"


def write_summaries(model: Any, folder: Path) -> None:
    """Beside each adapter in `folder`. PEFT puts "default" at the top, and Transformers the active adapter."""
    state = find_state(model)
    at_top = state.active_adapter() if model is state.model else "default"
    for adapter in state.configs():
        own = folder if adapter == at_top else folder / adapter
        if (router := state.router(adapter)) is not None and any(router.summaries) and (own / CONFIG_NAME).is_file():
            tensors = {
                f"{key}/{part}": tensor.clone()
                for key, summary in zip(_keys(state, adapter), router.summaries, strict=True)
                for part, tensor in (summary._asdict() if summary else {}).items()
            }
            safetensors.torch.save_file(tensors, own / SUMMARIES_NAME)


def read_summaries(model: Any, adapter: str, source: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """The adapter works without them, so a file that can't be read is only warned of."""
    state = find_state(model)
    if (router := state.router(adapter)) is None:
        return
    router.summaries, keys = [None] * len(router.summaries), _keys(state, adapter)
    try:
        if (file := _find(source, options)) is not None:
            tensors = parse_weights(file, read_whole(file))
            router.summaries = [_summary(tensors, key, router.weight.shape[1]) for key in keys]
    except Exception as error:
        warnings.warn(f"{SUMMARIES_NAME} of {source} can't be read ({error}). Only `add_expert` uses it.", stacklevel=1)


def _keys(state: State, adapter: str) -> list[str]:
    config = state.config(adapter)
    return [*(f"experts/{name}" for name in config._names), *["none"] * config.abstains]


def _find(source: str | os.PathLike[str], options: dict[str, Any]) -> Path | None:
    if os.path.isdir(source):
        return file if (file := Path(source, options.get("subfolder") or "", SUMMARIES_NAME)).exists() else None
    with contextlib.suppress(EntryNotFoundError):
        return Path(hf_hub_download(os.fspath(source), SUMMARIES_NAME, **options))
    return None


def _summary(tensors: dict[str, Tensor], key: str, features: int) -> Summary | None:
    if f"{key}/mean" not in tensors:
        return None
    summary = Summary(*(tensors[f"{key}/{part}"].float() for part in Summary._fields))
    fits = [(part.ndim, part.shape[-1]) for part in summary] == [(1, features), (2, features), (1, features)]
    if not fits or not all(part.isfinite().all() for part in summary):
        raise ValueError(f"`{key}` doesn't fit this router")
    return summary
