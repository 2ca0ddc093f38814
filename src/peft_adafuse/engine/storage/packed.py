"""Quantized weights, described for the kernels from the tensors that each library keeps. Nothing is copied.

Layers are known by their exact class, since a subclass may compute something else, and no library is imported.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.generation import replaced_forward

STRIP = 64
"""The kernels unpack this many columns at a time."""
WHOLE = 1 << 30
"""The size of a group that spans its dimension."""
_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False)
class Packed:
    """The kernel package's `Packed`, which explains the fields. `weight[a:b]` is some of its rows."""

    format: str
    shape: tuple[int, int]
    codes: Tensor
    scales: Tensor
    group: tuple[int, int]
    values: Tensor | None = None
    nested: tuple[Tensor, Tensor, Tensor] | None = None
    first_row: int = 0

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "Packed":
        start, stop, _ = rows.indices(len(self))
        return replace(self, shape=(stop - start, self.shape[1]), first_row=self.first_row + start)

    def takes(self, dtype: torch.dtype) -> bool:
        """Whether the kernels multiply it by inputs of `dtype`."""
        return dtype == torch.bfloat16 or (dtype == torch.float16 and self.format != "int4")


def packed_weight(module: nn.Module) -> Packed | None:
    """`None` unless the kernels can read the weight of `module` as it is."""
    read = _READERS.get(_name(module))
    if read is None or replaced_forward(module) is not None or (found := read(module)) is None:
        return None
    readable = found.shape[1] % STRIP == 0 and found.codes.is_contiguous() and found.codes.data_ptr() % 16 == 0
    return found if readable and found.scales.is_contiguous() else None


def _name(value: Any) -> tuple[str, str]:
    return type(value).__module__.partition(".")[0], type(value).__name__


def _bitsandbytes(module: Any) -> Packed | None:
    state, shape = getattr(module.weight, "quant_state", None), (module.out_features, module.in_features)
    if state is None or getattr(state, "packing_format_for_cpu", False) or state.blocksize % STRIP:
        return None
    codes = module.weight.data.view(-1).view(torch.uint8)  # whatever `bnb_4bit_quant_storage` calls them
    if 2 * len(codes) != math.prod(shape) or (state.nested and state.state2.blocksize != 256):
        return None
    nested = (state.state2.code, state.state2.absmax, state.offset) if state.nested else None
    floats = (state.code, *(nested or [state.absmax]))
    if any(part.dtype != torch.float32 or part.device != codes.device for part in floats):
        return None
    return Packed(state.quant_type, shape, codes, state.absmax, (1, state.blocksize), state.code, nested)


def _fp8(weight: Tensor, scales: Tensor, group: tuple[int, int]) -> Packed | None:
    rows, columns = weight.shape
    if weight.dtype != torch.float8_e4m3fn or scales.dtype not in _SCALE_TYPES or group[1] % STRIP:
        return None
    if scales.numel() != math.ceil(rows / group[0]) * math.ceil(columns / group[1]):
        return None
    return Packed("fp8", (rows, columns), weight.data, scales.data, group)


def _fine_grained(module: Any) -> Packed | None:
    rows, columns = module.block_size or (WHOLE, WHOLE)
    return _fp8(module.weight, module.weight_scale_inv, (rows, columns))


def _compressed(module: Any) -> Packed | None:
    return _fp8(module.weight, module.weight_scale, (1 if module.weight_scale.numel() > 1 else WHOLE, WHOLE))


def _torchao(module: Any) -> Packed | None:
    weight = module.weight
    if _name(weight) != ("torchao", "Int4TilePackedTo4dTensor") or torch.version.hip:
        return None
    if getattr(weight, "act_pre_scale", None) is not None or weight.qdata.shape[2:] != (32, 4):
        return None
    return Packed("int4", tuple(weight.shape), weight.qdata, weight.scale_and_zero, (1, weight.block_size[-1]))


_READERS: dict[tuple[str, str], Callable[[Any], Packed | None]] = {
    **{("bitsandbytes", name): _bitsandbytes for name in ("Linear4bit", "LinearNF4", "LinearFP4")},
    ("transformers", "FP8Linear"): _fine_grained,
    ("transformers", "CompressedTensorsFP8Linear"): _compressed,
    ("torch", "Linear"): _torchao,
}
