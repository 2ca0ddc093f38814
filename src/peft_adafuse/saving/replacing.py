"""`PeftModel.load_adapter` over an existing name. PEFT alone would run the new weights under the old configuration."""

import warnings
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from torch.distributed.tensor import DTensor

from .._compat.wrapping import PendingCall
from ..config import DECIDE_OUTPUTS, AdaFuseConfig, ConfigError
from ..tuner.keys import own_keys
from ..tuner.state import find_state

_COMPARED = (*DECIDE_OUTPUTS, "trainable_token_indices", "ensure_weight_tying", "experts_imported")


def load_over(call: PendingCall, saved: PeftConfig | None) -> Any:
    """Make the `call`, whose adapter exists, and whose folder holds `saved`. The caller undoes a failure."""
    live = call["self"].peft_config[call["adapter_name"]]
    if saved is None:
        return call()
    if not isinstance(saved, AdaFuseConfig):
        raise ConfigError("It isn't the configuration of an AdaFuse adapter. To import a LoRA, use `from_loras`.")
    if _outline(saved) != _outline(live):
        return _rebuild(call)
    result = call()
    live.router_ready, live.route_by = saved.router_ready, saved.route_by
    if call["is_trainable"]:
        find_state(call["self"]).freeze_like(call["adapter_name"], saved)
    return result


def _outline(config: AdaFuseConfig) -> list[Any]:
    return [list(config._names), set(config.modules_to_save or ()), *(getattr(config, name) for name in _COMPARED)]


def _rebuild(call: PendingCall) -> Any:
    model, adapter = call["self"], call["adapter_name"]
    before = dict(model.named_parameters())
    trained = {name: parameter.requires_grad for name, parameter in before.items()}
    own = own_keys(before, adapter).values()
    if any(isinstance(before[name], DTensor) for name in own):
        raise ConfigError(f"It differs from that of the sharded adapter {adapter!r}. Load it before sharding.")
    asked_to_train = call["is_trainable"]
    trainable = asked_to_train or any(trained[name] for name in own)
    active = model.active_adapter

    with warnings.catch_warnings(action="ignore"):  # that another adapter becomes the active one
        model.delete_adapter(adapter)
    model.base_model.active_adapter = active  # PEFT can't add to a model with `modules_to_save` and none active
    others = {name for name, _ in model.named_parameters()}
    result = call(is_trainable=trainable)
    model.set_adapter(active)
    model.set_requires_grad(adapter, trainable)
    for name, parameter in model.named_parameters():
        if name in others:
            parameter.requires_grad = trained[name]
    if not asked_to_train:
        model.eval()
    _keep_parameters(model, {name: before[name] for name in own})
    find_state(model).kept.release()
    return result


@torch.no_grad()
def _keep_parameters(model: nn.Module, before: dict[str, nn.Parameter]) -> None:
    """Put the new values into the old parameters where they fit, since an optimizer may hold those."""
    for name, new in list(model.named_parameters()):
        old = before.get(name)
        if old is not None and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device):
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, old.copy_(new).requires_grad_(new.requires_grad))
