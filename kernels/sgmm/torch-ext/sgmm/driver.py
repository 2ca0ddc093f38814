"""Loads and launches kernels through the CUDA driver."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import libraries
from .compiler import Macros, compile_kernel, supported_capabilities
from .libraries import KernelError, cuda, result

_OVERLAP = ctypes.pointer(
    libraries.LaunchAttribute(id=libraries.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value=1)
)


class Limits(NamedTuple):
    """What a GPU offers a launch."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that one block can have; a multiprocessor has 1 KiB more, and each of its blocks uses 1 KiB."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One specialisation of `csrc/<source>.cu`."""

    source: str
    function: str
    threads: int
    shared_bytes: int
    macros: Macros

    @classmethod
    @functools.cache
    def of(cls, source: str, function: str, threads: int, shared_bytes: int, **macros: int | str) -> Kernel:
        macros |= {"THREADS": threads, "SHARED_BYTES": shared_bytes}
        pairs = tuple((key, value if isinstance(value, str) else int(value)) for key, value in macros.items())
        return cls(source, function, threads, shared_bytes, pairs)


def check_device(device: torch.device) -> None:
    """Raise a `KernelError` that says why, if the kernels can't run on `device`."""
    if device.type != "cuda" or torch.version.hip:
        raise KernelError(f"the kernels need an NVIDIA GPU, and this is {'ROCm' if torch.version.hip else device.type}")
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        raise KernelError("the kernels need compute capability 8.0, and this GPU has {}.{}".format(*capability))
    if capability not in supported_capabilities():
        raise KernelError("this NVRTC can't compile for compute capability {}.{}".format(*capability))
    cuda()


@functools.cache
def limits(device: torch.device) -> Limits:
    card: Any = torch.cuda.get_device_properties(device)
    return Limits((card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin)


def launch(
    kernel: Kernel, grid: tuple[int, int, int], args: ctypes.Structure, device: torch.device, chained: bool = False
) -> None:
    config = libraries.LaunchConfig(*grid, kernel.threads, 1, 1, kernel.shared_bytes)
    config.hStream = torch._C._cuda_getCurrentRawStream(device.index)  # `current_stream` takes as long as a launch
    if chained and limits(device).capability >= (9, 0):
        config.attrs, config.numAttrs = _OVERLAP, 1
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(args))
    driver = cuda()
    # The tensors' device need not be the thread's current one, and a new thread has none.
    driver.cuCtxPushCurrent_v2(_primary_context(device))
    try:
        driver.cuLaunchKernelEx(config, _function(kernel, device), parameters, None)
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.c_void_p())


@functools.cache
def _function(kernel: Kernel, device: torch.device) -> int:
    driver, cubin = cuda(), compile_kernel(kernel.source, kernel.macros, limits(device).capability)
    module = result(ctypes.c_void_p, driver.cuModuleLoadData, cubin)
    function = result(ctypes.c_void_p, driver.cuModuleGetFunction, module, kernel.function.encode())
    driver.cuFuncSetAttribute(function, libraries.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes)
    return function


@functools.cache
def _primary_context(device: torch.device) -> int:
    handle = result(ctypes.c_int, cuda().cuDeviceGet, device.index)
    return result(ctypes.c_void_p, cuda().cuDevicePrimaryCtxRetain, handle)
