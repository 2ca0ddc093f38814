"""Loads and launches kernels through the CUDA driver, which `cuda.bindings` of PyTorch's CUDA wheels exposes."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .compiler import KernelError, Macros, checked, compile_kernel


class Limits(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that one block can have; a multiprocessor has 1 KiB more, and each of its blocks uses 1 KiB."""


@dataclass(frozen=True)
class Kernel:
    """One specialisation of `csrc/<source>.cu`."""

    source: str
    function: str
    threads: int
    shared_bytes: int
    macros: Macros

    @classmethod
    def of(cls, source: str, function: str, threads: int, shared_bytes: int, **macros: int | str) -> "Kernel":
        macros |= {"THREADS": threads, "SHARED_BYTES": shared_bytes}
        pairs = tuple((key, value if isinstance(value, str) else int(value)) for key, value in macros.items())
        return cls(source, function, threads, shared_bytes, pairs)


def check_device(device: torch.device) -> None:
    """Raise a `KernelError` that says why, if the kernels can't run on `device`."""
    if device.type != "cuda" or torch.version.hip:
        raise KernelError(f"the kernels need an NVIDIA GPU, and this is {'ROCm' if torch.version.hip else device.type}")
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        raise KernelError("the kernels need compute capability 8.0, and this GPU has {}.{}".format(*capability))
    try:
        from cuda.bindings import nvrtc

        supported = checked(nvrtc.nvrtcGetSupportedArchs())
    except Exception as error:  # the bindings load NVRTC lazily, and raise errors of their own
        hint = "" if sys.platform == "linux" else f", which PyTorch's wheels don't bring on {sys.platform}"
        raise KernelError(f"the kernels need `cuda-bindings` and NVRTC{hint} ({error})") from error
    if capability[0] * 10 + capability[1] not in supported:
        raise KernelError("this NVRTC can't compile for compute capability {}.{}".format(*capability))


@functools.cache
def limits(device: torch.device) -> Limits:
    card: Any = torch.cuda.get_device_properties(device)
    return Limits((card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin)


def launch(
    kernel: Kernel, grid: tuple[int, int, int], args: ctypes.Structure, device: torch.device, chained: bool = False
) -> None:
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = kernel.shared_bytes
    config.hStream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
    if chained and limits(device).capability >= (9, 0):
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(args))
    with _in_context(device):
        checked(driver.cuLaunchKernelEx(config, _function(kernel, device), ctypes.addressof(parameters), 0))


@functools.cache
def _function(kernel: Kernel, device: torch.device) -> Any:
    from cuda.bindings import driver

    module = checked(driver.cuModuleLoadData(compile_kernel(kernel.source, kernel.macros, limits(device).capability)))
    function = checked(driver.cuModuleGetFunction(module, kernel.function.encode()))
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, attribute, kernel.shared_bytes))
    return function


@functools.cache
def _primary_context(device: torch.device) -> Any:
    from cuda.bindings import driver

    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))


@contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    """The tensors' device need not be the thread's current one, and a new thread has none."""
    from cuda.bindings import driver

    checked(driver.cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
