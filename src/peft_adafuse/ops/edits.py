"""The arithmetic of edits: what an imported LoRA changes in a base model where no bank can hold it."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ALONE_ONLY = ("whole", "rows")
"""The kinds that replace values, and so have no share in a mix."""


class Edit(NamedTuple):
    """One change to a module. `kind` says which `tensors` it has:

    - `"lora"`: a linear layer's or an embedding's `a` `[rank, in]` and `b` `[rank, out]`, with optional `gains` and
      `biases` `[out]`. It acts on the module's output, so it has no `parameter`.
    - `"product"`: `left.mT @ right` is added to the parameter. For a stack of matrices, both are stacks.
    - `"offset"`: `values` is added to the parameter.
    - `"whole"`: `values` replaces the parameter.
    - `"rows"`: `values` replaces the parameter's rows at `indices`.
    """

    kind: str
    module: str
    parameter: str | None
    tensors: dict[str, Tensor]

    @property
    def stamp(self) -> Hashable:
        """All that a CUDA graph bakes in when it applies the edit."""
        return *self[:3], *((tensor.data_ptr(), tensor.shape) for tensor in self.tensors.values())


def edited(original: Tensor, edits: Sequence[tuple[Edit, float]]) -> Tensor:
    """A parameter after these edits of it, each with its weight. `original` stays as it is."""
    value = original
    for edit, weight in sorted(edits, key=lambda pair: (pair[0].kind != "whole", pair[0].kind != "rows")):
        parts = {name: tensor.to(original.device) for name, tensor in edit.tensors.items()}
        if edit.kind == "whole":
            value = parts["values"].to(original.dtype)
        elif edit.kind == "rows":
            value = value.index_copy(0, parts["indices"], parts["values"].to(original.dtype))
        elif edit.kind == "offset":
            value = value + weight * parts["values"]
        else:  # in the parameter's dtype, since a stack of experts may be too large for a second copy in fp32
            left, right = (weight * parts["left"]).to(value.dtype), parts["right"].to(value.dtype)
            with torch.autocast(original.device.type, enabled=False):
                value = (left.mT @ right).view(value.shape).add_(value)
    return value.to(original.dtype)
