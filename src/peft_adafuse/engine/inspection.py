"""What a model is made of right now: whether our loops can serve it, and what a captured step would bake in.

Walking a 7B model's modules takes longer than its first token may. So the answer is kept, with a quick way to tell that
nothing has changed. The values of weights aren't part of it: a graph reads those as it runs.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import generation
from .._compat.torch import all_modules, forward_hook_tables, forward_hooks, has_global_hooks, own_tensors, registries
from ..tuner.layers.linear import AdaFuseLinear
from ..tuner.state import State

_SCALARS = (int, float, str, bool, type(None))
_UNREAD = ("training", "gradient_checkpointing", "rope_deltas", "awaits_step", "in_features", "out_features")
"""Steps always run in evaluation mode, are given their positions, and take a layer's sizes from its weight."""
_DTYPE = operator.attrgetter("dtype")


class Inspection(NamedTuple):
    """The outcome of a walk through a model.

    Attributes:
        objection: Why only Transformers' own loops can serve the model, if that is so.
        memory: Which modules and tensors there are, and where. When it changes, every graph is dead.
        settings: Switches that callers go back and forth between, each state with graphs of its own.
    """

    modules: list[nn.Module]
    objection: str | None
    memory: int
    settings: Hashable


def inspect_model(state: State) -> Inspection:
    """It also drops what `state` keeps from before the model's tensors moved."""
    if objection := state.why_ordinary_passes:
        return Inspection(all_modules(state.model), objection, 0, None)
    if not isinstance(watch := state.kept.watch, _Watch) or not watch.is_current():
        modules = all_modules(state.model)
        if objection := _why_stock_loop(state.model, modules):
            state.kept.watch = None
            return Inspection(modules, objection, 0, None)
        state.kept.watch = watch = _Watch(state.model, modules)
        state.kept.follow(watch.found.memory)
    kind = watch.device_type
    return watch.found._replace(
        objection="a global forward hook is registered" if has_global_hooks() else None,
        settings=(watch.found.settings, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)),
    )


class _Watch:
    """Remembers what a walk has seen: children, tensors and where they lie, hooks, settings and their tables' sizes."""

    def __init__(self, model: Any, modules: list[nn.Module]) -> None:
        self.device_type = model.device.type
        self._tensors = [tensor for module in modules for tensor in own_tensors(module)]
        whole = [vars(model.config), vars(model.config.get_text_config())]
        whole += [vars(tensor) for tensor in self._tensors if type(tensor) not in (Tensor, nn.Parameter)]
        attributes = [vars(module) for module in modules if type(module) is not nn.ModuleDict]
        for module in modules:
            whole += registries(module, children_only=type(module) is nn.ModuleDict)
            if isinstance(module, AdaFuseLinear):
                whole.append(module.setups)
        entries = [(table, key) for table in whole for key in table]
        entries += [(table, key) for table in attributes for key, value in table.items() if _is_setting(key, value)]
        self._sized, (self._tables, self._keys) = whole + attributes, zip(*entries, strict=True)
        self.found = Inspection(modules, None, *fingerprint(model, modules))
        self._values, self._summary = [table[key] for table, key in entries], self._summarise()
        self._places = self._locate()
        self._hook_tables = [
            table for one in modules if type(one) is not nn.ModuleDict for table in forward_hook_tables(one)
        ]
        self._hooks = self._list_hooks()

    def is_current(self) -> bool:
        """No loop here runs Python code, which makes it ten times as quick as a walk."""
        same = map(operator.is_, map(dict.get, self._tables, self._keys), self._values)
        return (
            self._locate() == self._places and self._summarise() == self._summary and all(same) and self._hooks_hold()
        )

    def _hooks_hold(self) -> bool:
        """Transformers registers new ones whenever checkpointing is turned on, as TRL does after each `generate`."""
        if (hooks := self._list_hooks()) != self._hooks and all(map(generation.is_library_code, hooks)):
            self._hooks = hooks
        return hooks == self._hooks

    def _list_hooks(self) -> list[Any]:
        return [*itertools.chain.from_iterable(map(dict.values, filter(None, self._hook_tables)))]

    def _summarise(self) -> list[list[Any]]:
        return [list(map(len, self._sized)), list(map(type, self.found.modules))]

    def _locate(self) -> list[list[Any]]:
        return [list(map(read, self._tensors)) for read in (Tensor.data_ptr, Tensor.numel, _DTYPE)]


def _is_setting(name: str, value: Any) -> bool:
    return name in generation.SWITCHES or (name[0] != "_" and name not in _UNREAD and type(value) in _SCALARS)


def fingerprint(model: Any, modules: list[nn.Module]) -> tuple[int, int]:
    """An inspection's `memory` and `settings`."""
    memory: list[Any] = []
    settings: list[Any] = []
    for module in modules:
        memory += (id(module), type(module), generation.replaced_forward(module) is None)
        for tensor in own_tensors(module):
            memory += (id(tensor), *_addresses(tensor))
        settings += _settings(module)
        if isinstance(module, AdaFuseLinear):
            for adapter, setup in module.setups.items():
                settings += (adapter, setup.scale, setup.dropped, setup.ranks if setup.live_ranks is None else None)
    config = model.config.get_text_config()
    settings += (generation.attention_implementation(config), *_settings(config))
    return hash(tuple(memory)), hash(tuple(settings))


def _settings(owner: Any) -> list[Any]:
    return [
        (name, str(value)) for name, value in vars(owner).items() if _is_setting(name, value) and not callable(value)
    ]


def _addresses(value: Any, depth: int = 3) -> Iterator[Any]:
    """A quantized weight keeps its data and scales in attributes, some of them nested."""
    if isinstance(value, Tensor):
        yield (value.data_ptr(), value.dtype, value.shape, value.stride())
        if type(value) in (Tensor, nn.Parameter):
            return
    if depth and not isinstance(value, nn.Module | type):
        for attribute in getattr(value, "__dict__", {}).values():
            yield from _addresses(attribute, depth - 1)


def _why_stock_loop(model: nn.Module, modules: list[nn.Module]) -> str | None:
    devices: set[torch.device] = set()
    for module in modules:
        if type(module) is nn.ModuleDict:  # never called, and nearly half of all modules
            continue
        tensors = own_tensors(module)
        if objection := _why_module_needs_stock_loop(module, tensors):
            name = next(name for name, other in model.named_modules() if other is module)
            return f"`{name or type(model).__name__}` {objection}"
        devices.update(tensor.device for tensor in tensors if isinstance(tensor, nn.Parameter))
    return "the model is spread over several devices" if len(devices) > 1 else None


def _why_module_needs_stock_loop(module: nn.Module, tensors: list[Tensor]) -> str | None:
    if _is_sharding_wrapper(type(module)):  # type: ignore[arg-type]
        return "has sharded weights"
    for tensor in tensors:
        if hasattr(tensor, "device_mesh") or hasattr(tensor, "ds_id"):
            return "has sharded weights"
    if generation.is_offloaded(module):
        return "has offloaded weights"
    for hook in forward_hooks(module):
        if not generation.is_library_code(hook):
            return "has a forward hook, which a CUDA graph would skip"
    if (forward := generation.replaced_forward(module)) is not None and not generation.is_library_code(forward):
        return "has had its `forward` replaced"
    return None


@functools.cache
def _is_sharding_wrapper(kind: type) -> bool:
    return hasattr(kind, "reshard") or kind.__name__ == "FullyShardedDataParallel"
