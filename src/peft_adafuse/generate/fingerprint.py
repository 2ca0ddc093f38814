"""What a captured step has baked in. The values of weights aren't part of it: a graph reads those as it runs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import generation
from .._compat.torch import all_modules, own_tensors
from ..tuner.layer import AdaFuseLinear

_SCALARS = (int, float, str, bool)


class Fingerprint(NamedTuple):
    """
    Attributes:
        memory: Which modules and tensors there are, and where. When it changes, every graph is dead.
        settings: Switches that callers go back and forth between, each state with graphs of its own.
    """

    memory: int
    settings: int


def fingerprint(model: Any, device: torch.device) -> Fingerprint:
    memory: list[Any] = []
    settings: list[Any] = [torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)]
    for module in all_modules(model):
        memory += (id(module), type(module), generation.replaced_forward(module) is None)
        for tensor in own_tensors(module):
            memory += _places(tensor)
        settings += (*generation.peft_switches(module), *_scalars(module))
        if isinstance(module, AdaFuseLinear):
            fixed_ranks = [item for item in module.ranks.items() if item[0] not in module.live_ranks]
            settings += (*module.scaling.items(), *fixed_ranks, tuple(module.dropped))
    config = model.config.get_text_config()
    settings += (generation.attention_implementation(config), *_scalars(config))
    return Fingerprint(hash(tuple(memory)), hash(tuple(settings)))


def _scalars(owner: Any) -> list[Any]:
    return [item for item in vars(owner).items() if type(item[1]) in _SCALARS and item[0][0] != "_"]


def _places(value: Any, depth: int = 3) -> Iterator[Any]:
    """A quantized weight keeps its data and scales in attributes, some of them nested."""
    if isinstance(value, Tensor):
        yield (value.data_ptr(), value.dtype, value.shape, value.stride())
        if type(value) in (Tensor, nn.Parameter):
            return
    if depth and not isinstance(value, nn.Module | type):
        for attribute in getattr(value, "__dict__", {}).values():
            yield from _places(attribute, depth - 1)
