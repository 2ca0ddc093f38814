"""Applies edits: all kinds in ordinary passes, and in steps those that replace an end of the model or a norm."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from typing import Any, Protocol, cast

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional

from ...ops.edits import ALONE_ONLY, Edit, edited
from ...routing.choice import Choice, Mix
from ..passes.forward_pass import ForwardPass
from ..state import Owned, State
from .linear import AdaFuseLinear, linear_features

Weighted = list[tuple[Edit, float]]

LEFT_OUT = (
    "An expert changes `{}` in a way that some rows can't get, so they use the base's values there. Whole modules and "
    "token rows apply where their LoRA alone is pinned, with weight 1. Other changes to parameters apply in any pinned "
    "mix. Routed rows get neither."
)


class EditingStep(Protocol):
    """The engine's steps. Other passes that drive the layers know of no edits."""

    adapter: str | None
    edited: tuple[tuple[int, Hashable], ...]

    def alone(self, expert: int, at_head: bool) -> Tensor: ...


def own_module(model: nn.Module, name: str) -> nn.Module:
    """The base model's module of that name, without a layer of ours around it."""
    module = model.get_submodule(name)
    return module.base_layer if isinstance(module, AdaFuseLinear) else module


def edits_of_step(state: State, adapter: str | None, choices: Iterable[Choice]) -> tuple[tuple[int, Hashable], ...]:
    """The experts with edits that some row pins alone, each with its stamp. It warns of rows that can't get theirs."""
    if adapter is None or (edits := state.edits.get(adapter)) is None:
        return ()
    stamps, mixes = edits.stamps, {mix for choice in choices for mix in choice.mixes}
    alone = [expert for expert in stamps if ((expert, 1.0),) in mixes]
    for mix in () if state.warned_of_edits else mixes - {((expert, 1.0),) for expert in alone}:
        if mix is None or any(expert in stamps for expert, _ in mix):
            parameter_edits(state, [one for module in [*state.edited.values()] for one in module.owned(adapter)], mix)
    return tuple((expert, stamps[expert]) for expert in sorted(alone))


def is_edited(module: nn.Module, adapter: str | None, experts: Collection[int]) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, EditedForward) and any(expert in experts for expert, _ in forward.owned(adapter))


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
        fits_steps: Whether steps can replace its parameters: it is an end of the model, or a norm of the decoder.
        replaced: What stood in for `forward` before.
    """

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        self._module = module = own_module(state.model, name)
        self.replaced = vars(module).get("forward")
        self.block = next((i for i, block in enumerate(state.blocks) if module in block.modules()), None)
        ends = (state.model.get_input_embeddings(), state.model.get_output_embeddings())
        self._is_head = module is getattr(ends[1], "base_layer", ends[1])
        sees_rows = self._is_head or module is ends[0] or module in state.decoder.modules()
        may_keep_state = any(linear_features(inner) for inner in module.modules() if inner is not module)
        self._splits = sees_rows and not may_keep_state and ".experts." not in name
        is_norm = type(module).__name__.endswith("Norm") and not any(module.children())
        self.fits_steps = self._splits and (is_norm or self._is_head or module is ends[0])
        module.forward = self

    def remove(self) -> None:
        del self._module.forward
        if self.replaced is not None:
            self._module.forward = self.replaced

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
        if self.fits_steps and state.channel.decoding and not isinstance(current, ForwardPass):
            if getattr(current, "edited", ()):
                return self._in_step(cast(EditingStep, current), args, kwargs)
            return self._run([], args, kwargs)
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

    def _in_step(self, step: EditingStep, args: tuple, kwargs: dict[str, Any]) -> Any:
        y, owned = self._run([], args, kwargs), self.owned(step.adapter)
        for expert, _ in step.edited:
            if edits := [(edit, 1.0) for owner, edit in owned if owner == expert]:
                x, tokens = (*args, *kwargs.values())[0], step.alone(expert, self._is_head)
                dims = range(y.ndim - 1)  # a norm of heads may get a transposed view, where tokens lie farthest apart
                dim = max((dim for dim in dims if x.shape[dim] == len(tokens)), key=x.stride)
                y = torch.where(tokens.view(-1, *[1] * (y.ndim - 1 - dim)), self._run(edits, args, kwargs, y), y)
        return y

    def _with_rows(self, edit: Edit, x: Tensor, y: Tensor) -> Tensor:
        """The output `y` for `x`, once some rows of the weight are replaced. That needs no copy of the weight."""
        module: Any = self._module
        twin, indices = copy.copy(module), edit.tensors["indices"]
        vars(twin).update(weight=edit.tensors["values"].to(module.weight.dtype), padding_idx=None)
        if self._is_head:
            vars(twin).update(bias=None if module.bias is None else module.bias[indices])
            return y.index_copy(-1, indices, type(module).forward(twin, x))
        found, row = (x[..., None] == indices).max(-1)
        return torch.where(found[..., None], type(module).forward(twin, row), y)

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

    def _run(self, edits: Weighted, args: tuple, kwargs: dict[str, Any], unedited: Tensor | None = None) -> Any:
        module = self._module
        if unedited is not None and [edit.kind for edit, _ in edits] == ["rows"]:
            return self._with_rows(edits[0][0], *args, *kwargs.values(), unedited)  # type: ignore[call-arg]
        if not edits:
            return self.replaced(*args, **kwargs) if self.replaced else type(module).forward(module, *args, **kwargs)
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
