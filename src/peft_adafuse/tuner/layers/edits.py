"""Holds an adapter's edits, and applies them in ordinary passes. A step can't, so they keep a model off the engine."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Self

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional

from ...config import ConfigError
from ...ops.edits import ALONE_ONLY, Edit, edited
from ...routing.choice import Choice, Mix
from ..passes.forward_pass import ForwardPass
from ..state import Edits, Owned, State
from .bank import keeping_dtype
from .linear import AdaFuseLinear, linear_features

Weighted = list[tuple[Edit, float]]

LEFT_OUT = (
    "An expert changes `{}` in a way that some rows can't get, so they use the base's values there. Whole modules and "
    "token rows apply where their LoRA alone is pinned, with weight 1. Other changes to parameters apply in any pinned "
    "mix. Routed rows get neither."
)


class SavedEdits(nn.Module):
    """An adapter's edits. Their tensors are buffers, so they are saved and moved with the model, and never train."""

    def __init__(self, entries: list[dict[str, Any]], state: State) -> None:
        """`entries` is a configuration's `expert_edits`. The tensors start as zeros, to be loaded."""
        super().__init__()
        self.state, self.entries = state, entries
        self._by_module: dict[str, list[int]] = {}
        for index, entry in enumerate(entries):
            self._by_module.setdefault(entry["module"], []).append(index)
            own = _check_fits(state.model, entry)
            dtype = own.dtype if entry["kind"] in ALONE_ONLY else torch.promote_types(state.model.dtype, torch.float32)
            for part, shape in entry["shapes"].items():
                self.register_buffer(
                    f"{index}_{part}", torch.zeros(shape, dtype=torch.long if part == "indices" else dtype)
                )

    @staticmethod
    def describe(edits: Owned) -> list[dict[str, Any]]:
        """The `entries` for these edits."""
        return [
            {"expert": expert, "kind": kind, "module": module, "parameter": parameter}
            | {"shapes": {part: list(tensor.shape) for part, tensor in tensors.items()}}
            for expert, (kind, module, parameter, tensors) in edits
        ]

    @property
    def edited_modules(self) -> Collection[str]:
        return self._by_module.keys()

    def at(self, module: str) -> Owned:
        return [self.edit(index) for index in self._by_module.get(module, ())]

    def edit(self, index: int) -> tuple[int, Edit]:
        entry = self.entries[index]
        tensors = {part: self.get_buffer(f"{index}_{part}") for part in entry["shapes"]}
        return entry["expert"], Edit(entry["kind"], entry["module"], entry["parameter"], tensors)

    def fill(self, edits: Owned) -> None:
        for index, (_, edit) in enumerate(edits):
            for part, tensor in edit.tensors.items():
                self.get_buffer(f"{index}_{part}").copy_(tensor)

    def withdraw(self, adapter: str) -> None:
        set_edits(self.state, adapter, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)


def own_module(model: nn.Module, name: str) -> nn.Module:
    """The base model's module of that name, without a layer of ours around it."""
    module = model.get_submodule(name)
    return module.base_layer if isinstance(module, AdaFuseLinear) else module


def lora_features(module: nn.Module) -> tuple[int, int] | None:
    """The input and output sizes of a linear layer or an embedding."""
    return (
        (module.num_embeddings, module.embedding_dim) if isinstance(module, nn.Embedding) else linear_features(module)
    )


def _check_fits(model: nn.Module, entry: dict[str, Any]) -> Any:
    """The parameter that `entry` edits, if it edits one."""
    kind, name, shapes = entry["kind"], entry["module"], entry["shapes"]
    try:
        module = own_module(model, name)
        own = None if kind == "lora" else getattr(module, entry["parameter"])
    except AttributeError as error:
        raise ConfigError(f"The adapter is for another base model: it edits `{name}`, and {error}.") from error
    if own is None:
        fits = kind == "lora" and lora_features(module) == (shapes["a"][-1], shapes["b"][-1])
    elif kind == "product":
        fits = own.numel() == torch.Size([*shapes["left"][:-2], shapes["left"][-1], shapes["right"][-1]]).numel()
    else:
        fits = list(own.shape)[kind == "rows" :] == shapes["values"][kind == "rows" :]
    if not fits:
        raise ConfigError(
            f"The adapter's edit of `{name}` has the shapes {shapes}, which are for another base model or vocabulary "
            "size. If tokens were added, call `resize_token_embeddings` first."
        )
    if own is not None and (hasattr(own, "device_mesh") or (own.is_meta and hasattr(model, "hf_device_map"))):
        raise ConfigError(f"The adapter edits a parameter of `{name}`, so that must not be sharded or offloaded.")
    return own


def hold_edits(state: State, adapter: str, host: AdaFuseLinear, entries: list[dict[str, Any]]) -> SavedEdits:
    """Keep new edits in the layer `host`, where PEFT saves and deletes them with the rest of the adapter."""
    edits = SavedEdits(entries, state)
    host.hold("adafuse_edits", adapter, edits)
    edits.to(host.device)
    set_edits(state, adapter, edits)
    return edits


def set_edits(state: State, adapter: str, edits: Edits | None) -> None:
    """Give `adapter` these edits, and leave an `EditedForward` on just the modules that some adapter edits."""
    before = set(state.edited)
    state.edits = {name: own for name, own in (state.edits | {adapter: edits}).items() if own is not None}
    wanted = {name for own in state.edits.values() for name in own.edited_modules}
    for name in before - wanted:
        state.edited.pop(name).remove()
    for name in sorted(wanted - before):
        state.edited[name] = EditedForward(state, name)
    if bool(before) != bool(wanted):
        state.revise()


def parameter_edits(state: State, owned: Owned, mix: Mix | None) -> Weighted:
    """The edits of parameters that a row with `mix` gets. It warns once if the row can't get one of its experts'."""
    weights, applied = dict(mix or ()), []
    for expert, edit in owned:
        if edit.kind == "lora" or (mix is not None and expert not in weights):
            continue
        if mix == ((expert, 1.0),) or (mix is not None and edit.kind not in ALONE_ONLY):
            applied.append((edit, weights[expert]))
        elif not state.warned_of_edits:
            state.warned_of_edits = True
            warnings.warn(LEFT_OUT.format(edit.module), stacklevel=1)
    return applied


def edited_parameters(module: nn.Module, edits: Weighted) -> dict[str, Tensor]:
    by_parameter: dict[Any, Weighted] = defaultdict(list)
    for edit, weight in edits:
        by_parameter[edit.parameter].append((edit, weight))
    return {name: edited(getattr(module, name), own) for name, own in by_parameter.items()}


class EditedForward:
    """Stands in for a module's `forward`. The module runs once for each set of parameters that the batch's rows need.

    Attributes:
        block: The index of the decoder block that the module is in, if any.
    """

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        self._module = module = own_module(state.model, name)
        self._replaced = vars(module).get("forward")
        self.block = next((i for i, block in enumerate(state.blocks) if module in block.modules()), None)
        ends = (state.model.get_input_embeddings(), state.model.get_output_embeddings())
        self._is_head = module is getattr(ends[1], "base_layer", ends[1])
        sees_rows = self._is_head or module is ends[0] or module in state.decoder.modules()
        may_keep_state = any(linear_features(inner) for inner in module.modules() if inner is not module)
        self._splits = sees_rows and not may_keep_state and ".experts." not in name
        module.forward = self

    def remove(self) -> None:
        del self._module.forward
        if self._replaced is not None:
            self._module.forward = self._replaced

    def owned(self, adapter: str | None) -> Owned:
        """Those of the module's edits that belong to `adapter`, unless it has dropped the block."""
        if adapter not in (every := self._state.edits) or self.block in self._state.config(adapter).dropped_layers:
            return ()
        return every[adapter].at(self._name)

    def refuse_if_head_is_edited(self, choice: Choice) -> None:
        """For a pass that won't call the head."""
        owned = self.owned(self._state.active_adapter()) if self._is_head else ()
        if any(self._key(owned, mix) for mix in choice.mixes):
            raise ValueError(
                f"A pinned expert changes `{self._name}`, but TRL computes its loss from the base's weight there. "
                "Train with Transformers' `Trainer`, or leave those rows to the router."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state, current = self._state, self._state.channel.current
        current = current if isinstance(current, ForwardPass) else None
        owned = self.owned(state.active_adapter() if current is None else current.adapter)
        if not owned or (current is None and state.channel.decoding and state.residency is not None):
            return self._run([], args, kwargs)  # such a step was set up before these edits came, for other LoRAs
        if current is None and state.channel.decoding:
            raise RuntimeError(f"A step can't apply an expert's edit of `{self._name}`.")
        choice = state.hooks.choice_of_call() if current is None else current.choice
        keys = [self._key(owned, mix) for mix in choice.mixes]
        copies = self._copies_of_tokens((*args, *kwargs.values()), current) if len(set(keys)) > 1 else 1
        if not copies:
            raise ValueError(
                f"An expert changes `{self._name}`, which can't run for some rows of a batch alone. Put the rows that "
                "use that expert into a batch of their own."
            )
        output = None
        for key, mix in dict(zip(keys, choice.mixes, strict=True)).items():
            own = self._run(parameter_edits(state, owned, mix), args, kwargs)
            if loras := [(expert, edit) for expert, edit in owned if edit.kind == "lora"]:
                own = self._add_loras(own, (*args, *kwargs.values())[0], loras, mix, current)
            rows = replace(choice, mixes=tuple(None if other == key else () for other in keys))
            output = own if output is None else self._choose(rows, own, output, copies)
        return output

    def _copies_of_tokens(self, inputs: tuple, current: ForwardPass | None) -> int:
        """How often the module is given the whole batch, one copy after another; 0 if its rows can't be told apart.

        Most mixtures give their fused experts each token once. Llama 4 gives each expert a copy, and some sort them.
        """
        stack = next((own for own in self._module.parameters(recurse=False) if own.ndim == 3), None)
        if not self._splits or stack is None or current is None or isinstance(self._module, nn.Conv1d):
            return int(self._splits)
        tokens, sizes = current.rows * current.length, {len(x) if isinstance(x, Tensor) else -1 for x in inputs}
        if len(inputs) == 1 and sizes == {len(stack) * tokens}:
            return len(stack)
        return int(sizes <= {tokens, current.rows} and inputs[0].shape[:-1].numel() == tokens)

    def _key(self, owned: Owned, mix: Mix | None) -> Any:
        """Equal for mixes that give this module the same output."""
        if mix is None:
            return None if self._splits else ()
        used = tuple(pair for pair in mix if any(pair[0] == expert for expert, _ in owned))
        return used and (used, len(mix) == 1)

    def _run(self, edits: Weighted, args: tuple, kwargs: dict[str, Any]) -> Any:
        module = self._module
        if not edits:
            return self._replaced(*args, **kwargs) if self._replaced else type(module).forward(module, *args, **kwargs)
        twin, values = copy.copy(module), edited_parameters(module, edits)  # other threads keep the module as it is
        vars(twin).update(values)
        if "_hf_hook" in vars(module):
            args, kwargs = send_to_device((args, kwargs), next(iter(values.values())).device)
        return type(module).forward(twin, *args, **kwargs)

    def _add_loras(self, y: Tensor, x: Tensor, loras: Owned, mix: Mix | None, current: ForwardPass | None) -> Tensor:
        weights: dict[int, Any] = dict(mix or ())
        if mix is None and self._splits and current is not None and current.route is not current.pinned:
            gates = current.route.gates.to(y.device)  # type: ignore[union-attr]
            if gates.shape[:-1].numel() == y.shape[:-1].numel():  # the router has run, and these are its tokens
                weights = {expert: gates[..., expert].reshape(*y.shape[:-1], 1) for expert, _ in loras}
        total, x, bias = y, x.to(y.device), getattr(self._module, "bias", None)
        for expert, edit in loras:
            if expert not in weights:
                continue
            parts = {name: tensor.to(y.device) for name, tensor in edit.tensors.items()}
            if isinstance(self._module, nn.Embedding):
                change = functional.embedding(x, parts["a"].T) @ parts["b"] * getattr(self._module, "embed_scale", 1)
            else:
                change = functional.linear(x.to(parts["a"].dtype), parts["a"]) @ parts["b"]
            if "gains" in parts:
                change = change + parts["gains"] * (y if bias is None else y - bias)
            total = total + weights[expert] * (change + parts.get("biases", 0))
        return total.to(y.dtype)

    def _choose(self, rows: Choice, theirs: Any, others: Any, copies: int) -> Any:
        """`theirs` in the rows that `rows` leaves to the router, and `others` elsewhere."""
        if isinstance(theirs, tuple):
            return tuple(self._choose(rows, *pair, copies) for pair in zip(theirs, others, strict=True))
        if theirs is None:
            return None
        mask = rows.routed_rows(theirs.device).flatten().repeat(copies)
        if len(theirs) > len(mask):  # rows and tokens in one dimension
            mask = mask.repeat_interleave(len(theirs) // len(mask))
        return torch.where(mask.view(-1, *[1] * (theirs.ndim - 1)), theirs, others)
