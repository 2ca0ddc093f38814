"""Writes a mix of experts as a plain LoRA."""

import json
import math
import os
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model_state_dict
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ..ops.mixing import Factors, decompose
from ..routing.choice import Mix
from ..saving.save import staging
from ..tuner.keys import KEY_PREFIX, plain
from ..tuner.layers.linear import AdaFuseLinear
from ..tuner.state import State, find_state

_CARRIED = (
    *("base_model_name_or_path", "revision", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
)
_EDITS = {
    "lora": "a LoRA on an embedding, or on another layer without a bank",
    "product": "a LoRA on a parameter (`target_parameters`)",
    "offset": "trained biases (`bias`)",
    "whole": "an expert's own whole modules (`modules_to_save`) or embeddings",
    "rows": "an expert's own token rows (`trainable_token_indices`)",
}


def export_lora(model: nn.Module, experts: Any, folder: str | os.PathLike[str], rank: int | None = None) -> float:
    """Write a mix of the active adapter's experts to `folder`, as a LoRA that PEFT loads without this package.

    Args:
        model: A model with an active AdaFuse adapter.
        experts: A name, or a dict of names and weights.
        folder: Where to write. It may hold an earlier LoRA, but no other kind of adapter.
        rank: Cut each layer's change to this rank, by SVD. By default the LoRA is exact, and its rank is the sum of
            the experts' ranks.

    Returns:
        The error of the cut, relative to the mix's change of the weights, in the Frobenius norm over all layers.
    """
    state = find_state(model)
    state.config(adapter := state.require_adapter())._require_lora("exported as a LoRA")
    mix = state.choose(experts).single_mix()
    if rank is not None and (isinstance(rank, bool) or not isinstance(rank, int) or rank < 1):
        raise ValueError(f"`rank` must be a whole number, 1 or more; got {rank!r}.")
    _check_exportable(state, adapter, mix)
    _check_destination(Path(folder))
    lora = {
        plain(name): layer.mixed_factors(adapter, mix)
        for name, layer in state.model.named_modules()
        if isinstance(layer, AdaFuseLinear) and layer.has_experts(adapter)
    }
    if not lora:
        raise ValueError("The adapter has no experts on linear layers, so there is no LoRA to export.")
    lora = {name: factors for name, factors in lora.items() if len(factors.a)} or lora
    if not all(factor.isfinite().all() for factors in lora.values() for factor in factors):
        raise ValueError("The LoRA would hold NaN or infinite values.")
    lora, error = (lora, 0.0) if rank is None else _cut(lora, rank)

    width = max(1, *(len(factors.a) for factors in lora.values()))  # one rank for all: vLLM reads no `rank_pattern`
    saved = get_peft_model_state_dict(state.model, adapter_name=adapter)
    weights = {plain(key): tensor for key, tensor in saved.items() if ".adafuse_" not in key}
    for name, factors in lora.items():
        a, b = (functional.pad(factor, (0, 0, 0, width - len(factor))) for factor in factors)
        weights |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b.T}
    with staging(Path(folder)) as staged:
        copies = {
            KEY_PREFIX + key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in weights.items()
        }
        save_file(copies, staged / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
        _lora_config(state, adapter, set(lora), width).save_pretrained(staged)
    return error


def _check_exportable(state: State, adapter: str, mix: Mix) -> None:
    cure = "Use `merge_and_unload` (`--merge`), or the LoRA that the expert came from."
    for name, forward in state.edited.items():
        for expert, edit in forward.owned(adapter):
            if expert in dict(mix):
                raise ValueError(f"`export_lora` can't carry {_EDITS[edit.kind]}, as the mix has at `{name}`. {cure}")
    for layer in (layer for layer in state.layers if layer.acts(adapter)):
        for kind, what in (("gains", "DoRA's scales"), ("biases", "trained biases (`bias`, `lora_bias`)")):
            if layer.mixed_vector(adapter, mix, kind) is not None:
                raise ValueError(f"`export_lora` can't carry {what}, which the mix has. {cure}")


def _check_destination(folder: Path) -> None:
    if (file := folder / CONFIG_NAME).is_file() and (kind := json.loads(file.read_bytes()).get("peft_type")) != "LORA":
        raise ValueError(f"{folder} holds an adapter of type {kind}, which the LoRA would replace. Choose another.")


def _cut(lora: dict[str, Factors], rank: int) -> tuple[dict[str, Factors], float]:
    cut, lost, total = {}, 0.0, 0.0
    for name, factors in lora.items():
        (a, b), values = decompose(factors)
        cut[name] = Factors(a[:rank], b[:rank])
        lost, total = lost + float(values[rank:].square().sum()), total + float(values.square().sum())
    return cut, math.sqrt(lost / total) if total else 0.0


def _lora_config(state: State, adapter: str, modules: set[str], rank: int) -> LoraConfig:
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules={name.rpartition(".")[2] for name in modules},
        fan_in_fan_out=any(isinstance(layer.base_layer, Conv1D) for layer in state.layers),
        task_type="CAUSAL_LM",
        inference_mode=True,
        **{option: getattr(state.config(adapter), option) for option in _CARRIED},
    )
    names = {plain(name) for name, _ in state.model.named_modules()}
    if {name for name in names if check_target_module_exists(config, name)} != modules:
        config.target_modules = modules
    return config
