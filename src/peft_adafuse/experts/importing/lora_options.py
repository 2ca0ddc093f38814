"""What a LoRA's `adapter_config.json` says: which modules, what scale, and whether it can be imported at all."""

import dataclasses
import math
import re
from types import SimpleNamespace
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists

from ..._compat.peft import converted_lora_config, pattern_key
from . import mlx
from .sources import LoraError

_USED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    *("use_dora", "lora_bias", "trainable_token_indices", "target_parameters", "ensure_weight_tying"),
}
_TARGETING = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_HARMLESS = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "transformers_version"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "merge_weights", "runtime_config"),
    # Settings of an option or initialisation, which act only when that is switched on.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
_REFUSED = {
    "alora_invocation_tokens": "aLoRA acts only after its invocation tokens",
    "layer_replication": "it adds blocks to the base model",
}
_KNOWN_TO_PEFT = {field.name for field in dataclasses.fields(LoraConfig)}
_OTHER_METHODS = {
    **{"IA3": "an IA³ adapter", "PREFIX_TUNING": "a prefix-tuning adapter", "PROMPT_TUNING": "a prompt-tuning adapter"},
    **{"P_TUNING": "a P-tuning adapter", "ADAFUSE": "a mixture already"},
}
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_ALTERING_STARTS = {
    **{"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA"},
    **{"loftq": "LoftQ", "lora_ga": "LoRA-GA", "astra": "Astra"},
}


class LoraOptions:
    """A LoRA's configuration, in PEFT's terms even if it is MLX's.

    Attributes:
        ignored: The keys with a value that the installed PEFT doesn't know either.
        may_be_random: Whether PEFT gives a target without saved weights random ones, rather than no effect.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.from_mlx = mlx.is_config(config)
        self._config = config = mlx.peft_config(config) if self.from_mlx else config
        self.base_name = config.get("base_model_name_or_path")
        if (kind := config.get("peft_type")) != "LORA":
            what = f", so it is {_OTHER_METHODS[kind]}" if isinstance(kind, str) and kind in _OTHER_METHODS else ""
            raise LoraError(f"It isn't a PEFT LoRA: its `peft_type` is {kind!r}{what}.")
        self.ignored: list[str] = []
        for option, value in config.items():
            if not value or value == "none" or option in _USED | _TARGETING | _HARMLESS:
                continue
            if option in _KNOWN_TO_PEFT:
                reason = _REFUSED.get(option, "this release doesn't know what that does to its output")
                raise LoraError(f"It has `{option}={value!r}`, which can't be imported exactly: {reason}.")
            self.ignored.append(option)
        _check_start(config.get("init_lora_weights"))
        self._targeting = SimpleNamespace(**{option: config.get(option) for option in _TARGETING})
        self.may_be_random = config.get("init_lora_weights", True) is False
        self.use_dora, self.lora_bias = bool(config.get("use_dora")), bool(config.get("lora_bias"))
        self.ties = bool(config.get("ensure_weight_tying"))
        self._whole, self._parameters = (_names(config, option) for option in ("modules_to_save", "target_parameters"))

    def follow_conversion(self, base: Any) -> None:
        """Target a mixture's fused parameters where the configuration names the layers that they once were."""
        names = ("r", "lora_alpha", "target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
        given = {name: self._config[name] for name in (*names, "exclude_modules") if self._config.get(name)}
        try:
            converted = converted_lora_config(base, given)
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise LoraError(f"PEFT can't fit its configuration to this base model: {error}") from error
        self._config = self._config | {name: getattr(converted, name) for name in ("rank_pattern", "alpha_pattern")}
        self._parameters = list(converted.target_parameters or ())

    def targets_parameter(self, name: str) -> bool:
        return _ends_with_any(name, self._parameters)

    def saves_whole(self, module: str) -> bool:
        """Whether `module` is, or lies within, one of `modules_to_save`."""
        return any(f".{saved}." in f".{module}." for saved in self._whole)

    def token_indices(self, module: str, is_embedding: bool) -> list[int] | None:
        """The rows of `module` that `trainable_token_indices` names."""
        indices = self._config.get("trainable_token_indices") or None
        if isinstance(indices, dict):
            indices = next((own for name, own in indices.items() if _ends_with_any(module, [name])), None)
        elif not is_embedding:
            return None
        if indices is not None and not (isinstance(indices, list) and all(type(i) is int and i >= 0 for i in indices)):
            raise LoraError(f"Its `trainable_token_indices` must list token ids; got {indices!r}.")
        return indices

    @property
    def names_targets(self) -> bool:
        return self._targeting.target_modules not in (None, "all-linear")

    def targets(self, module: str, is_inner_linear: bool = True) -> bool:
        """`is_inner_linear` says whether `"all-linear"` takes the module in."""
        if self._targeting.target_modules == "all-linear" and not is_inner_linear:
            return False
        try:
            return not self.names_targets or bool(check_target_module_exists(self._targeting, module))
        except (TypeError, re.error) as error:
            raise LoraError(f"Its `target_modules`, or an option that narrows them, is malformed: {error}.") from error

    def rank_and_scale(self, *names: str) -> tuple[int, float]:
        """Of the module with these names: the file's, and the model's."""
        rank, alpha = self._setting("r", "rank_pattern", names), self._setting("lora_alpha", "alpha_pattern", names)
        if rank < 1:
            raise LoraError(f"Its rank is {rank}.")
        return int(rank), alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _setting(self, option: str, pattern_option: str, names: tuple[str, ...]) -> float:
        patterns = self._config.get(pattern_option) or {}
        try:
            keys = [key for name in names if (key := pattern_key(patterns, name)) in patterns]
        except (AttributeError, re.error) as error:
            raise LoraError(f"Its `{pattern_option}` is malformed: {error}.") from error
        value = patterns[keys[0]] if keys else self._config.get(option, 8)
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise LoraError(f"Its `{pattern_option if keys else option}` holds {value!r}, which isn't a finite number.")
        return value


def _names(config: dict[str, Any], option: str) -> list[str]:
    names = config.get(option) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise LoraError(f"Its `{option}` must list names; got {names!r}.")
    return names


def _ends_with_any(name: str, endings: list[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _check_start(start: Any) -> None:
    if (text := str(start).lower()) in _PLAIN_STARTS:
        return
    method = next((name for prefix, name in _ALTERING_STARTS.items() if text.startswith(prefix)), None)
    if method is None:
        raise LoraError(f"It has `init_lora_weights={start!r}`, which is unknown and may assume altered base weights.")
    cure = "Train it on the unaltered base, as `replace_lora_weights_loftq` does."
    if method != "LoftQ":
        cure = "Convert it to a plain LoRA with `save_pretrained(..., path_initial_model_for_weight_conversion=...)`."
    raise LoraError(f"It has `init_lora_weights={start!r}`: a {method} adapter assumes altered base weights. {cure}")
