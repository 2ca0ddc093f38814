"""What a LoRA's `adapter_config.json` says: which modules, what scale, and whether it is a plain LoRA at all."""

import math
import re
from types import SimpleNamespace
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists

from .._compat.peft import pattern_key
from .sources import LoraError

_USED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"}
_TARGETING = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_HARMLESS = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "transformers_version"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "merge_weights", "ensure_weight_tying", "runtime_config"),
    # Settings of an option or initialisation, which act only when that is switched on.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
_REFUSED = {
    "use_dora": "DoRA rescales the whole weight",
    "lora_bias": "an expert has no bias",
    "alora_invocation_tokens": "aLoRA acts only after its invocation tokens",
    "layer_replication": "it adds blocks to the base model",
    "trainable_token_indices": "it changes embeddings, which all experts share",
    "target_parameters": "experts go on linear layers only",
}
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_ALTERING_STARTS = {
    **{"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA"},
    **{"loftq": "LoftQ", "lora_ga": "LoRA-GA", "astra": "Astra"},
}


class LoraOptions:
    """Read without `LoraConfig`, which would drop the options that the installed PEFT doesn't know."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.base_name = config.get("base_model_name_or_path")
        if config.get("peft_type") != "LORA":
            raise LoraError(f"It isn't a PEFT LoRA: its `peft_type` is {config.get('peft_type')!r}.")
        if config.get("bias") not in (None, "none"):
            raise LoraError(f"It has `bias={config['bias']!r}`, and so trains biases, which all experts share.")
        for option, value in config.items():
            if value and value != "none" and option not in _USED | _TARGETING | _HARMLESS:
                reason = _REFUSED.get(option, "this release doesn't know what that does to its output")
                raise LoraError(f"It has `{option}={value!r}`, which can't be imported exactly: {reason}.")
        _check_start(config.get("init_lora_weights"))
        self._targeting = SimpleNamespace(**{option: config.get(option) for option in _TARGETING})

    @property
    def names_targets(self) -> bool:
        return self._targeting.target_modules not in (None, "all-linear")

    def targets(self, module: str) -> bool:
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
