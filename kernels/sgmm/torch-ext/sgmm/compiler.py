"""Compiles a kernel with NVRTC, which needs no GPU, and keeps the result on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).parent / "csrc"
Macros = tuple[tuple[str, int | str], ...]


class KernelError(RuntimeError):
    """A kernel can't be compiled, loaded or launched here."""


def checked(result: tuple[Any, ...]) -> Any:
    """Unwrap the `(status, value)` that every call of `cuda.bindings` returns."""
    if int(result[0]):
        raise KernelError(f"CUDA reported {result[0]!r}")
    return result[1] if len(result) > 1 else None


def compile_kernel(name: str, macros: Macros, capability: tuple[int, int]) -> bytes:
    """The machine code of `csrc/<name>.cu`."""
    from cuda.bindings import nvrtc

    options = ["-std=c++17", "-arch=sm_{}{}".format(*capability), *(f"-D{key}={value}" for key, value in macros)]
    key = hashlib.sha256(repr((name, options, _sources(), nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()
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
    from cuda.bindings import nvrtc

    headers = {file.encode(): text for file, text in _sources().items() if file.endswith(".cuh")}
    source = _sources()[f"{name}.cu"]
    program = checked(nvrtc.nvrtcCreateProgram(source, name.encode(), len(headers), [*headers.values()], [*headers]))
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]):
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise KernelError(f"NVRTC can't compile {name}.cu with {' '.join(options)}:\n{log[:-1].decode()}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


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
