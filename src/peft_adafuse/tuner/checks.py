"""Checks an adapter's weights against the model, before any is copied in."""

import math
from collections.abc import Iterable
from typing import Any

from accelerate.utils import has_offloaded_params
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat.peft import auxiliary_keys
from .keys import own_keys, plain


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


def is_finite(tensor: Tensor) -> bool:
    """For a tensor that isn't empty. Its extremes decide, since a NaN reaches them too.

    `isfinite` would be a third of the time that a pool takes to read a LoRA.
    """
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())


def some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
