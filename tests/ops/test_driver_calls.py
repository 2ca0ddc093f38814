"""What the kernel package hands the CUDA driver through `ctypes`, as read by C code compiled against `cuda.h`."""

import ctypes
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DEVICE = torch.device("cuda", 3)


class Arguments(ctypes.Structure):
    """A kernel's one parameter."""

    _fields_ = (("value", ctypes.c_int),)


@pytest.fixture
def stand_in(sgmm, tmp_path, monkeypatch):
    headers = [path for root in sys.path for path in Path(root).glob("nvidia/*/include/cuda.h")]
    headers += Path("/usr/local").glob("cuda*/include/cuda.h")
    if not headers:
        pytest.skip("needs cuda.h, which PyTorch's CUDA wheels bring")
    source, path = Path(__file__).with_name("driver_stand_in.c"), tmp_path / "driver.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-I", headers[0].parent, source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    with monkeypatch.context() as patch:
        patch.setattr(sgmm.libraries, "_open", lambda name, what: library)
        sgmm.libraries.cuda.__wrapped__()
    monkeypatch.setattr(sgmm.driver, "cuda", lambda: library)
    for name in ("_function", "_primary_context"):
        monkeypatch.setattr(sgmm.driver, name, functools.cache(getattr(sgmm.driver, name).__wrapped__))
    monkeypatch.setattr(sgmm.driver, "compile_kernel", lambda *arguments: b"\x7f\0past a zero")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0x500000000, raising=False)
    return library


def launch(sgmm, monkeypatch, capability=(9, 0), grid=(2, 3, 4), chained=False):
    monkeypatch.setattr(sgmm.driver, "limits", lambda device: sgmm.driver.Limits(capability, 132, 232448))
    sgmm.driver.launch(sgmm.driver.Kernel.of("source", "entry", 128, 70000), grid, Arguments(42), DEVICE, chained)


def calls(library):
    return (ctypes.c_char * 4096).in_dll(library, "calls").value.decode().splitlines()


def test_the_structures_have_the_headers_sizes(sgmm, stand_in):
    config, attribute = sgmm.libraries.LaunchConfig, sgmm.libraries.LaunchAttribute
    ours = [ctypes.sizeof(config), ctypes.sizeof(attribute), ctypes.alignment(attribute)]
    assert ours == list((ctypes.c_int * 3).in_dll(stand_in, "sizes"))


@pytest.mark.parametrize(
    ("capability", "chained", "overlap"), [((9, 0), True, 1), ((9, 0), False, 0), ((8, 9), True, 0)]
)
def test_a_kernel_is_loaded_once_and_launched_in_its_context(sgmm, stand_in, monkeypatch, capability, chained, overlap):
    for _ in range(2):
        launch(sgmm, monkeypatch, capability, chained=chained)
    push = "push 0xc00000003"
    load = ["load past a zero", "find entry in 0xa00000000", "allow 0xf00000000 70000 bytes"]
    run = f"launch 0xf00000000 grid 2 3 4 block 128 1 1 shared 70000 stream 0x500000000 overlap {overlap} argument 42"
    assert calls(stand_in) == [push, *load, run, "pop", push, run, "pop"]


def test_a_refused_launch_names_the_error_and_leaves_the_context(sgmm, stand_in, monkeypatch):
    with pytest.raises(sgmm.KernelError, match="cuLaunchKernelEx reported CUDA_ERROR_INVALID_VALUE"):
        launch(sgmm, monkeypatch, grid=(0, 1, 1))
    assert calls(stand_in)[-1] == "pop"


def test_a_missing_nvrtc_is_named(sgmm, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.raises(sgmm.KernelError, match=r"need NVRTC.*libnvrtc\.so\.99"):
        sgmm.libraries.nvrtc.__wrapped__()


def test_a_source_that_doesnt_compile_gives_the_compilers_log(sgmm):
    try:
        assert (9, 0) in sgmm.compiler.supported_capabilities()
    except sgmm.KernelError as error:
        pytest.skip(str(error))
    with pytest.raises(sgmm.KernelError, match=r"(?s)can't compile route\.cu.*is undefined"):
        sgmm.compiler.compile_kernel("route", (), (9, 0))
