"""Finds out how much of a model's training pass can be fused. What that costs is kept on the model."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.torch import all_modules, backward_hook_tables, own_tensors
from ..._compat.transformers import has_stock_loss
from ...engine.checking.check import some_choice
from ...engine.checking.rounding import Yardstick
from ...engine.families.catalogue import FAMILIES, family_name
from ...engine.families.description import Attention, GatedMlp, LayerInput
from ...engine.families.reader import describe
from ...engine.inspection import Inspection
from ...engine.layout import find_layout
from ...engine.storage.weights import kernel_weight
from ...ops.reference import Operand
from ...routing.record import RoutingRecord
from ...tuner.layers.linear import AdaFuseLinear, is_plain_linear
from ...tuner.passes.recording import replay_routing
from ...tuner.state import State
from .experts import why_not_on_kernels
from .loss import Head
from .stack import BlockStack, layers_of, stretches_of

RunFused = Callable[[BlockStack, Tensor], Any]
"""Calls the model on some tokens, with its blocks fused."""


class Fusable(NamedTuple):
    """A stack, with what may change about the model and no inspection tells.

    Attributes:
        frozen: The base's tensors in the blocks, which the pass gives no gradient.
        hooks: The tables of the backward hooks that it would skip.
    """

    stack: BlockStack
    frozen: list[Tensor]
    hooks: list[dict[Any, Any]]

    @property
    def objection(self) -> str | None:
        if any(tensor.requires_grad for tensor in self.frozen):
            return "some of the base's own weights train"
        return "a module has a backward hook" if any(self.hooks) else None


def find_head(state: State, ops: ModuleType, dtype: torch.dtype) -> Head | str:
    """Or why the loss must be the model's own."""
    model, head = state.model, state.model.get_output_embeddings()
    if (family := FAMILIES.get(family_name(model.config))) is None or not has_stock_loss(model):
        return "its loss isn't one that we know"
    if not is_plain_linear(head) or not isinstance(head, nn.Linear) or "forward" in vars(head):
        return "its head isn't a plain linear layer"
    if any(tensor.requires_grad for tensor in own_tensors(head)) or any(backward_hook_tables(head)):
        return "its head trains, or has a hook"
    return Head(ops, dtype, head.weight, head.bias, *family.logit_form(model.config.get_text_config()))


def find_stack(
    state: State, inspection: Inspection, ops: ModuleType, dtype: torch.dtype, run: RunFused
) -> BlockStack | str:
    """Or why the blocks must be the model's own."""
    findings, key = state.kept.findings, (inspection.memory, inspection.settings, "training")
    if key not in findings:
        with _evaluating(inspection.modules):
            findings[key] = _read(state, ops, dtype, run)
    found: Fusable | str = findings[key]
    return found if isinstance(found, str) else found.objection or found.stack


def _read(state: State, ops: ModuleType, dtype: torch.dtype, run: RunFused) -> Fusable | str:
    adapter, modules = state.active_adapter(), all_modules(state.decoder)
    if isinstance(architecture := describe(state, ops, dtype, in_place=True), str):
        return architecture
    parts = [part for block in architecture.blocks for part in block.parts]
    if not all(isinstance(part.body, Attention | GatedMlp | LayerInput) for part in parts):
        return "its blocks have a mixture of experts or a recurrent layer"
    if any(getattr(one, "attention_dropout", 0) or getattr(one, "is_causal", True) is False for one in modules):
        return "its attention has dropout, or isn't causal"
    dropouts = (name for name, one in state.decoder.named_modules() if isinstance(one, nn.Dropout) and one.p)
    if any(".adafuse_" not in name for name in dropouts):
        return "its blocks have dropout"
    if isinstance(layout := find_layout(state, described=True), str):
        return layout
    operands, routing = {}, None
    for part, layer in [(one, layer) for one in parts for layer in layers_of(one)]:
        ours = isinstance(layer, AdaFuseLinear)
        operands[layer] = Operand(*kernel_weight(layer.base_layer if ours else layer, ops))  # type: ignore
        if isinstance(layer, AdaFuseLinear) and adapter is not None:
            routing = routing if layer.router(adapter) is None else part
            if layer.acts(adapter):
                if objection := why_not_on_kernels(layer, adapter):
                    return objection
                a, b = (bank.weight for bank in layer.banks(adapter))
                operands[layer] = operands[layer]._replace(a=a, b=b, scale=layer.setup(adapter).scale)
    stack = BlockStack(ops, dtype, architecture, layout, operands, *stretches_of(architecture, routing))
    if objection := _disagreement(state, stack, run):
        state.kept.warn_once(objection, "trains")
        return objection
    own = [tensor for name, tensor in state.blocks.named_parameters() if ".adafuse_" not in name]
    hooks = [table for module in modules for table in backward_hook_tables(module)]
    return Fusable(stack, [*own, architecture.norm.gain], hooks)


@torch.no_grad()
def _disagreement(state: State, stack: BlockStack, run: RunFused) -> str | None:
    """Compare the logits for a few tokens with the stock model's, on the same route."""
    model, record = state.model, RoutingRecord([])
    tokens = torch.arange(1, 13, device=model.device).view(2, -1) * 7 % model.config.get_text_config().vocab_size

    def on_the_same_route(call: Callable[[], Any]) -> Any:
        with state.channel.scoped(records=()), replay_routing(model, record.ids, record.weights):
            return call()

    def stock_pass() -> Any:
        return model(input_ids=tokens, use_cache=False, return_dict=True)

    with state.channel.scoped(default_choice=some_choice(state), records=(record,), replay=None):
        stock = Yardstick(state, stock_pass(), lambda: on_the_same_route(stock_pass), stack.dtype)
        try:
            stock.compare("logits", on_the_same_route(lambda: run(stack, tokens)).logits, lambda output: output.logits)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"the fused pass failed ({type(error).__name__}: {error})"
    return None


@contextlib.contextmanager
def _evaluating(modules: list[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
