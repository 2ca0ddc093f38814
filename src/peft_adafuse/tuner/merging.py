"""Folds a mix of experts into the base weights, for `merge_and_unload`."""

import torch
from torch import Tensor, nn

from ..ops.mixing import Factors
from ..routing.choice import Mix
from .layers.edited import edited_parameters, own_module, parameter_edits
from .layers.linear import AdaFuseLinear, is_plain_linear
from .state import State

NOT_PLAIN = (
    "A mix can't be merged exactly into a quantized, sharded or offloaded base. Load the base in 16 or 32 bits on the "
    "CPU and merge there, or write the mix as a LoRA with `export_lora`."
)
NewParameters = dict[nn.Module, dict[str, Tensor]]
"""New parameters, by module and name."""


@torch.no_grad()
def fold_into_base(state: State, adapter: str, mix: Mix, check_finite: bool) -> None:
    """Everything that can be refused is, before the first weight changes."""
    layers = [layer for layer in state.layers if layer.acts(adapter)]
    edited = {own_module(state.model, name) for name in state.edited}  # their `forward` is ours
    for base in (layer.base_layer for layer in layers):
        if not (_is_plain(base) and (base in edited or is_plain_linear(base))):
            raise ValueError(NOT_PLAIN)
    with state.guard.hold(exclusive=True):
        values = _with_edits(state, adapter, mix)
        for layer in layers:
            _add_bias(values, layer.base_layer, layer.mixed_vector(adapter, mix, "biases"))

        def merged(layer: AdaFuseLinear) -> Tensor:
            gains = layer.mixed_vector(adapter, mix, "gains")
            return _merged(values, layer.base_layer, layer.mixed_factors(adapter, mix), gains)

        if check_finite and not all(merged(layer).isfinite().all() for layer in layers):
            raise ValueError("The merged weights would hold NaN or infinite values. Nothing was changed.")
        for layer in layers:
            if layer.is_head and not _is_used(layer, adapter, mix):
                continue
            if layer.is_head or "weight" in values.get(layer.base_layer, ()):  # a head may share its weight
                weight = merged(layer)
                values.setdefault(layer.base_layer, {})["weight"] = weight
            else:
                layer.weight.copy_(merged(layer))
        for module, own in values.items():
            for name, value in own.items():
                old = getattr(module, name)
                setattr(
                    module, name, nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
                )


def _is_used(layer: AdaFuseLinear, adapter: str, mix: Mix) -> bool:
    return any(layer.true_ranks(adapter)[expert] for expert, _ in mix)


def _is_plain(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return (
        type(weight) is nn.Parameter
        and weight.is_floating_point()
        and weight.element_size() >= 2
        and not weight.is_meta
    )


def _with_edits(state: State, adapter: str, mix: Mix) -> NewParameters:
    values: NewParameters = {}
    for name, forward in state.edited.items():
        module, owned, weights = own_module(state.model, name), forward.owned(adapter), dict(mix)
        values[module] = edited_parameters(module, parameter_edits(state, owned, mix))
        loras = [(edit.tensors, weights[expert]) for expert, edit in owned if edit.kind == "lora" and expert in weights]
        if not loras:
            continue
        if not _is_plain(module):
            raise ValueError(NOT_PLAIN)
        factors = Factors(torch.cat([own["a"] for own, _ in loras]), torch.cat([own["b"] * w for own, w in loras]))
        gains, biases = ([own[part] * w for own, w in loras if part in own] for part in ("gains", "biases"))
        values[module]["weight"] = _merged(values, module, factors, torch.stack(gains).sum(0) if gains else None)
        _add_bias(values, module, torch.stack(biases).sum(0) if biases else None)
    return values


def _add_bias(values: NewParameters, module: nn.Module, change: Tensor | None) -> None:
    if change is None:
        return
    if (bias := values.setdefault(module, {}).get("bias", getattr(module, "bias", None))) is None:
        raise ValueError(
            "The mix has a `lora_bias` on a layer without a bias, so it can't be merged: the merged model couldn't be "
            "saved and loaded. Nothing was changed."
        )
    values[module]["bias"] = (bias + change.to(bias.device)).to(bias.dtype)


def _merged(values: NewParameters, module: nn.Module, factors: Factors, gains: Tensor | None) -> Tensor:
    """Summed in fp32 or more, and rounded once. Embeddings and `Conv1D` store their weight as `[in, out]`."""
    weight: Tensor = values.get(module, {}).get("weight", module.weight)  # type: ignore[arg-type, assignment]
    a, b = (factor.to(weight.device) for factor in factors)
    (left, right), wide = (b, a) if isinstance(module, nn.Linear) else (a, b), weight.to(a.dtype)
    if gains is not None:
        wide = wide * (1 + gains.to(wide)).view((-1, 1) if isinstance(module, nn.Linear) else (1, -1))
    with torch.autocast(a.device.type, enabled=False):
        return torch.addmm(wide, left.T, right).to(weight.dtype)
