"""Checks an adapter's weights against the model, before any is copied in; and its configuration, before a save."""

import math
from collections.abc import Iterable
from typing import Any

from accelerate.utils import has_offloaded_params
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat.peft import auxiliary_keys
from ..config import AdaFuseConfig, ConfigError
from .keys import own_keys, plain
from .layers.linear import AdaFuseLinear
from .state import State


class WeightsError(ValueError):
    """An adapter's weights are damaged, or don't fit. Loaders add the file's name to the message."""


def check_weights(base: Any, adapter: str, weights: dict[str, Tensor]) -> None:
    """Raise unless `weights` fill all of `adapter`, and hold nothing else but saved embeddings."""
    given = {plain(key): tensor for key, tensor in weights.items()}
    present = {plain(key): tensor for key, tensor in base.state_dict().items()}
    required = {saved: present[key] for saved, key in own_keys(present, adapter).items()}
    auxiliary = {plain(f"{name}."): keys for name, keys in auxiliary_keys(base, adapter).items()}
    required |= {name + key: present[name + key] for name, keys in auxiliary.items() for key in keys}
    embeddings = (base.get_input_embeddings(), base.get_output_embeddings())
    modules = base.named_modules(remove_duplicate=False)
    optional = (*auxiliary, *(plain(f"{name}.") for name, module in modules if module in embeddings))

    if not any(".adafuse_" in key for key in given):
        raise WeightsError(f"These aren't the weights of an AdaFuse adapter: they hold {some(given) or 'nothing'}.")
    if missing := required.keys() - given.keys():
        part = "The router is" if all("adafuse_router" in key for key in missing) else "Some weights are"
        raise WeightsError(f"{part} missing: {some(missing)}.")
    if unknown := [key for key in given if key not in required and not key.startswith(optional)]:
        raise WeightsError(f"The adapter's configuration has no place for {some(unknown)}.")
    offloaded = [plain(f"{name}.") for name, module in base.named_modules() if has_offloaded_params(module)]
    for prefix in optional:
        if any(key.startswith(prefix) for key in given) and any(name.startswith(prefix) for name in offloaded):
            raise WeightsError(f"The adapter has weights for `{prefix[:-1]}`, so `device_map` must not offload it.")
    for key, tensor in given.items():
        if (target := required.get(key, present.get(key))) is not None:
            _check_tensor(key, tensor, target)
    _check_token_rows(base, base.peft_config[adapter], given)


def _check_token_rows(base: Any, config: AdaFuseConfig, given: dict[str, Tensor]) -> None:
    for index, entry in enumerate(config.expert_edits or ()):
        if (rows := given.get(f"{config.edits_module}.adafuse_edits.{index}_indices")) is not None:
            size = len(base.get_submodule(entry["module"]).weight)
            if outside := [row for row in rows.tolist() if not 0 <= row < size]:
                raise WeightsError(
                    f"An expert has a row for token {outside[0]}, and `{entry['module']}` has {size}. If tokens were "
                    "added, call `resize_token_embeddings` first."
                )


def _check_tensor(key: str, tensor: Tensor, target: Tensor) -> None:
    if tensor.shape != target.shape:
        raise WeightsError(
            f"`{key}` has shape {list(tensor.shape)}, where this model needs {list(target.shape)}. The weights are "
            "for another base model, vocabulary size or configuration."
        )
    if target.is_floating_point() and not tensor.is_floating_point():
        raise WeightsError(f"`{key}` is {tensor.dtype}, where this model needs floating-point numbers.")
    if not target.is_floating_point() and ".adafuse_" in key and tensor.dtype != target.dtype:
        raise WeightsError(f"`{key}` is {tensor.dtype}, where the configuration's `expert_bits` needs {target.dtype}.")
    if not (tensor.to_local() if isinstance(tensor, DTensor) else tensor).isfinite().all():
        raise WeightsError(f"`{key}` holds NaN or infinite values.")


def check_unedited(state: State, adapter: str) -> None:
    """Raise if the configuration no longer describes the layers, and so would load as another model."""
    config = state.config(adapter)
    config.__post_init__()
    layers = {plain(name): layer for name, layer in state.model.named_modules() if isinstance(layer, AdaFuseLinear)}
    holders = {name: layer for name, layer in layers.items() if layer.has_experts(adapter)}
    router, ranks = state.router(adapter), config.expert_ranks or {}
    agrees = {
        "`top_k`": router is None or router.top_k == config.top_k,
        "`num_experts`": router is None or router.num_experts == config.num_experts,
        "`abstains`": bool(router and router.abstains) == config.abstains,
        "`shared_expert`": bool(router and router.shared) == config.shared_expert,
        "`fused_experts`": all(
            (fusion.experts.tolist() if (fusion := layer.fusion(adapter)) else None) == config.fused_experts
            for layer in holders.values()
        ),
        "`expert_ranks`": holders.keys() == ranks.keys(),
        "`lora_alpha`, `alpha_pattern` or `use_rslora`": all(
            layer.setup(adapter).scale == config._scale_of(name) for name, layer in holders.items()
        ),
        "`early_modules`": all(
            layer.setup(adapter).early == (name in config.early_modules) for name, layer in holders.items()
        ),
        "`dropped_layers`": all(
            layer.setup(adapter).dropped == (index in config.dropped_layers)
            for index, block in enumerate(state.layers_by_block())
            for layer in block
            if layer.has_experts(adapter)
        ),
    }
    if edited := [fields for fields, same in agrees.items() if not same]:
        raise ConfigError(
            f"{edited[0]} of the adapter {adapter!r} was edited after the model was built. That has had no effect, but "
            "would have one after loading. Undo the edit, and save again."
        )


def is_finite(tensor: Tensor) -> bool:
    """For a tensor that isn't empty. Its extremes decide, since a NaN reaches them too.

    `isfinite` would be a third of the time that a pool takes to read a LoRA.
    """
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())


def some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
