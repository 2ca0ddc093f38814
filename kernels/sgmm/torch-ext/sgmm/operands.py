"""What the launchers share: the description of a layer, and checks on tensors before their addresses are used."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

TYPE_NAMES = {torch.bfloat16: "Bf16", torch.float16: "F16", torch.float32: "float"}
COUNTERS = 4096


class Layer(Protocol):
    """A linear layer and its experts. The kernels read these tensors where they lie."""

    @property
    def weight(self) -> Tensor | None:
        """`[out, in]`."""

    @property
    def bias(self) -> Tensor | None: ...

    @property
    def a(self) -> Tensor | None:
        """`[experts, rank, in]`, in fp32 or 16 bits; `None` for a layer without experts."""

    @property
    def b(self) -> Tensor | None:
        """`[experts, rank, out]`."""

    @property
    def ranks(self) -> Tensor | None:
        """int32 `[experts]`: how much of each expert is not padding; `None` for all of it."""

    @property
    def scale(self) -> float: ...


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


def is_bf16(tensor: Tensor) -> bool:
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"The kernels take bf16 or fp16; got {tensor.dtype}.")
    return tensor.dtype == torch.bfloat16


def aligned(tensors: Iterable[Tensor | None]) -> bool:
    """Whether every row of these tensors can be read eight values at a time."""
    return all(t is None or (t.shape[-1] % 8 == 0 and t.data_ptr() % 16 == 0) for t in tensors)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def structure(pointers: str, ints: str = "", floats: str = "", first: Sequence[tuple[str, Any]] = ()) -> Any:
    """The twin of a C struct whose members come in this order."""
    kinds = ((pointers, ctypes.c_void_p), (ints, ctypes.c_int), (floats, ctypes.c_float))
    fields = [*first, *((name, kind) for names, kind in kinds for name in names.split())]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})
