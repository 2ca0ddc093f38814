"""Folds a mix of experts into the base weights, for `merge_and_unload`."""

import torch
from torch import Tensor, nn

from ..routing.choice import Mix
from .layer import AdaFuseLinear, is_plain_linear
from .state import State


@torch.no_grad()
def fold_into_base(state: State, adapter: str, mix: Mix, check_finite: bool) -> None:
    """Everything that can be refused is, before the first weight changes."""
    layers = [layer for layer in state.layers if layer.acts(adapter)]
    if not all(is_plain_linear(layer.base_layer) and not layer.weight.is_meta for layer in layers):
        raise ValueError(
            "A mix can't be merged exactly into a quantized, sharded or offloaded base. Load the base in 16 or 32 bits "
            "on the CPU and merge there, or write the mix as a LoRA with `export_lora`."
        )
    with state.guard.hold(exclusive=True):
        if check_finite and not all(_merged(layer, adapter, mix).isfinite().all() for layer in layers):
            raise ValueError("The merged weights would hold NaN or infinite values. Nothing was changed.")
        for layer in layers:
            layer.weight.copy_(_merged(layer, adapter, mix))


def _merged(layer: AdaFuseLinear, adapter: str, mix: Mix) -> Tensor:
    """Summed in fp32 or more, and rounded once."""
    a, b = layer.mixed_factors(adapter, mix)
    left, right = (b, a) if isinstance(layer.base_layer, nn.Linear) else (a, b)
    with torch.autocast(a.device.type, enabled=False):
        return torch.addmm(layer.weight.to(a.dtype), left.T, right).to(layer.weight.dtype)
