"""What the launchers share: the description of a layer, and checks on tensors before their addresses are used."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

TYPE_NAMES = {torch.bfloat16: "Bf16", torch.float16: "F16", torch.float32: "float"}
GATES = {None: 0, "silu": 1, "gelu_tanh": 2}
MAX_LAYERS = 4
COUNTERS = 4096
GROUP = 64


class Quantized(Protocol):
    """A bank of signed codes, as csrc/quantized.cuh lays them out. `sgmm_merge` can't read it."""

    @property
    def codes(self) -> Tensor:
        """int8 `[experts, rank, features]`, or at 4 bits uint8 with half as many columns, rounded up."""

    @property
    def scales(self) -> Tensor:
        """bf16 `[experts, rank, groups]`."""

    @property
    def bits(self) -> int: ...

    @property
    def shape(self) -> torch.Size:
        """`[experts, rank, features]`."""


class Layer(Protocol):
    """A linear layer and its experts. The kernels read these tensors where they lie."""

    @property
    def weight(self) -> Tensor | None:
        """`[out, in]`."""

    @property
    def bias(self) -> Tensor | None: ...

    @property
    def a(self) -> Tensor | Quantized | None:
        """`[experts, rank, in]`, in fp32 or 16 bits; `None` for a layer without experts."""

    @property
    def b(self) -> Tensor | Quantized | None:
        """`[experts, rank, out]`."""

    @property
    def ranks(self) -> Tensor | None:
        """int32 `[experts]`: how much of each expert is not padding; `None` for all of it."""

    @property
    def scale(self) -> float: ...

    @property
    def b_first(self) -> int:
        """Where its columns start in `b`, `gains` and `biases`, if it is one part of a joined layer."""

    @property
    def gains(self) -> Tensor | None:
        """fp32 `[experts, out]`: `W x` is multiplied by 1 plus the weighted sum of the chosen experts' rows."""

    @property
    def biases(self) -> Tensor | None:
        """fp32 `[experts, out]`: the weighted sum of the chosen experts' rows is added."""


def new_counters(device: torch.device) -> Tensor:
    """The memory through which a launch's blocks meet. Launches on one stream can share it, and leave it zero."""
    return torch.zeros(COUNTERS, dtype=torch.int32, device=device)


def address(tensor: Tensor | None, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> int | None:
    """The address of a contiguous tensor of `shape` on the device of `like`, and by default of its dtype."""
    if tensor is None:
        return None
    wanted = (tuple(shape), dtype or like.dtype, like.device)
    if (tensor.shape, tensor.dtype, tensor.device) != wanted or not tensor.is_contiguous():
        found = (tuple(tensor.shape), tensor.dtype, tensor.device, tensor.stride())
        raise ValueError(f"Expected a contiguous tensor {wanted}; got {found}.")
    return tensor.data_ptr()


def row_address(matrix: Tensor, like: Tensor) -> int:
    """The address of a matrix whose rows may lie apart, with the rows, the dtype and the device of `like`."""
    (rows, columns), wanted = matrix.shape, (like.shape[0], like.dtype, like.device)
    if (rows, matrix.dtype, matrix.device) != wanted or (columns > 1 and matrix.stride(1) != 1):
        raise ValueError(f"Expected a contiguous row for each of {wanted}; got {matrix.shape, matrix.dtype}.")
    return matrix.data_ptr()


def bank_addresses(
    bank: Tensor | Quantized | None, like: Tensor, shape: Sequence[int], first: Tensor | Quantized | None
) -> tuple[int | None, int | None]:
    """The addresses of a bank's values and scales. It must be stored as the launch's `first` bank is."""
    if bank is None:
        return None, None
    if isinstance(bank, Tensor) and isinstance(first, Tensor):
        return address(bank, like, shape, first.dtype), None
    if isinstance(bank, Tensor) or isinstance(first, Tensor) or first is None or bank.bits != first.bits:
        raise ValueError("The banks of one launch must all be stored alike.")
    *rows, features = shape
    codes = address(bank.codes, like, [*rows, ceil_div(features * bank.bits, 8)], first.codes.dtype)
    return codes, address(bank.scales, like, [*rows, ceil_div(features, GROUP)], torch.bfloat16)


def vector_addresses(layer: Layer, outputs: int, like: Tensor) -> list[int | None]:
    """The addresses of a layer's `gains` and `biases`. It also checks that `b` has the layer's columns."""
    experts, _, features = (0, 0, outputs) if layer.b is None else layer.b.shape
    if layer.b is not None and (layer.b_first % 8 or not 0 <= layer.b_first <= features - outputs):
        raise ValueError(f"Expected a contiguous B with {outputs} columns from {layer.b_first}; it has {features}.")
    return [address(vectors, like, [experts, features], torch.float32) for vectors in (layer.gains, layer.biases)]


def has_vectors(layers: Iterable[Layer]) -> bool:
    return any(layer.gains is not None or layer.biases is not None for layer in layers)


def is_bf16(tensor: Tensor) -> bool:
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"The kernels take bf16 or fp16; got {tensor.dtype}.")
    return tensor.dtype == torch.bfloat16


def aligned(tensors: Iterable[Tensor | Quantized | None]) -> bool:
    """Whether every row of these tensors can be read eight values at a time."""
    for tensor in tensors:
        if tensor is not None:
            data = tensor if isinstance(tensor, Tensor) else tensor.codes
            if tensor.shape[-1] % 8 or data.data_ptr() % 16:
                return False
            if not data.is_contiguous() and any(stride % 8 for stride in data.stride()[:-1]):
                return False
    return True


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def structure(
    pointers: str, ints: str = "", floats: str = "", first: Sequence[Any] = (), last: Sequence[Any] = ()
) -> Any:
    """The twin of a C struct whose members come in this order."""
    kinds = ((pointers, ctypes.c_void_p), (ints, ctypes.c_int), (floats, ctypes.c_float))
    fields = [*first, *((name, kind) for names, kind in kinds for name in names.split()), *last]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})
