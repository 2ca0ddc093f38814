"""Decides which linear layers get experts and where the router reads, without changing the model."""

import copy
from collections import defaultdict
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .config import AdaFuseConfig
from .layer import AdaFuseLinear

_BACKBONE_ROUTERS = {"gate", "router", "shared_expert_gate"}
_READ_BY_MAMBA_KERNELS = {"out_proj", "x_proj", "dt_proj"}
_PROBE = [[1, 3, 5], [2, 4, 5]]  # two contexts for one last token


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The name and the list of the text decoder's blocks."""
    if not hasattr(model, "get_decoder") or getattr(model.config, "is_encoder_decoder", False):
        raise ValueError(f"AdaFuse adapts Transformers' causal language models, and {type(model).__name__} isn't one.")
    for root in (model.get_decoder(), model):
        lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        if lists:
            blocks = max(lists, key=lambda candidate: sum(1 for _ in candidate.modules()))
            return next(name for name, module in model.named_modules() if module is blocks), blocks
    raise ValueError(f"Found no list of decoder blocks in {type(model).__name__}.")


def plan(model: Any, config: AdaFuseConfig) -> AdaFuseConfig:
    """A copy of `config` that names every module with experts, and the router's. A saved config already does."""
    config = copy.deepcopy(config)
    config.__post_init__()
    prefix, _ = find_blocks(model)
    linears = _linears(model, prefix)
    if config.expert_ranks is not None:
        for name in filter(None, [*config.expert_ranks, config.router_module]):
            if name not in linears:
                raise ValueError(f"The adapter is for another base model: this one has no linear layer `{name}`.")
        return config

    inputs = _trace(model, linears)
    unfit = {name: reason for name in linears if (reason := _why_unfit(model, name, inputs.get(name, [])))}
    usable = [name for name in inputs if name not in unfit]
    if config.target_modules is None or str(config.target_modules).lower() == "all-linear":
        config.target_modules = {name.rpartition(".")[2] for name in usable}
    else:
        _check_named_targets(model, config, linears, unfit)
    if config.num_experts > 1:
        config.router_module = _router_site([n for n in usable if n.startswith(f"{prefix}.0.")], inputs, config)
        usable = usable[usable.index(config.router_module) :]
    config.expert_ranks = {name: config._rank_of(name) for name in usable if check_target_module_exists(config, name)}
    if not config.expert_ranks:
        names = sorted({name.rpartition(".")[2] for name in usable})
        raise ValueError(
            f"No module matches `target_modules={config.target_modules!r}`, after `exclude_modules` and "
            f"`layers_to_transform`, among the layers from the router on. The blocks' linear layers are {names}."
        )
    return config


def _linears(model: nn.Module, prefix: str) -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if not name.startswith(f"{prefix}.") or name.endswith(".base_layer"):
            continue
        if isinstance(module, BaseTunerLayer) and not isinstance(module, AdaFuseLinear):
            raise ValueError(f"`{name}` holds another kind of PEFT adapter. Merge or unload that first.")
        if isinstance(module, nn.Linear | Conv1D | AdaFuseLinear):
            found[name] = module
    return found


def _trace(model: Any, linears: dict[str, nn.Module]) -> dict[str, list[Tensor | None]]:
    """Each linear's inputs on a tiny batch, in the order of the calls. `None` marks a call that returned no tensor."""
    embedding = model.get_input_embeddings()
    device = embedding.weight.device
    if device.type == "meta":
        if not hasattr(model, "hf_device_map"):
            raise ValueError(
                "A new AdaFuse adapter runs the base model once to find where its router reads, which a model on the "
                "meta device can't do. Load the base model's weights first."
            )
        device = torch.device("cpu")
    inputs: dict[str, list[Tensor | None]] = defaultdict(list)
    names = {module: name for name, module in linears.items()}

    def note(module: nn.Module, args: tuple, output: Any) -> None:
        inputs[names[module]].append(args[0] if isinstance(output, Tensor) else None)

    handles = [module.register_forward_hook(note) for module in names]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            model(input_ids=torch.tensor(_PROBE, device=device), use_cache=False)
    finally:
        for handle in handles:
            handle.remove()
        for module, mode in modes.items():
            module.training = mode
    return dict(inputs)


def _why_unfit(model: nn.Module, name: str, inputs: list[Tensor | None]) -> str | None:
    parent, _, leaf = name.rpartition(".")
    if leaf in _BACKBONE_ROUTERS or parent.endswith(".router"):
        return "it is a router of the base model"
    if leaf in _READ_BY_MAMBA_KERNELS and "Mamba" in type(model.get_submodule(parent)).__name__:
        return "Mamba's GPU kernels read its weight without calling it"
    shapes = [(len(_PROBE), len(_PROBE[0])), (len(_PROBE) * len(_PROBE[0]),)]
    if len(inputs) != 1 or inputs[0] is None or inputs[0].shape[:-1] not in shapes or ".experts." in name:
        return "it doesn't see every token exactly once"
    return None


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
            raise ValueError(
                f"`{name}` can't hold experts: they go in the decoder blocks. Put it in `modules_to_save`."
            )
        reason = unfit.get(name, "it isn't a linear layer of the decoder blocks")
        raise ValueError(f"`{name}` matches `target_modules`, but can't hold experts: {reason}.")


def _router_site(first_block: list[str], inputs: dict[str, list[Any]], config: AdaFuseConfig) -> str:
    for name in first_block:
        last = inputs[name][0].reshape(len(_PROBE), len(_PROBE[0]), -1)[:, -1].float()
        if config.router_input == "token" or (last[0] - last[1]).norm() > 1e-4 * last[0].norm():
            return name
    raise ValueError(
        "No linear layer of the first block has an input that depends on earlier tokens, so the router has no context "
        'to read. Use `router_input="token"`.'
    )
