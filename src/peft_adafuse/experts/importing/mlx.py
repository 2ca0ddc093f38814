"""Restates an adapter that `mlx_lm.lora` saved in PEFT's terms. MLX adds `scale * x @ lora_a @ lora_b`."""

from typing import Any

from torch import Tensor

from .sources import LoraError

_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}


def is_config(config: dict[str, Any]) -> bool:
    """The last kind is that of `mlx_vlm`, which is known only so that it is refused by name."""
    marks = ({"lora_parameters"}, {"fine_tune_type"}, {"rank", "alpha"})
    return "peft_type" not in config and any(mark <= config.keys() for mark in marks)


def peft_config(config: dict[str, Any]) -> dict[str, Any]:
    """It names no targets, so the weights decide them. A tied head shares the embedding's LoRA in MLX."""
    if (kind := config.get("fine_tune_type", "lora")) not in ("lora", "dora"):
        raise LoraError(f"It is MLX's, with `fine_tune_type={kind!r}`, and so holds no LoRA.")
    match config.get("lora_parameters"):
        case {"rank": int(rank), "scale": int(scale) | float(scale)}:
            options = {"use_dora": kind == "dora" or bool(config.get("use_dora")), "ensure_weight_tying": True}
            return {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, **options}
    raise LoraError("It is MLX's, but has no `lora_parameters` with a `rank` and a `scale`, as `mlx_lm` saves them.")


def peft_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in weights.items():
        module, _, leaf = key.rpartition(".")
        if leaf not in _NAMES or tensor.ndim > 2:
            raise LoraError(f"It is MLX's, and holds `{key}`. Only its LoRAs on dense layers can be imported.")
        renamed[f"{module}.{_NAMES[leaf]}"] = tensor.t()
    return renamed
