"""Decides which linear layers get experts and where the router reads, without changing the model."""

import copy
import inspect
import re
import warnings
from typing import Any, NamedTuple

from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..._compat.transformers import is_pipeline_stage
from ...config import AdaFuseConfig, ConfigError
from ..layers.linear import AdaFuseLinear, linear_features
from ..renaming import renamed_config
from .tracing import Trace, expand_compressed_weights, rereading_layers, trace

_BACKBONE_ROUTERS = {"gate", "router", "shared_expert_gate"}
_READ_BY_MAMBA_KERNELS = {"out_proj", "x_proj", "dt_proj"}
_NOT_EVERY_TOKEN = "it doesn't see every token exactly once"


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The name and the list of the text decoder's blocks."""
    if (advice := _advice_unless_causal(model)) is not None:
        raise ValueError(
            f"AdaFuse adapts Transformers' causal language models, and {type(model).__name__} isn't one. {advice}"
        )
    if is_pipeline_stage(model):
        raise ValueError(
            "AdaFuse doesn't support pipeline parallelism (`pp_size`): later stages never see the first block's route. "
            "Use `device_map`, tensor parallelism or FSDP."
        )
    for root in (model.get_decoder(), model):
        lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        if lists:
            blocks = max(lists, key=lambda candidate: sum(1 for _ in candidate.modules()))
            return next(name for name, module in model.named_modules() if module is blocks), blocks
    raise ValueError(f"Found no list of decoder blocks in {type(model).__name__}.")


def _advice_unless_causal(model: Any) -> str | None:
    if not isinstance(model, PreTrainedModel):
        return "Add the adapter before wrapping or compiling the model."
    if model.config.is_encoder_decoder:
        return "Use LoRA for an encoder-decoder model."
    if not hasattr(model, "prepare_inputs_for_generation"):  # `can_generate` would refuse older remote code
        return "Load it with `AutoModelForCausalLM`; for a classifier or an encoder, use LoRA."
    if model.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(model.config, "is_decoder", True):
        return "Its tokens attend to later ones, unless it is loaded with `is_decoder=True`."
    return None


def find_decoder(model: nn.Module, blocks: str) -> nn.Module:
    """The innermost module around the block list called `blocks` that is given the tokens."""
    while blocks := blocks.rpartition(".")[0]:
        if {"input_ids", "inputs_embeds"} & inspect.signature(model.get_submodule(blocks).forward).parameters.keys():
            break
    return model.get_submodule(blocks)


def find_head(model: Any) -> str | None:
    """The name of the linear layer that gives the logits."""
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head and linear_features(head)), None)


class Survey(NamedTuple):
    """The linear layers of a model's decoder blocks, by full name.

    Attributes:
        prefix: The name of the block list.
        usable: Those that can hold experts, in the order that they run.
        unfit: Why the others can't.
        with_context: The usable ones from the first block's first that reads earlier tokens, if it has one.
        traced: What the run that showed all this saw of other modules.
    """

    model: Any
    prefix: str
    linears: dict[str, nn.Module]
    usable: list[str]
    unfit: dict[str, str]
    with_context: list[str]
    traced: Trace

    @classmethod
    def of(cls, model: Any) -> "Survey":
        prefix, blocks = find_blocks(model)
        linears = _linears(model, prefix)
        unfit = {name: reason for name in linears if (reason := _why_unfit(model, name))}
        traced = trace(model, linears, blocks[0], linears.keys() - unfit.keys())
        calls, first = traced.calls, traced.first_with_context
        unfit = {name: _NOT_EVERY_TOKEN for name in linears if calls.get(name) != [True]} | unfit
        order = list(calls)
        usable = [name for name in order if name not in unfit]
        with_context = [] if first is None else [name for name in order[order.index(first) :] if name not in unfit]
        return cls(model, prefix, linears, usable, unfit, with_context, traced)

    def router_site(self, router_input: str) -> str:
        for name in self.usable if router_input == "token" else self.with_context:
            if name.startswith(f"{self.prefix}.0."):
                return name
        kind = type(self.model).__name__
        if not any(name.startswith(f"{self.prefix}.0.") for name in self.usable):
            raise ConfigError(f"No linear layer in the first block of {kind} can hold the router.")
        raise ConfigError(
            f"No linear layer in the first block of {kind} has an input that depends on earlier tokens, so the router "
            'has no context to read. Use `router_input="token"`.'
        )

    def rereading(self) -> set[str]:
        """The layers that decoding gives cached tokens again. Their routes are gone, so only a pinned one is exact."""
        return rereading_layers(self.model, self.linears)

    def unrouted(self, router_site: str) -> list[str]:
        """The usable layers that only a pinned route reaches: those ahead of the router, and those that read again."""
        unrouted = {*self.usable[: self.usable.index(router_site)], *self.rereading()}
        return [name for name in self.usable if name in unrouted]

    def sublayers(self, expert_type: str) -> tuple[list[str], dict[str, str]]:
        """For bottleneck experts: the last layer of each attention; and the first layer of each MLP, by its last."""
        blocks: dict[str, dict[str, list[str]]] = {}
        for name in self.usable:
            block = name.removeprefix(f"{self.prefix}.").partition(".")[0]
            blocks.setdefault(block, {}).setdefault(name.rpartition(".")[0], []).append(name)
        pairs = [list(parts.values()) for parts in blocks.values()]
        if self.unfit or not all(len(pair) == 2 and all(map(self._keeps_width, pair)) for pair in pairs):
            raise ConfigError(
                f'`expert_type="{expert_type}"` needs blocks of one attention and one dense MLP, and this model\'s '
                'are built otherwise. Use `expert_type="lora"`.'
            )
        return [attention[-1] for attention, _ in pairs], {mlp[-1]: mlp[0] for _, mlp in pairs}

    def _keeps_width(self, names: list[str]) -> bool:
        first, last = (linear_features(self.linears[name]) for name in (names[0], names[-1]))
        return len(names) > 1 and first is not None and last is not None and first[0] == last[1]


def plan(model: Any, config: AdaFuseConfig) -> AdaFuseConfig:
    """A copy of `config` that names every module with experts, and the router's.

    A saved config already does. It is copied only if it was made on another class of the same checkpoint.
    """
    config.__post_init__()  # it may have been edited since it was made
    if config.expert_ranks is not None:
        linears = {*_linears(model, find_blocks(model)[0]), *([find_head(model)] if config.head_module else ())}
        config = renamed_config(model, config)
        hosts = (config.router_module, config.edits_module)
        for name in filter(None, [*(config.expert_ranks or ()), *config.expert_inputs.values(), *hosts]):
            if name not in linears:
                raise ConfigError(f"The adapter is for another base model: this one has no linear layer `{name}`.")
        _check_router_is_free(config)
        _check_imports_are_free(model, config)
        expand_compressed_weights(model)
        return config

    config = copy.deepcopy(config)
    config._start_anew()
    survey = Survey.of(model)
    _warn_of_missing_blocks(config.layers_to_transform, len(model.get_submodule(survey.prefix)))
    usable = sites = survey.usable
    if config.expert_type != "lora":
        attentions, mlps = survey.sublayers(config.expert_type)
        sites = [*mlps, *(attentions if config.expert_type == "houlsby" else ())]
    unsuited = _unsuited_to_new_experts(survey, config)
    sites = [name for name in sites if name not in unsuited]
    if config.target_modules is None or str(config.target_modules).lower() == "all-linear":
        config.target_modules = {name.rpartition(".")[2] for name in sites}
    else:
        _check_named_targets(model, config, survey.linears, survey.unfit)
        if named := [name for name in unsuited if check_target_module_exists(config, name)]:
            warnings.warn(f"`{named[0]}` and its like get no experts: {unsuited[named[0]]}.", stacklevel=1)
    if config.num_experts > 1:
        config.router_module = survey.router_site(config.router_input)
        _check_router_is_free(config)
        usable = usable[usable.index(config.router_module) :]
    targets = [name for name in usable if name in sites and check_target_module_exists(config, name)]
    config.expert_ranks = {name: config._rank_of(name) for name in targets}
    config.expert_inputs = {name: mlps[name] for name in targets} if config.expert_type == "parallel" else {}
    if not config.expert_ranks:
        names = sorted({name.rpartition(".")[2] for name in usable})
        raise ConfigError(
            f"No module matches `target_modules={config.target_modules!r}`, after `exclude_modules` and "
            f"`layers_to_transform`, among the layers from the router on. The linear layers in the blocks of "
            f"{type(model).__name__} are {names}."
        )
    return config


def _warn_of_missing_blocks(wanted: list[int] | int | None, count: int) -> None:
    if missing := [index for index in (wanted if isinstance(wanted, list) else ()) if not 0 <= index < count]:
        warnings.warn(
            f"`layers_to_transform` has {missing[0]}, which is ignored: the blocks are 0 to {count - 1}.", stacklevel=1
        )


def _unsuited_to_new_experts(survey: Survey, config: AdaFuseConfig) -> dict[str, str]:
    """Usable layers that a new adapter leaves out, and why."""
    reasons = {name: "the model runs them without gradients" for name in survey.usable if ".indexer." in name}
    if config.num_experts > 1:
        reason = "a decoding step gives them cached tokens again, whose routes are gone"
        reasons |= dict.fromkeys(sorted(survey.rereading()), reason)
    return reasons


def _linears(model: nn.Module, prefix: str) -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if not name.startswith(f"{prefix}.") or ".base_layer." in f"{name}.":
            continue
        if isinstance(module, BaseTunerLayer) and not isinstance(module, AdaFuseLinear):
            raise ConfigError(f"`{name}` holds another kind of PEFT adapter. Merge or unload that first.")
        if linear_features(module) is not None:
            found[name] = module
    return found


def _why_unfit(model: nn.Module, name: str) -> str | None:
    parent, _, leaf = name.rpartition(".")
    if leaf in _BACKBONE_ROUTERS or parent.endswith(".router"):
        return "it is a router of the base model"
    if leaf in _READ_BY_MAMBA_KERNELS and "Mamba" in type(model.get_submodule(parent)).__name__:
        return "Mamba's GPU kernels read its weight without calling it"
    return _NOT_EVERY_TOKEN if ".experts." in name else None


def _check_named_targets(
    model: Any, config: AdaFuseConfig, linears: dict[str, nn.Module], unfit: dict[str, str]
) -> None:
    """Refuse a target that can't hold experts. A namesake of a usable layer, as in a vision tower, is passed over."""
    usable_leaves = {name.rpartition(".")[2] for name in linears if name not in unfit}
    wrapped = tuple(f"{name}." for name, module in linears.items() if isinstance(module, AdaFuseLinear))
    for name, module in model.named_modules():
        if not name or name.startswith(wrapped) or name.rpartition(".")[2] in usable_leaves:
            continue
        if not check_target_module_exists(config, name):
            continue
        if module in (model.get_input_embeddings(), model.get_output_embeddings()):
            raise ConfigError(
                f"`{name}` can't hold experts: they go in the decoder blocks. Put it in `modules_to_save`."
            )
        reason = unfit.get(name, "it isn't a linear layer of the decoder blocks")
        raise ConfigError(f"`{name}` matches `target_modules`, but can't hold experts: {reason}.")


def _check_imports_are_free(model: Any, config: AdaFuseConfig) -> None:
    """PEFT's copy of a module that the adapter trains would hide what an imported LoRA does to that module."""
    names = [config.head_module, config.edits_module, *(entry["module"] for entry in config.expert_edits or ())]
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    trains_ends = config.trainable_token_indices or (config.ensure_weight_tying and config.modules_to_save)
    for name in filter(None, names):
        saved = any(re.search(rf"(^|\.){saved}($|\.)", name) for saved in config.modules_to_save or ())
        if saved or (trains_ends and dict(model.named_modules()).get(name) in ends):
            raise ConfigError(
                f"An imported LoRA needs `{name}`, so `modules_to_save` and `trainable_token_indices` can't train it."
            )


def _check_router_is_free(config: AdaFuseConfig) -> None:
    for saved in config.modules_to_save or ():
        if re.search(rf"(^|\.){saved}($|\.)", str(config.router_module)):
            raise ConfigError(
                f"`modules_to_save` has {saved!r}, which would copy the router's module `{config.router_module}`. "
                "Name the modules of later blocks only."
            )
