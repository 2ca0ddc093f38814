"""Runs the CUDA sources on the CPU, through their real launchers, so that their logic is tested without a GPU.

It says nothing about speed or about races between blocks. As blocks run one after another, it does show that a block
of `sgmm_linear` finishes when the blocks that it waits for haven't started.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "emulator"
ENTRY = """
#include "{source}"
static Args arguments;
extern "C" __attribute__((visibility("default"))) bool emulate(const Args* args, u32 x, u32 y, u32 z) {{
  arguments = *args;
  return emulator::run_grid([] {{ {function}(arguments); }}, {{x, y, z}});
}}
"""


def install(package, monkeypatch):
    """Make `package` launch on the CPU, as a GPU of two multiprocessors."""
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")

    def launch(kernel, grid, args, device, chained=False):
        assert _library(kernel, package.compiler.SOURCES).emulate(ctypes.byref(args), *grid), "the block deadlocked"

    monkeypatch.setattr(package.driver, "limits", lambda device: package.driver.Limits((9, 0), 2, 232448))
    monkeypatch.setattr(package.driver, "launch", launch)


@functools.cache
def _library(kernel, sources):
    """Builds are kept on disk, by a hash of all that goes into them."""
    command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-w"]
    command += ["-march=native", "-U_FORTIFY_SOURCE", f"-I{HERE}"]
    command += ["-nostdinc++", "-fno-exceptions", "-fvisibility=hidden", "-nodefaultlibs", "-pipe"]  # 40% less time
    command += [f"-D{name}={value}" for name, value in {**dict(kernel.macros), "PATIENCE": 2}.items()]
    files = [
        Path(__file__),
        *sorted(HERE.glob("*.cuh")),
        *sorted(sources.glob("*.cuh")),
        sources / f"{kernel.source}.cu",
    ]
    key = hashlib.sha256(repr((platform.node(), command, [file.read_text() for file in files])).encode()).hexdigest()
    if not (built := BUILDS / f"{key}.so").exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        entry, draft = ENTRY.format(source=files[-1], function=kernel.function), built.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-xc++", "-", "-o", draft], input=entry, text=True, check=True)
        draft.replace(built)
    library = ctypes.CDLL(str(built))
    library.emulate.restype = ctypes.c_bool
    return library
