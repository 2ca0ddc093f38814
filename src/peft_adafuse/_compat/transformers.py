"""Transformers' private names outside of generation and `Trainer`."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from .generation import replaced_forward
from .patches import CHECKPOINTING, patch
from .wrapping import PendingCall


def wrap_checkpoint_function(block: nn.Module, wrap: Callable[[Callable], Callable]) -> None:
    """Replace the function that `block` checkpoints itself with, if it has one, by `wrap` of it."""
    if getattr(block, "gradient_checkpointing", False):
        CHECKPOINTING.require()
    function = getattr(block, "_gradient_checkpointing_func", None)
    if function is not None and (wrapped := wrap(function)) is not function:
        block._gradient_checkpointing_func = wrapped  # type: ignore[assignment]


def is_pipeline_stage(model: nn.Module) -> bool:
    return getattr(model, "_pp_stage", None) is not None


def before_upload(prepare: Callable[[Any, str, str, str | None], None]) -> None:
    """Call `prepare(pushed object, folder, repo, revision)` in `push_to_hub`, once the card has been rewritten."""

    def upload(call: PendingCall) -> Any:
        prepare(call["self"], call["working_dir"], call["repo_id"], None if call["create_pr"] else call["revision"])
        return call()

    patch("transformers.utils:PushToHubMixin.push_to_hub", lambda call: call())
    patch("transformers.utils:PushToHubMixin._upload_modified_files", upload)


@contextmanager
def adapter_weights_loaded_by(
    model: Any, load: Callable[[dict[str, Tensor] | None, list[str]], bool]
) -> Iterator[None]:
    """Offer the weights that `model.load_adapter` found to `load(state_dict, files)`, which says if it took them."""
    stock = model._load_pretrained_model

    def offer(*, state_dict: Any, checkpoint_files: list[str], **others: Any) -> Any:
        if not load(state_dict, checkpoint_files):
            return stock(state_dict=state_dict, checkpoint_files=checkpoint_files, **others)
        others["load_config"] = dataclasses.replace(others["load_config"], device_map=None)
        report, index = stock(state_dict={}, checkpoint_files=[], **others)  # loads nothing, and makes the report
        report.missing_keys = set()
        return report, index

    model._load_pretrained_model = offer
    try:
        yield
    finally:
        del model._load_pretrained_model


def has_stock_loss(model: Any) -> bool:
    """Whether the model's `forward` is Transformers', and hands its logits to the usual loss of a causal model."""
    forward = inspect.unwrap(type(model).forward)
    is_stock = (
        forward.__globals__["__name__"].startswith("transformers.models.")
        and "loss_function" in forward.__code__.co_names
    )
    replaced = getattr(replaced_forward(model), "__func__", None)
    if not is_stock or (replaced is not None and replaced.__globals__["__name__"].startswith("liger_kernel")):
        return False
    return getattr(model.loss_function, "__qualname__", None) == "ForCausalLMLoss"


@functools.cache
def output_type(kind: Any) -> Any:
    """The class of what a stock decoder of this class returns."""
    hint = inspect.unwrap(kind.forward).__annotations__["return"]
    return next(one for one in typing.get_args(hint) or (hint,) if dataclasses.is_dataclass(one))
