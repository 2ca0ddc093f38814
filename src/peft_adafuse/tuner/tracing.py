"""Runs a base model once, to see in what order its linear layers are called and what each is given."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.peft import set_disabled
from .layer import AdaFuseLinear

_PROBE = [[1, 3, 5], [2, 4, 5]]  # two contexts for one last token
_ROWS, _LENGTH = len(_PROBE), len(_PROBE[0])


class Sighting(NamedTuple):
    """One call of a layer. `has_context`: the last token's input depends on earlier tokens (first block only)."""

    sees_every_token: bool
    has_context: bool


def trace(model: Any, linears: dict[str, nn.Module], first_block: str) -> dict[str, list[Sighting]]:
    """The calls of each linear, in the order of their first. `first_block` is the prefix of that block's names.

    The answer depends on the architecture alone, so it is the same on ranks whose weights are not loaded yet.
    """
    sightings: dict[str, list[Sighting]] = defaultdict(list)
    names = {module: name for name, module in linears.items()}

    def note(module: nn.Module, args: tuple, output: Any) -> Tensor | None:
        whole = isinstance(output, Tensor) and output.shape[:-1] in [(_ROWS, _LENGTH), (_ROWS * _LENGTH,)]
        probed = whole and names[module].startswith(first_block)
        sightings[names[module]].append(Sighting(whole, probed and _rows_differ(args[0])))
        return output + _token_marks(output) if probed else None

    device = model.get_input_embeddings().weight.device
    stand_ins = {} if hasattr(model, "hf_device_map") else _stand_ins(model)
    tokens = torch.tensor(_PROBE, device="cpu" if device.type == "meta" else device)
    handles = [module.register_forward_hook(note) for module in names]
    modes = {module: module.training for module in model.modules()}
    adapted = {layer: bool(layer.disable_adapters) for layer in names if isinstance(layer, AdaFuseLinear)}
    try:
        model.eval()
        for module in names:  # in eval mode, bitsandbytes repacks 4-bit CPU weights into a form that can't train
            module.train()
        for layer in adapted:
            set_disabled(layer, True)
        with torch.no_grad():
            torch.func.functional_call(model, stand_ins, kwargs={"input_ids": tokens, "use_cache": False})
    finally:
        for handle in handles:
            handle.remove()
        for module, mode in modes.items():
            module.training = mode
        for layer, disabled in adapted.items():
            set_disabled(layer, disabled)
    return dict(sightings)


def _rows_differ(x: Tensor) -> bool:
    first, second = x.reshape(_ROWS, _LENGTH, -1)[:, -1].float()
    return bool((first - second).norm() > 1e-4 * first.norm())


def _token_marks(output: Tensor) -> Tensor:
    """A vector for each token that depends on its id alone, so that tokens differ even where all weights are zero."""
    angles = torch.tensor(_PROBE, device="cpu").view(-1, 1) * torch.arange(output.shape[-1], device="cpu")
    return angles.cos().view(output.shape).to(output)


def _stand_ins(model: nn.Module) -> dict[str, Tensor]:
    """Arbitrary values for a base model on the meta device. They share memory, taking that of the largest tensor."""
    if not model.get_input_embeddings().weight.is_meta:  # type: ignore[operator]
        return {}
    empty = {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta}
    pattern = torch.arange(4099, device="cpu").square().cos() / 10
    pools = {}
    for dtype in {tensor.dtype for tensor in empty.values()}:
        largest = max(tensor.numel() for tensor in empty.values() if tensor.dtype == dtype)
        pools[dtype] = pattern.to(dtype).repeat(largest // len(pattern) + 1)
    return {name: pools[tensor.dtype][: tensor.numel()].view(tensor.shape) for name, tensor in empty.items()}
