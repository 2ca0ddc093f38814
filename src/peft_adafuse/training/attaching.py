"""Finds the trainers whose model has an AdaFuse adapter, and undoes what TRL's constructors do to one."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from peft import PeftModel
from torch import Tensor, nn

from .._compat.trainer import compares_with_reference, patch_trainer, precomputes_reference
from .._compat.wrapping import PendingCall
from ..tuner.state import State, optional_state
from .column import ONE_ROW_EACH, has_column
from .hooks import TrainerHooks
from .reference import REFERENCE, copy_to_reference

_HOOKS = "_adafuse_hooks"


@dataclass
class _Given:
    """What a trainer's constructor was called with.

    Attributes:
        adapted: Whether the model had an adapter already.
        has_reference: Whether the user brought a reference, as a model or as an adapter.
        columns: How many of the data sets have an `experts` column.
        routers: The routers' values, by their parameters.
    """

    adapted: bool
    has_reference: bool
    columns: int
    routers: dict[nn.Parameter, Tensor]

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> Self:
        state = _state_of(arguments.get("model"))
        return cls(
            adapted=state is not None,
            has_reference=arguments.get("ref_model") is not None
            or (state is not None and REFERENCE in state.configs()),
            columns=sum(has_column(arguments.get(name)) for name in ("train_dataset", "eval_dataset")),
            routers={} if state is None else {parameter: parameter.data for parameter in _router_parameters(state)},
        )


def hook_trainers() -> None:
    patch_trainer(_Given.of, _when_made, _train)


def _when_made(trainer: Any, given: _Given) -> None:
    if (state := _state_of(trainer.model)) is None:
        return
    if given.columns > has_column(trainer.train_dataset) + has_column(trainer.eval_dataset):
        raise ValueError(ONE_ROW_EACH)  # packing has dropped it
    if given.columns and precomputes_reference(trainer):
        raise ValueError("`precompute_ref_log_probs` would ignore the `experts` column. Turn it off.")
    for parameter in _router_parameters(state):
        if parameter.element_size() < 4:  # on a quantized base, TRL rounds every trainable weight to bf16
            parameter.data = given.routers.get(parameter, parameter.data).to(parameter.device, torch.float32)
    if isinstance(trainer.model, PeftModel) and compares_with_reference(trainer) and not given.has_reference:
        adapter = state.require_adapter()
        config = state.config(adapter)
        starts_as_base = not given.adapted and config.init_weights and not config.expert_edits
        if REFERENCE in state.configs() or not starts_as_base:
            copy_to_reference(trainer.model, adapter)
    if _HOOKS not in vars(trainer):
        setattr(trainer, _HOOKS, TrainerHooks(trainer))


def _train(call: PendingCall) -> Any:
    """For a model that got its adapter after the trainer was made."""
    trainer = call.args[0]
    if _HOOKS in vars(trainer) or _state_of(trainer.model) is None:
        return call()
    setattr(trainer, _HOOKS, hooks := TrainerHooks(trainer))
    return hooks.train(call)


def _state_of(model: Any) -> State | None:
    return optional_state(model) if isinstance(model, nn.Module) else None


def _router_parameters(state: State) -> list[nn.Parameter]:
    return [parameter for layer in state.layers for parameter in layer.adafuse_router.parameters()]
