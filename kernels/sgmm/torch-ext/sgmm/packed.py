"""Quantized base weights as csrc/packed.cuh reads them, and the launcher of csrc/unpack.cu."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from . import driver
from .operands import TYPE_NAMES, ceil_div, is_bf16, structure

FORMATS = {"nf4": 1, "fp4": 1, "fp8": 2, "int4": 3}
UNPACKED_ROWS = 8

Addresses = structure("codes scales values scale_values outer_scales scale_offset", "first_row stored_rows")
_Args = structure("y", "rows", first=[("w", Addresses)])


class Packed(Protocol):
    """A weight `[out, in]` as its library stores it. `in` is a multiple of 64.

    | `format` | `codes` | `scales` | A weight is |
    |---|---|---|---|
    | `nf4`, `fp4` | Row by row, two in a byte, high half first | One for each `group[1]` codes | `values[code] * scale` |
    | `fp8` | E4M3, `[out, in]` | One for each block of `group`, row by row | `code * scale` |
    | `int4` | `[out / 8, in / 128, 32, 4]` of int32, as PyTorch's `_weight_int4pack_mm` takes them; both sizes may be padded | bf16 `[in / group[1], out, 2]` | `(code - 8) * scale + zero` |
    """  # noqa: E501

    @property
    def format(self) -> str: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def codes(self) -> Tensor: ...

    @property
    def scales(self) -> Tensor: ...

    @property
    def group(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""

    @property
    def values(self) -> Tensor | None:
        """fp32 `[16]`, the same for every weight of a format."""

    @property
    def nested(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """If the scales are bytes: the 256 values of those, a factor for each 256 scales, and an offset; all fp32."""

    @property
    def first_row(self) -> int:
        """Where it starts in `codes` and `scales`, if it is one part of a joined layer."""

    def __len__(self) -> int: ...


class Packing(NamedTuple):
    """What the compiler needs to know of a `Packed`."""

    format: str
    group: tuple[int, int]
    stored_inputs: int
    scale: str = "float"
    nested: bool = False

    @property
    def bits(self) -> int:
        return 8 if self.format == "fp8" else 4

    @property
    def scale_columns(self) -> int:
        """The columns for which a stage holds one scale."""
        return 64 if self.table_bytes else math.gcd(self.group[1], 128)

    @property
    def padding(self) -> int:
        """Bytes after each row of a stage's codes."""
        return {"fp8": 64, "int4": 0}.get(self.format, 32)

    @property
    def table_bytes(self) -> int:
        return 256 * (32 + 2) * 4 if self.format in ("nf4", "fp4") else 0

    def macros(self) -> dict[str, Any]:
        sizes = {"GROUP_ROWS": self.group[0], "GROUP_COLUMNS": self.group[1], "STORED_IN": self.stored_inputs}
        staging = {"SCALE_COLUMNS": self.scale_columns, "PADDING": self.padding}
        return {"FORMAT": FORMATS[self.format], "SCALE": self.scale, "NESTED": self.nested, **sizes, **staging}


def packing_of(weight: Tensor | Packed | None) -> Packing | None:
    if weight is None or isinstance(weight, Tensor):
        return None
    stored_inputs = 128 * weight.codes.shape[1] if weight.format == "int4" else weight.shape[1]
    scale = TYPE_NAMES.get(weight.scales.dtype, "float")
    return Packing(weight.format, weight.group, stored_inputs, scale, weight.nested is not None)


def addresses(weight: Packed, x: Tensor) -> Any:
    """The `Addresses` of a weight that is to multiply `x`. It raises unless the kernels stay within its tensors."""
    packing, (rows, inputs) = packing_of(weight), weight.shape
    assert packing is not None
    int4, (group_rows, group_columns) = weight.format == "int4", weight.group
    stored_rows = weight.codes.nbytes * 8 // packing.bits // packing.stored_inputs
    if inputs != x.shape[-1] or inputs > packing.stored_inputs or not 0 <= weight.first_row <= stored_rows - rows:
        raise ValueError(f"Expected codes for {rows} x {x.shape[-1]}; got {stored_rows} x {inputs}.")
    if inputs % 64 or group_columns % (32 if int4 else 64) or weight.codes.data_ptr() % 16:
        raise ValueError(f"Expected aligned codes in strips of 64; got {inputs} columns in groups of {group_columns}.")
    if int4 and (weight.first_row % 8 or not is_bf16(x)):
        raise ValueError("Expected INT4 weights to start at a multiple of 8 rows, and to multiply bf16.")

    def checked(tensor: Tensor, count: int, *dtypes: torch.dtype) -> int:
        if (
            tensor.numel() != count
            or tensor.dtype not in dtypes
            or tensor.device != x.device
            or not tensor.is_contiguous()
        ):
            found = (tuple(tensor.shape), tensor.dtype, tensor.device)
            raise ValueError(f"Expected a contiguous tensor of {count} values in {dtypes} on {x.device}; got {found}.")
        return tensor.data_ptr()

    found = Addresses(first_row=weight.first_row, stored_rows=stored_rows)
    found.codes = checked(weight.codes, weight.codes.numel(), weight.codes.dtype)
    if not packing.table_bytes:
        count = ceil_div(stored_rows, group_rows) * ceil_div(packing.stored_inputs, group_columns)
        found.scales = checked(weight.scales, count * (1 + int4), *([torch.bfloat16] if int4 else TYPE_NAMES))
        return found
    assert weight.values is not None
    count = ceil_div(stored_rows * inputs, group_columns)
    found.values = checked(weight.values, 16, torch.float32)
    found.scales = checked(weight.scales, count, torch.uint8 if weight.nested else torch.float32)
    if weight.nested:
        parts = zip(weight.nested, (256, ceil_div(count, 256), 1))
        found.scale_values, found.outer_scales, found.scale_offset = (checked(*part, torch.float32) for part in parts)
    return found


def unpack(weight: Packed, x: Tensor) -> Tensor:
    """The values of a weight that is to multiply `x`, in the dtype of `x`."""
    packing, (rows, inputs) = packing_of(weight), weight.shape
    assert packing is not None
    y, threads = x.new_empty(rows, inputs), min(128, 32 * ceil_div(inputs, 256))
    macros = {"IS_BF16": is_bf16(x), "IN": inputs, "ROWS": UNPACKED_ROWS, **packing.macros()}
    kernel = driver.Kernel.of("unpack", "unpack_weight", threads, 0, **macros)
    grid = (ceil_div(rows, UNPACKED_ROWS), ceil_div(inputs, 8 * threads), 1)
    driver.launch(kernel, grid, _Args(addresses(weight, x), y.data_ptr(), rows), x.device)
    return y
