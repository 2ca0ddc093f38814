"""Keeps frozen experts bit for bit while the others in their banks train.

They get no gradient, but a bank is one parameter, and weight decay and momentum move all of it. So hooks on every
optimizer's step copy the frozen experts before it, and put them back after it.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .bank import Bank
from .layer import AdaFuseLinear

_shielded: "weakref.WeakSet[AdaFuseLinear]" = weakref.WeakSet()
_copies: "weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor, Tensor]]]" = weakref.WeakKeyDictionary()
"""During an optimizer's step: each bank's part in this process, the rows of its frozen experts, and their values."""


def shield_from_optimizers(layers: list[AdaFuseLinear]) -> None:
    _install_hooks()
    _shielded.update(layers)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_copy_frozen)
    register_optimizer_step_post_hook(_restore_frozen)


def _partly_frozen() -> Iterator[Bank]:
    for layer in list(_shielded):
        yield from (bank for adapter in layer.scaling for bank in layer.banks(adapter) if bank.frozen)


@torch.no_grad()
def _copy_frozen(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    _copies[optimizer] = copies = []
    for bank in (bank for bank in _partly_frozen() if id(bank.weight) in held):
        weight, rows = bank.weight, bank.frozen_rows(bank.weight.device)
        if isinstance(weight, DTensor):
            rows = distribute_tensor(rows, weight.device_mesh, weight.placements, src_data_rank=None).to_local()
            weight = weight.to_local()
        copies.append((weight, rows.flatten(), weight[rows.flatten()]))


@torch.no_grad()
def _restore_frozen(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for weight, rows, values in _copies.pop(optimizer, ()):
        weight[rows] = values
