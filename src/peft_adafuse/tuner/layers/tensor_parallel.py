"""Experts on a base model whose linear layers are split over ranks by Transformers' tensor parallelism.

Every rank holds whole banks and the whole router, and gets their whole gradients, so saving, loading, clipping and the
optimizer work as in one process. A rank multiplies by its own columns only, and just the low-rank activations travel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor


def copy_from_first_rank(model: nn.Module, weights: list[nn.Parameter]) -> None:
    """Make new, random `weights` the same on all ranks of a sharded `model`."""
    mesh = next((weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)), None)
    if mesh is None:
        return
    for weight in weights:
        if not weight.is_meta:
            weight.data.copy_(distribute_tensor(weight.data, mesh, [Replicate()] * mesh.ndim).to_local())


def whole(weight: Any) -> Tensor:
    """All of a weight that may be sharded. If it is, every rank must make the call."""
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def gather(base: nn.Module, x: Tensor, features: int) -> Tensor:
    """Join the ranks' columns of `base`'s input."""
    shape = torch.Size((*x.shape[:-1], features))
    stride = torch.empty(shape, device="meta").stride()
    return _whole(DTensor.from_local(x.contiguous(), _mesh(base), [Shard(x.ndim - 1)], shape=shape, stride=stride))


def project_shard(base: nn.Module, x: Tensor, a: Tensor, project: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`project` of the whole input by the bank `a`, from this rank's columns `x`."""
    return _whole(DTensor.from_local(project(x, _own_columns(base, a)), _mesh(base), [Partial()]))


def for_output_shard(base: nn.Module, hidden: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of this rank's output columns. The gradient of `hidden` is summed over the ranks."""
    summed = DTensor.from_local(hidden, _mesh(base), [Replicate()]).to_local(grad_placements=[Partial()])
    return summed, _own_columns(base, b)


def local(weight: Any) -> Any:
    """This rank's part of a weight that may be sharded."""
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _own_columns(base: nn.Module, bank: Tensor) -> Tensor:
    return DTensor.from_local(bank, _mesh(base), [Replicate()]).redistribute(placements=[Shard(1)]).to_local()


def _whole(tensor: DTensor) -> Tensor:
    return tensor.redistribute(placements=[Replicate()]).to_local()


def _mesh(base: Any) -> Any:
    weight = base.weight
    if not isinstance(weight, DTensor) or [type(placement) for placement in weight.placements] != [Shard]:
        raise ValueError(
            f"AdaFuse supports tensor parallelism that splits a layer by plain rows or columns, and {base} is split "
            f"as {getattr(weight, 'placements', 'local tensors')}. Put it in `exclude_modules`, or change `tp_plan`."
        )
    return weight.device_mesh
