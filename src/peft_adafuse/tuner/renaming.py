"""Moves an adapter between the classes of one checkpoint.

Qwen3.5's text class has `model.layers`, and its multimodal class has `model.language_model.layers`. Which of them a
user gets depends on the `Auto` class and on the trainer, so an adapter must load on both.
"""

import copy
import re
from typing import Any

import peft
from torch import Tensor

from .._compat.peft import pattern_key
from ..config import AdaFuseConfig, ConfigError
from .keys import KEY_PREFIX, plain

_NAME = re.compile(r"(?P<containers>(?:(?:model|language_model|text_model)\.)*)(?P<top>[^.]*)(?P<rest>.*)", re.DOTALL)
_BOUNDARY = "" if peft.__version__.startswith("0.21.") else "."
"""In PEFT 0.21, `"norm"` in `modules_to_save` also matches `input_layernorm`."""


class Renaming:
    """Gives a module or a tensor the name that it has in `model`. A name without a counterpart stays as it is."""

    def __init__(self, model: Any) -> None:
        self.modules = [plain(name) for name, _ in model.named_modules(remove_duplicate=False)]
        tops = [(own + top, top) for own, top, rest in map(_split, self.modules) if not rest]
        self._own, self._homes = {name for name, _ in tops}, {top: name for name, top in tops}

    def __call__(self, name: str) -> str:
        containers, top, rest = _split(name)
        return name if containers + top in self._own or top not in self._homes else self._homes[top] + rest


def renamed_weights(base: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    rename = Renaming(base)
    return {KEY_PREFIX * key.startswith(KEY_PREFIX) + rename(plain(key)): tensor for key, tensor in weights.items()}


def renamed_config(base: Any, config: AdaFuseConfig) -> AdaFuseConfig:
    """A saved `config` itself if it was made on this class, and else a copy with this class's names."""
    rename, ranks = Renaming(base), config.expert_ranks or {}
    moved = next((name for name in (config.router_module, config.edits_module, *ranks) if name), None)
    if moved is None or rename(moved) == moved:
        return config

    def by_module(table: Any) -> Any:
        return {rename(name): value for name, value in table.items()} if isinstance(table, dict) else table

    def spelled_out(patterns: dict[str, Any]) -> dict[str, Any]:
        return {rename(name): patterns[key] for name in ranks if (key := pattern_key(patterns, name)) in patterns}

    config = copy.deepcopy(config)
    for field in ("router_module", "head_module", "edits_module"):
        setattr(config, field, (name := getattr(config, field)) and rename(name))
    for field in ("expert_ranks", "expert_vectors", "trainable_token_indices"):
        setattr(config, field, by_module(getattr(config, field)))
    config.rank_pattern, config.alpha_pattern = spelled_out(config.rank_pattern), spelled_out(config.alpha_pattern)
    config.early_modules = [*map(rename, config.early_modules)]
    config.expert_inputs = {rename(last): rename(first) for last, first in config.expert_inputs.items()}
    for entry in config.expert_edits or ():
        entry["module"] = rename(entry["module"])
        if entry["module"] not in rename.modules:
            raise ConfigError(
                f"An expert changes `{entry['module']}`, which {type(base).__name__} lacks. Load the base as the class "
                "that its `architectures` names, as `AutoModelForImageTextToText` does."
            )
    if config.modules_to_save:
        decoder = _split(rename(moved))[0]
        config.modules_to_save = [name for end in config.modules_to_save for name in _saved(rename, end, decoder)]
    return config


def _saved(rename: Renaming, ending: str, decoder: str) -> list[str]:
    """An entry of `modules_to_save`. One such as `"norm"` must not spread to a vision tower that it never knew."""
    if _split(ending)[0]:
        return [rename(ending)]
    matches = [name for name in rename.modules if f".{name}".endswith(_BOUNDARY + ending)]
    inside = [name for name in matches if name.startswith(decoder)]
    return inside if 0 < len(inside) < len(matches) else [ending]


def _split(name: str) -> tuple[str, ...]:
    """The containers that a class adds, the first name within them, and the rest."""
    return _NAME.fullmatch(name).groups()  # type: ignore[union-attr]
