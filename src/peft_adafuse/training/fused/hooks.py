"""Sends each training pass of a model down the fastest path that can serve it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.threads import PerThread
from ..._compat.trainer import skips_head
from ..._compat.transformers import output_type
from ...engine.executors.linears import HALF_TYPES
from ...engine.inspection import inspect_model
from ...ops import loader
from ...tuner.passes.forward_pass import ForwardPass
from ...tuner.state import State, find_state
from .batch import LOSS_ARGUMENTS, Batch, Scored, why_own_blocks, why_own_loss
from .choosing import find_head, find_stack
from .experts import KernelExperts
from .loss import Head, LazyLogits, SummedLoss, with_loss
from .packing import Packing
from .report import Notes, TrainingReport
from .running import run_decoder
from .stack import BlockStack


@dataclass
class _Call:
    """What has been decided for a call of the model.

    Attributes:
        ops: The kernels, if the experts may run on them.
        blocks: What to run in place of the decoder, on which tokens.
        hidden: The decoder's output, once there is one.
    """

    notes: Notes = field(default_factory=Notes)
    ops: ModuleType | None = None
    blocks: tuple[BlockStack, Packing, Tensor] | None = None
    loss: tuple[Head, Scored, Any] | None = None
    hidden: Tensor | None = None


class _ThisThread(PerThread):
    def __init__(self) -> None:
        self.call: _Call | None = None


class FusedTraining:
    """The forward hooks of one model. They stand aside in evaluation mode, and under `torch.compile`.

    Attributes:
        notes: Of the last training pass.
    """

    def __init__(self, state: State, add_pass_hooks: Callable[[], None]) -> None:
        """Its hooks go around those of the passes. With `prepend`, torch 2.11 couldn't compile the model."""
        self._state, self._thread, self.enabled = state, _ThisThread(), True
        self.notes: Notes | None = None
        model, decoder = state.model, state.decoder
        self._handles = [
            model.register_forward_pre_hook(self._decide, with_kwargs=True),
            model.register_forward_hook(self._end, always_call=True),
        ]
        add_pass_hooks()
        self._handles += [
            model.register_forward_pre_hook(self._begin, with_kwargs=True),
            decoder.register_forward_pre_hook(self._start_pass),
            decoder.register_forward_hook(self._end_pass),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _decide(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        """Ahead of the hooks that start a pass, since a model's first call runs others to check it."""
        if torch.compiler.is_compiling():
            self.notes = Notes(reasons=["it runs under `torch.compile`"]) if model.training else self.notes
        elif model.training and not self._state.channel.decoding:
            self._thread.call = self._plan(model, args, kwargs)

    @torch.compiler.disable
    def _plan(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> _Call:
        state, call = self._state, self._new_call(model)
        notes, ops, dtype = call.notes, call.ops, _dtype_of(model)
        if ops is None or not notes.allows(_why_own_code(state, model, args)):
            return call
        if not notes.allows((inspection := inspect_model(state)).objection):
            return call
        arguments = dict(zip(["input_ids"], args, strict=False)) | kwargs
        objection = why_own_blocks(arguments) or self._why_own_experts()
        stack = notes.unless_reason(objection or find_stack(state, inspection, ops, dtype, self._run))
        scores = arguments.get("labels") is not None and not skips_head(arguments)
        head = (
            notes.unless_reason(why_own_loss(arguments, model.config) or find_head(state, ops, dtype))
            if scores
            else None
        )
        if stack is None and head is None:
            return call
        like = (arguments["input_ids"] if stack else arguments["labels"]).to(model.device)
        batch = Batch(arguments if stack else {name: arguments.get(name) for name in LOSS_ARGUMENTS}, like)
        if stack is not None and (packing := notes.unless_reason(batch.packing(stack, model.config))) is not None:
            call.blocks = stack, packing, like
        if head is not None and batch.targets is not None:
            call.loss = head, batch.scored(len(head.weight)), arguments.get("num_items_in_batch")
        return call

    def _new_call(self, model: Any) -> _Call:
        self.notes, device = (call := _Call()).notes, model.device
        if not self.enabled:
            call.notes.allows("`set_fused_training` has turned it off")
        elif not loader.may_have_kernels(device):
            call.notes.allows(f"the kernels don't run on {device.type}")
        elif (dtype := _dtype_of(model)) not in HALF_TYPES:
            call.notes.allows(f"the kernels take bf16 and fp16, and the model computes in {dtype}")
        elif isinstance(found := loader.kernels_for(device), str):
            call.notes.allows(found)
            self._state.kept.warn_once(found, "trains")
        else:
            call.ops = found
        return call

    def _why_own_experts(self) -> str | None:
        adapter = self._state.active_adapter()
        router = None if adapter is None else self._state.router(adapter)
        learns = router is not None and router.learns_from_all and router.weight.requires_grad
        return "its router learns from the outputs of all experts" if learns else None

    def _run(self, stack: BlockStack, tokens: Tensor) -> Any:
        packing = Batch({}, tokens).packing(stack, self._state.model.config)
        assert isinstance(packing, Packing), packing
        self._thread.call = _Call(blocks=(stack, packing, tokens))
        return self._state.model(input_ids=tokens, use_cache=False, return_dict=True)

    def _begin(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        """Take the decoder's place until it is called, and leave the model's own code no logits to compute."""
        if torch.compiler.is_compiling() or (call := self._thread.call) is None:
            return None
        if call.blocks is not None:
            decoder = self._state.decoder
            decoder.forward = functools.partial(self._forward, decoder.forward, "forward" in vars(decoder))
        if call.loss is None:
            return None
        others = {name: value for name, value in kwargs.items() if name not in LOSS_ARGUMENTS}
        return args, others | {"logits_to_keep": call.loss[1].places[:0]}

    def _start_pass(self, decoder: Any, args: tuple) -> None:
        if torch.compiler.is_compiling() or not isinstance(current := self._state.channel.current, ForwardPass):
            return
        if (call := self._thread.call) is None and decoder.training and not self._state.channel.decoding:
            (call := self._new_call(decoder)).notes.allows("its decoder was called alone")
        if call is not None and call.ops is not None and call.notes.allows(self._why_own_experts()):
            shape = current.rows, current.length
            current.add_experts = KernelExperts(call.ops, shape, current.choice.num_experts, call.notes)

    @torch.compiler.disable
    def _forward(self, replaced: Any, was_set: bool, /, *args: Any, **kwargs: Any) -> Any:
        state, call, current = self._state, self._thread.call, self._state.channel.current
        if call is None or call.blocks is None or not isinstance(current, ForwardPass):  # another thread's call
            return replaced(*args, **kwargs)
        self._step_aside()
        stack, packing, tokens = call.blocks
        hidden = run_decoder(state, stack, current, packing, tokens, call.notes)
        call.notes.blocks = call.notes.experts = True
        return output_type(type(state.decoder))(last_hidden_state=hidden)  # type: ignore[arg-type]

    def _step_aside(self) -> None:
        attributes = vars(self._state.decoder)
        while getattr(ours := attributes.get("forward"), "func", None) == self._forward:
            replaced, was_set = ours.args  # type: ignore[union-attr]
            attributes.update(forward=replaced) if was_set else attributes.pop("forward", None)

    def _end_pass(self, decoder: nn.Module, args: tuple, output: Any) -> None:
        if not torch.compiler.is_compiling() and (call := self._thread.call) is not None:
            call.hidden = output[0]

    def _end(self, model: nn.Module, args: tuple, output: Any) -> Any:
        """After an exception, torch calls this with no output."""
        if torch.compiler.is_compiling() or (call := self._thread.call) is None:
            return None
        self._thread.call = None
        self._step_aside()
        return None if output is None or call.loss is None else _scored(call, output)


@torch.compiler.disable
def _scored(call: _Call, output: Any) -> Any:
    assert call.loss is not None and call.hidden is not None
    (head, (places, labels), items), hidden, call.notes.loss = call.loss, call.hidden, True
    total = SummedLoss.apply(head, hidden.flatten(0, 1).index_select(0, places).to(head.dtype), labels)
    loss = total / (len(labels) if items is None else items.to(total.device) if isinstance(items, Tensor) else items)
    return with_loss(output, loss, LazyLogits(functools.partial(head.logits, hidden), head.dtype))


def _why_own_code(state: State, model: Any, args: tuple) -> str | None:
    if model is not state.model:
        return "it runs under `DataParallel`"
    if state.edited or state.channel.scope.stops_at_router:
        return "an imported LoRA replaces some of its modules, or the pass ends at the router"
    return "the call has several arguments without names" if len(args) > 1 else None


def _dtype_of(model: Any) -> torch.dtype:
    kind = model.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype


def last_training_pass(model: nn.Module) -> TrainingReport | None:
    """What the last forward pass of `model` in training mode used, and why; `None` before its first."""
    notes = _training_of(model).notes
    return None if notes is None else notes.report()


def set_fused_training(model: nn.Module, enabled: bool) -> None:
    """Choose between the fused training pass, which is the default, and plain PyTorch.

    Only the plain one can be differentiated twice, or under `torch.func`.
    """
    _training_of(model).enabled = enabled


def _training_of(model: nn.Module) -> FusedTraining:
    training = find_state(model).training
    assert isinstance(training, FusedTraining)
    return training
