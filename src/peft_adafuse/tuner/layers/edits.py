"""Holds an adapter's edits, and puts what applies them on the modules that they change."""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...config import ConfigError
from ...ops.edits import ALONE_ONLY, Edit
from ..state import Edits, Owned, State
from .bank import keeping_dtype
from .edited import EditedForward, own_module
from .linear import AdaFuseLinear, linear_features


class SavedEdits(nn.Module):
    """An adapter's edits. Their tensors are buffers, so they are saved and moved with the model, and never train."""

    def __init__(self, entries: list[dict[str, Any]], state: State) -> None:
        """`entries` is a configuration's `expert_edits`. The tensors start as zeros, to be loaded."""
        super().__init__()
        self.state, self.entries = state, entries
        self._by_module: dict[str, list[int]] = {}
        self.stamps = dict.fromkeys(entry["expert"] for entry in entries)  # moving a buffer ends all graphs anyway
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
    every = [edit for own in state.edits.values() for name in own.edited_modules for _, edit in own.at(name)]
    unfit = next((e.module for e in every if e.kind not in ALONE_ONLY or not state.edited[e.module].fits_steps), None)
    reason = unfit and f"an imported LoRA changes `{unfit}`, which only ordinary passes can apply"
    changes, state.why_ordinary_passes = bool(reason) != bool(state.why_ordinary_passes), reason
    if changes:
        state.revise()
