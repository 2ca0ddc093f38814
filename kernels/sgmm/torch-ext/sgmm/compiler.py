"""Compiles a kernel with NVRTC, which needs no GPU, and keeps the result on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, Union

from .libraries import KernelError, nvrtc, result

SOURCES = Path(__file__).parent / "csrc"
Macros = tuple[tuple[str, Union[int, str]], ...]


def nvrtc_version() -> tuple[int, int]:
    nvrtc().nvrtcVersion(major := ctypes.c_int(), minor := ctypes.c_int())
    return major.value, minor.value


def supported_capabilities() -> list[tuple[int, int]]:
    architectures = (ctypes.c_int * result(ctypes.c_int, nvrtc().nvrtcGetNumSupportedArchs))()
    nvrtc().nvrtcGetSupportedArchs(architectures)
    return [divmod(architecture, 10) for architecture in architectures]


def compile_kernel(name: str, macros: Macros, capability: tuple[int, int]) -> bytes:
    """The machine code of `csrc/<name>.cu`."""
    target = "sm_{}{}".format(*capability) + "a" * name.endswith("_hopper")  # with the instructions of that card alone
    options = ["-std=c++17", f"-arch={target}", *(f"-D{key}={value}" for key, value in macros)]
    key = hashlib.sha256(repr((name, options, _sources(), nvrtc_version())).encode()).hexdigest()
    path = cache_folder() / f"{name}-{key[:32]}.cubin"
    if (cubin := _read(path)) is None:
        cubin = _run_nvrtc(name, options)
        _write(path, cubin)
    return cubin


def cache_folder() -> Path:
    if folder := os.environ.get("ADAFUSE_KERNEL_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "peft-adafuse" / "kernels"


@functools.cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.iterdir())}


def _run_nvrtc(name: str, options: list[str]) -> bytes:
    library = nvrtc()
    headers = {file.encode(): text for file, text in _sources().items() if file.endswith(".cuh")}
    program, source = ctypes.c_void_p(), _sources()[f"{name}.cu"]
    library.nvrtcCreateProgram(program, source, name.encode(), len(headers), _array(headers.values()), _array(headers))
    try:
        library.nvrtcCompileProgram(program, len(options), _array([option.encode() for option in options]))
        return _output(program, library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN)
    except KernelError as error:
        log = _output(program, library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog)[:-1].decode()
        raise KernelError(f"NVRTC can't compile {name}.cu with {' '.join(options)}:\n{log or error}") from error
    finally:
        library.nvrtcDestroyProgram(program)


def _array(strings: Collection[bytes]) -> Any:
    return (ctypes.c_char_p * len(strings))(*strings)


def _output(program: ctypes.c_void_p, get_size: Any, get_bytes: Any) -> bytes:
    get_size(program, size := ctypes.c_size_t())
    get_bytes(program, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw


def _read(path: Path) -> bytes | None:
    """An entry starts with its SHA-256, so a damaged one is compiled again instead of being run."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    return None


def _write(path: Path, cubin: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
    except OSError as error:
        warnings.warn(
            f"Can't keep compiled kernels in {path.parent} ({error.strerror}), so each process compiles them again. "
            "Set ADAFUSE_KERNEL_CACHE to a folder that can be written.",
            stacklevel=1,
        )
