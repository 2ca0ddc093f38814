"""Decides what of an adapter trains: its router, some or all of its experts, or a fusion of them."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn

from .._compat.torch import is_flattened
from ..config import AdaFuseConfig
from ..tuner.layers.fusion import Fusion
from ..tuner.state import State, find_state
from .reshaping import changing, layers_of


def freeze_experts(model: nn.Module, frozen: bool = True, *, names: Iterable[str] | None = None) -> None:
    """Keep the active adapter's experts as they are in training, or with `frozen=False` let them train. It is saved.

    Args:
        model: A model with an active AdaFuse adapter.
        frozen: Whether the experts stay. If all do, only the router trains.
        names: The experts that this is about; the others stay frozen or trainable as they were. By default, all.
    """
    if not (isinstance(frozen, Hashable) and frozen in (True, False)):
        raise TypeError(f"`frozen` must be True or False; got {frozen!r}. To freeze some experts, pass `names=`.")
    state = find_state(model)
    config = state.config(adapter := state.require_adapter())
    everyone = set(range(config.num_experts))
    named = everyone if names is None else set(indices_of(config, names))
    before = everyone if config.experts_frozen else set(config.frozen_experts or ())
    after = before | named if frozen else before - named
    if config.expert_bits and after != everyone:
        raise ValueError("Quantized experts can't be trained. Train the adapter that they were quantized from.")
    whole_banks = after == everyone and (names is None or config.experts_frozen)
    if after != before and is_flattened(model):
        raise ValueError(
            "DeepSpeed or FSDP1 has wrapped this model, and its optimizer can't change which experts it moves. Call "
            "`freeze_experts` before the model is wrapped, or train with DDP or FSDP2."
        )
    if state.in_training_run:  # its optimizer keeps the parameters that it has, and a resumed one must have the same
        if config.experts_frozen and not whole_banks:
            raise ValueError(
                "This run began with the experts frozen, so its optimizer can't train any. To thaw some midway, freeze "
                "trainable experts by listing them all in `names=`."
            )
        whole_banks = config.experts_frozen
    config._record(inference_mode=False)
    state.freeze(adapter, whole_banks, [] if whole_banks else sorted(after))


def add_fusion(model: nn.Module, names: Iterable[str]) -> None:
    """Put AdapterFusion's attention over these bottleneck experts, wherever they sit, and freeze everything else.

    `experts=Fuse(*names)` uses it. So do training passes and calls with `labels` that name no experts, as long as it is
    trainable. It starts as the experts' average. An adapter has one fusion; naming it again makes it trainable again.
    """
    state = find_state(model)
    config = state.config(adapter := state.require_adapter())
    if config.expert_type == "lora":
        raise ValueError(
            "A fusion attends over bottleneck experts, and these are LoRAs. To learn a weighted sum of all of them, "
            "train a router whose `top_k` is their number."
        )
    if len(fused := indices_of(config, names)) != len(set(fused)) or len(fused) < 2:
        raise ValueError(f"A fusion needs two or more different experts; got {[config._names[i] for i in fused]}.")
    if config.fused_experts not in (None, sorted(fused)):
        raise ValueError(
            f"This adapter has a fusion of {[config._names[i] for i in config.fused_experts or ()]}, and can have only "
            "one. Load its experts again as another adapter."
        )
    if state.in_training_run:
        raise ValueError("A running trainer's optimizer can't train a new fusion. Call `add_fusion` before `train`.")
    with changing(state, adapter):
        if config.fused_experts is None:
            _add_attention(state, adapter, sorted(fused))
        config._record(fused_experts=sorted(fused), inference_mode=False)
        config._record(format_version=config._needed_format)
        state.freeze(adapter, True, [])
        for name, parameter in state.model.named_parameters():
            parameter.requires_grad_(f".adafuse_fusion.{adapter}." in name)


def indices_of(config: AdaFuseConfig, names: Any) -> list[int]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f'`names` takes a list of experts\' names, such as `["sql"]`; got {names!r}.')
    return [config._index_of(name) for name in names]


def _add_attention(state: State, adapter: str, experts: list[int]) -> None:
    for layer in layers_of(state, adapter).values():
        bank = layer.banks(adapter)[0].weight
        fusion = Fusion(layer.out_features, experts).to(bank.device, torch.promote_types(bank.dtype, torch.float32))
        layer.hold("adafuse_fusion", adapter, fusion.train(layer.training))
