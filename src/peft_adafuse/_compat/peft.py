"""What PEFT offers no public way to do."""

import copy
from enum import Enum
from typing import Any

from peft import LoraConfig, mapping
from torch import Tensor, nn

from .patches import WEIGHT_TYING, upstream

_pattern_key = upstream("peft.utils.other:get_pattern_key")
_tie_modules_to_save = upstream("peft:LoraModel._add_modules_to_save_to_tie")


class TunerType(str, Enum):  # noqa: UP042 - the same bases as PeftType, so that it prints and compares alike
    """Stands in for `PeftType`, which is closed. A plain string would crash Transformers' `delete_adapter`."""

    ADAFUSE = "ADAFUSE"


def register_tuner(config_class: type, tuner_class: type) -> None:
    """Do what `register_peft_method` does; it refuses names outside `PeftType`."""
    mapping.PEFT_TYPE_TO_CONFIG_MAPPING[TunerType.ADAFUSE] = config_class
    mapping.PEFT_TYPE_TO_TUNER_MAPPING[TunerType.ADAFUSE] = tuner_class
    mapping.PEFT_TYPE_TO_PREFIX_MAPPING[TunerType.ADAFUSE] = tuner_class.prefix  # type: ignore[attr-defined]


def tie_modules_to_save(tuner: Any, *args: Any, **kwargs: Any) -> None:
    WEIGHT_TYING.require()
    _tie_modules_to_save(tuner, *args, **kwargs)


def pattern_key(patterns: dict[str, Any], module: str) -> str:
    """The first key of a `rank_pattern` or `alpha_pattern` that matches `module`, or else `module`."""
    return _pattern_key(patterns.keys(), module) if patterns else module


def converted_lora_config(base: nn.Module, options: dict[str, Any]) -> LoraConfig:
    """What PEFT makes of these options on `base`, whose mixture may have had separate layers when they were written."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    convert_peft_config_for_transformers(config := LoraConfig(**copy.deepcopy(options)), base, None)
    return config


def converted_lora_weights(base: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A LoRA's weights for an earlier Transformers, renamed and fused as PEFT does it when it loads them."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    return convert_peft_adapter_state_dict_for_transformers(base, LoraConfig(), weights)


def set_disabled(layer: Any, disabled: bool) -> None:
    """`enable_adapters` would also change which weights train."""
    layer._disable_adapters = disabled


def auxiliary_keys(model: nn.Module, adapter: str) -> dict[str, list[str]]:
    """For each module under `modules_to_save` or `trainable_token_indices`, the keys that `adapter` fills in it."""
    return {
        name: list(module.adapter_state_dict_load_map(adapter).values())
        for name, module in model.named_modules()
        if hasattr(type(module), "adapter_state_dict_load_map")
    }
