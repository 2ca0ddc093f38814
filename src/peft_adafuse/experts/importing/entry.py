"""Makes an adapter whose experts are existing LoRAs."""

from collections.abc import Mapping
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from torch import nn

from ...config import MAX_EXPERTS, MAX_RANK, VECTORS, AdaFuseConfig, ConfigError
from ...tuner.layers.edits import SavedEdits
from ...tuner.layers.linear import AdaFuseLinear
from ...tuner.state import Owned, find_state
from ...tuner.targeting.targets import Survey, find_head
from .lora_reader import Lora, LoraReader, naming
from .sources import LoraError, LoraFiles, Source, check_source

_OPTIONS = (
    *("top_k", "router_input", "router_aux_loss_coef", "experts_frozen", "lora_dropout", "modules_to_save"),
    *("trainable_token_indices", "ensure_weight_tying", "task_type", "inference_mode", "revision"),
)


def from_loras(base: Any, loras: Mapping[str, Source], *, token: str | bool | None = None, **config: Any) -> PeftModel:
    """Turn PEFT LoRAs into the frozen experts of one adapter, whose router is still to be fitted or trained.

    Each expert, pinned with `experts=name`, gives the output of its source. A LoRA for which that can't hold raises a
    `ValueError` that names the cause, before `base` is changed.

    Args:
        base: The causal language model that the LoRAs were trained on.
        loras: Each expert's name, and its folder or `org/repo[/subfolder][@revision]` on the Hub.
        token: For private repositories; by default, that of `hf auth login` or `HF_TOKEN`.
        **config: `AdaFuseConfig` options that the LoRAs don't decide, such as `top_k` (2) and `router_input`
            (`"context"`). `router_aux_loss_coef` is 0 here: tasks needn't be equally common.
    """
    if not isinstance(loras, Mapping) or not 1 <= len(loras) <= MAX_EXPERTS:
        raise ValueError(f'`from_loras` takes a dict of 1 to {MAX_EXPERTS} names and sources: {{"sql": "org/repo"}}.')
    if decided := sorted(config.keys() - _OPTIONS):
        raise ConfigError(f"`from_loras` doesn't take `{decided[0]}`. Its options are {', '.join(_OPTIONS)}.")
    defaults: dict[str, Any] = {"top_k": min(2, len(loras)), "router_input": "context", "router_aux_loss_coef": 0.0}
    defaults |= {"experts_frozen": True, "task_type": "CAUSAL_LM"}
    settings = AdaFuseConfig(num_experts=len(loras), expert_names=list(loras), **defaults | config)

    for name, source in loras.items():
        check_source(name, source)

    survey = Survey.of(base)
    reader, experts = LoraReader(base, survey), []
    for name, source in loras.items():
        with naming(name, source):
            experts.append(reader.read(LoraFiles.find(source, token).read()))
            check_ranks(experts[-1], MAX_RANK, "the limit")
    model = get_peft_model(base, describe(settings, survey, experts))
    _fill(base, experts)
    settings._lock()
    return model


def check_ranks(lora: Lora, most: int, limit: str) -> None:
    for module, factors in lora.factors.items():
        if len(factors.a) > most:
            raise LoraError(f"It has rank {len(factors.a)} at `{module}`, and {limit} is {most}.")


def describe(config: AdaFuseConfig, survey: Survey, experts: list[Lora]) -> AdaFuseConfig:
    """Fill in `config` for these experts, whose scales are folded into B."""
    head = find_head(survey.model)
    ranks = {
        module: [len(expert.factors[module].a) if module in expert.factors else 0 for expert in experts]
        for module in filter(None, (*survey.usable, head))
        if any(module in expert.factors for expert in experts)
    }
    config.expert_ranks = dict(ranks)
    in_blocks = [module for module in ranks if module != head]  # PEFT would save the whole weight of a named head
    config.target_modules = {module.rpartition(".")[2] for module in in_blocks or survey.usable[:1]}
    config.r = config.lora_alpha = max(map(max, ranks.values()), default=1)
    config.head_module = head if head in ranks else None
    kinds = {name: [kind for kind in VECTORS if any((name, kind) in e.vectors for e in experts)] for name in ranks}
    config.expert_vectors = {name: own for name, own in kinds.items() if own} or None
    if edits := _edits_of(experts):
        config.expert_edits, config.edits_module = SavedEdits.describe(edits), survey.usable[0]
    config.experts_imported = True
    if config.num_experts > 1:
        config.router_module, config.router_ready = survey.router_site(config.router_input), False
        config.early_modules = [name for name in survey.unrouted(config.router_module) if name in ranks]
    return config


def _edits_of(experts: list[Lora]) -> Owned:
    return [(index, edit) for index, expert in enumerate(experts) for edit in expert.edits]


@torch.no_grad()
def _fill(base: nn.Module, experts: list[Lora]) -> None:
    for module in {module for expert in experts for module in expert.factors}:
        layer = base.get_submodule(module)
        assert isinstance(layer, AdaFuseLinear)
        for side, own in enumerate(layer.banks("default")):
            bank = own.weight.zero_()
            for index, expert in enumerate(experts):
                if (factors := expert.factors.get(module)) is not None:
                    bank[index, : len(factors[side])] = factors[side]
    for index, expert in enumerate(experts):
        for (module, kind), values in expert.vectors.items():
            base.get_buffer(f"{module}.adafuse_B.default.{kind}")[index] = values
    if isinstance(edits := find_state(base).edits.get("default"), SavedEdits):
        edits.fill(_edits_of(experts))
