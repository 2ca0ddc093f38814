"""The CUDA driver and NVRTC, through `ctypes`: a Hub kernel may import only PyTorch and the standard library."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

import torch


class KernelError(RuntimeError):
    """A kernel can't be compiled, loaded or launched here."""


CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class LaunchAttribute(ctypes.Structure):
    """`CUlaunchAttribute`. Its value is a union of 64 bytes, of which we set only a leading `int`."""

    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_int), ("rest", c_int), ("tail", ctypes.c_uint64 * 7))


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        *((name, c_uint) for name in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ")),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", POINTER(LaunchAttribute)),
        ("numAttrs", c_uint),
    )


# The parameters of each function that we call. All return a status.
DRIVER_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernelEx": (POINTER(LaunchConfig), c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}
NVRTC_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "nvrtcVersion": (POINTER(c_int), POINTER(c_int)),
    "nvrtcGetNumSupportedArchs": (POINTER(c_int),),
    "nvrtcGetSupportedArchs": (POINTER(c_int),),
    "nvrtcCreateProgram": (POINTER(c_void_p), c_char_p, c_char_p, c_int, POINTER(c_char_p), POINTER(c_char_p)),
    "nvrtcCompileProgram": (c_void_p, c_int, POINTER(c_char_p)),
    "nvrtcGetProgramLogSize": (c_void_p, POINTER(c_size_t)),
    "nvrtcGetProgramLog": (c_void_p, c_char_p),
    "nvrtcGetCUBINSize": (c_void_p, POINTER(c_size_t)),
    "nvrtcGetCUBIN": (c_void_p, c_char_p),
    "nvrtcDestroyProgram": (POINTER(c_void_p),),
}


@functools.cache
def cuda() -> ctypes.CDLL:
    """The driver, initialised. Each of `DRIVER_FUNCTIONS` raises a `KernelError` when it fails."""

    def check(status: int, function: Any, arguments: Any) -> None:
        if status:
            name = c_char_p()
            library.cuGetErrorName(status, ctypes.byref(name))
            raise KernelError(f"{function.__name__} reported {name.value.decode() if name.value else status}")

    library = _open("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1", "the CUDA driver")
    _declare(library, DRIVER_FUNCTIONS, check)
    library.cuInit(0)
    return library


@functools.cache
def nvrtc() -> ctypes.CDLL:
    """The NVRTC of PyTorch's CUDA release. Each of `NVRTC_FUNCTIONS` raises a `KernelError` when it fails."""

    def check(status: int, function: Any, arguments: Any) -> None:
        if status:
            raise KernelError(f"{function.__name__} reported {library.nvrtcGetErrorString(status).decode()}")

    # Beside a PyTorch without CUDA, kernels can still be compiled by whichever release is installed.
    majors = [torch.version.cuda.partition(".")[0]] if torch.version.cuda else ["13", "12"]
    if path := _nvrtc_of_a_wheel(majors):
        # NVRTC opens this by its bare name, and CUDA 13's doesn't look in its own folder.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            _open(str(builtins), "NVRTC")
    name = f"nvrtc64_{majors[0]}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{majors[0]}"
    library = _open(str(path or name), "NVRTC, which PyTorch's CUDA wheels bring")
    library.nvrtcGetErrorString.restype = c_char_p
    _declare(library, NVRTC_FUNCTIONS, check)
    return library


def result(kind: Any, function: Any, *arguments: Any) -> Any:
    """Call a function that writes a `kind` through its first parameter, and return that value."""
    function(value := kind(), *arguments)
    return value.value


def _nvrtc_of_a_wheel(majors: list[str]) -> Path | None:
    """NVIDIA's wheels install into `nvidia/cuda_nvrtc` up to CUDA 12, and into `nvidia/cu<major>` after it."""
    paths = (
        Path(root, "nvidia", folder, "lib", f"libnvrtc.so.{major}")
        for major in majors
        for root in sys.path
        for folder in (f"cu{major}", "cuda_nvrtc")
    )
    return next(filter(Path.is_file, paths), None)


def _open(name: str, what: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise KernelError(f"the kernels need {what} ({error})") from error


def _declare(library: ctypes.CDLL, functions: dict[str, tuple[Any, ...]], check: Any) -> None:
    for name, parameters in functions.items():
        function = getattr(library, name)
        function.argtypes, function.errcheck = parameters, check
