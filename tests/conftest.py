import contextlib
import gc
import os
import types

import emulator
import pytest
import tasks
import torch

from peft_adafuse.engine import graphs
from peft_adafuse.engine.engine import Engine
from peft_adafuse.ops import loader

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # ahead of `-m`
def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    for item in items:
        if "gpu" in item.keywords and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        starts_slowly = "[emulated" in item.name or {"on_two_ranks", "publish"} & set(item.fixturenames)
        if starts_slowly and "slow" not in item.keywords:  # g++ builds its kernels, or other processes import PyTorch
            item.add_marker(pytest.mark.slow(oldest=True))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all the libraries' objects


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def task_loras(tmp_path_factory):
    """A folder for each of `tasks.NAMES`."""
    return tasks.train_loras(tmp_path_factory)


@pytest.fixture
def steps(monkeypatch):
    """Every step that an engine has run."""
    seen, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, step, **options: seen.append(step) or run(self, step, **options))
    return seen


@pytest.fixture
def sgmm():
    """The kernel package."""
    return loader.load_package()


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, sgmm, monkeypatch):
    """Where the CUDA kernels run: on the GPU, or in the emulator on CPU tensors."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    emulator.install(sgmm, monkeypatch)
    monkeypatch.setattr(loader, "may_have_kernels", lambda device: True)
    monkeypatch.setattr(loader, "kernels_for", lambda device: sgmm)
    pretend_graphs(monkeypatch)
    return torch.device("cpu")


@pytest.fixture(params=["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    """Where steps are captured: on the GPU, or on the CPU with PyTorch's operations and no real graph."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    pretend_graphs(monkeypatch)
    return torch.device("cpu")


def pretend_graphs(monkeypatch):
    """Take the graph's path on the CPU, where a replay just runs the step again."""
    monkeypatch.setattr(graphs, "available", lambda device: True)
    monkeypatch.setattr(graphs, "capture", lambda work, device, sibling: types.SimpleNamespace(replay=work))
    monkeypatch.setattr(graphs, "capture_stream", contextlib.nullcontext)
