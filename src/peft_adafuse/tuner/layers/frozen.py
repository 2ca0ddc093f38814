"""Keeps frozen experts bit for bit while the others in their banks train.

They get no gradient, but a bank is one parameter, and weight decay and momentum move all of it. So hooks on every
optimizer's step copy the frozen experts before it, and put them back after it.

DeepSpeed and FSDP1 hand the optimizer flat shards or copies, in which the hooks can't find an expert. A step that would
decay those is refused.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..._compat.torch import all_modules
from .bank import Bank
from .linear import AdaFuseLinear

_shielded: "weakref.WeakSet[AdaFuseLinear]" = weakref.WeakSet()
_copies: "weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor, Tensor]]]" = weakref.WeakKeyDictionary()
"""During an optimizer's step: each bank's part in this process, the rows of its frozen experts, and their values."""
_flattened: "weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Bank]]" = weakref.WeakKeyDictionary()
"""The banks that an optimizer trains through flat shards or copies. ZeRO shows it one group of them at a time."""

_WOULD_DECAY = (
    "Weight decay would move the frozen experts, because this optimizer works on flat shards or copies of their banks, "
    "as under DeepSpeed and FSDP1. Set `weight_decay=0` (AdamW's default is 0.01), or train with DDP or FSDP2."
)


def shield_from_optimizers(layers: list[AdaFuseLinear]) -> None:
    _install_hooks()
    _shielded.update(layers)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_copy_frozen)
    register_optimizer_step_post_hook(_restore_frozen)


def _partly_frozen() -> Iterator[Bank]:
    for layer in list(_shielded):
        yield from (bank for bank in all_modules(layer) if isinstance(bank, Bank) and bank.frozen)  # FSDP1 wraps them


@torch.no_grad()
def _copy_frozen(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    banks = list(_partly_frozen())
    _refuse_decay_of_copies(optimizer, [bank for bank in banks if bank.awaits_step and id(bank.weight) not in groups])
    _copies[optimizer] = copies = []
    for bank in (bank for bank in banks if id(bank.weight) in groups):
        bank.awaits_step = False
        if bank.weight.ndim == 1:  # FSDP1's shard, with `use_orig_params`
            if groups[id(bank.weight)].get("weight_decay"):
                raise ValueError(_WOULD_DECAY)
            continue
        weight, rows = bank.weight, bank.frozen_rows(bank.weight.device)
        if isinstance(weight, DTensor):
            rows = distribute_tensor(rows, weight.device_mesh, weight.placements, src_data_rank=None).to_local()
            weight = weight.to_local()
        copies.append((weight, rows.flatten(), weight[rows.flatten()]))


def _refuse_decay_of_copies(optimizer: Optimizer, waiting: list[Bank]) -> None:
    """`waiting` banks have had a training pass, and aren't among the optimizer's own tensors."""
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    if not tensors or not all(tensor.ndim == 1 or not isinstance(tensor, nn.Parameter) for tensor in tensors):
        return
    ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    room = ranks * sum(tensor.numel() for tensor in tensors)
    for bank in waiting:
        if bank.weight.numel() <= room:
            _flattened.setdefault(optimizer, weakref.WeakSet()).add(bank)
            bank.awaits_step = False
    decays = any(group.get("weight_decay") for group in optimizer.param_groups if group["params"])
    if decays and any(bank.frozen for bank in _flattened.get(optimizer, ())):
        raise ValueError(_WOULD_DECAY)


@torch.no_grad()
def _restore_frozen(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for weight, rows, values in _copies.pop(optimizer, ()):
        weight[rows] = values
