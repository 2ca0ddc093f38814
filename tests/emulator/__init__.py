"""Runs the CUDA sources on the CPU, through their real launchers, so that their logic is tested without a GPU.

It says nothing about speed or about races between blocks. As blocks run one after another, it does show that a block
of `sgmm_linear` finishes when the blocks that it waits for haven't started.
"""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

ENTRY = """
#include "{source}"
static Args arguments;
extern "C" bool emulate(const Args* args, u32 x, u32 y, u32 z) {{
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
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-w"]
        command += ["-march=native", "-U_FORTIFY_SOURCE", f"-I{Path(__file__).parent}"]
        command += [f"-D{name}={value}" for name, value in {**dict(kernel.macros), "PATIENCE": 2}.items()]
        entry = ENTRY.format(source=sources / f"{kernel.source}.cu", function=kernel.function)
        subprocess.run([*command, "-xc++", "-", "-o", f"{folder}/kernel.so"], input=entry, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    library.emulate.restype = ctypes.c_bool
    return library
