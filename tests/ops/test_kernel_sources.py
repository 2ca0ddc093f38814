"""Where the kernel package comes from: a Hub repo, its cache, an override, or the bundled copy."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import mock_hub
import pytest
import torch
from packaging.version import Version

from peft_adafuse.ops import build, loader

BEFORE_0_18 = Version(version("kernels")) < Version("0.18")


def files_of(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def marked_build(folder, mark):
    """A build of the real sources and one more line, to tell where a package came from."""
    for name, content in files_of(build.SOURCE).items():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / name).write_bytes(content + f"MARK = {mark!r}\n".encode() * (name == "__init__.py"))
    with mock.patch.object(build, "SOURCE", folder / "source"):
        build.build(folder / "repo")
    return folder / "repo"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with mock_hub.serve(tmp_path_factory.mktemp("home")) as hub:
        hub.run(load, {})  # importing other libraries may ask the Hub for their own kernels
        yield hub


@pytest.fixture
def publish(hub, tmp_path):
    hub.down = False
    hub.requests.clear()
    return lambda repo, branch, mark: hub.commit(repo, branch, files_of(marked_build(tmp_path / mark, mark)))


def load(environment):
    """As a new process would: the package's mark, and its CUDA sources. `kernels` picks the build by torch's."""
    loader._load.cache_clear()
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(torch.version, "cuda", torch.version.cuda or "13.0"),
        # With telemetry off, `kernels` before 0.18 sends an illegal header. Only the mock Hub hears it.
        mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", not BEFORE_0_18),
    ):
        for name in ("LOCAL_KERNELS", "ADAFUSE_KERNEL_REPO"):
            os.environ.pop(name, None)
        os.environ.update(environment)
        try:
            package = loader.load_package()
        except Exception as error:
            return f"failed: {error}"
    assert files_of(Path(package.__file__).parent / "csrc") == files_of(build.SOURCE / "csrc")
    assert callable(package.sgmm_linear)
    return getattr(package, "MARK", "bundled")


@pytest.mark.slow
def test_the_bundled_copy_is_the_default_and_asks_no_hub(hub, publish):
    publish("peft-adafuse/sgmm", f"v{build.VERSION}", "unclaimed")
    assert hub.run(load, {}) == "bundled"
    assert hub.requests == []


def test_a_named_repo_by_version_branch_and_commit(hub, publish):
    publish("org/sgmm", f"v{build.VERSION}", "released")
    commit = publish("org/sgmm", "next", "first")
    publish("org/sgmm", "next", "second")
    for source, mark in {"org/sgmm": "released", "org/sgmm@next": "second", f"org/sgmm@{commit}": "first"}.items():
        assert hub.run(load, {"ADAFUSE_KERNEL_REPO": source}) == mark


@pytest.mark.slow
@pytest.mark.parametrize(("repo", "pin"), [("org/cached", ""), ("org/cached-branch", f"@v{build.VERSION}")])
def test_the_cache_serves_while_the_hub_is_down(hub, publish, repo, pin):
    publish(repo, f"v{build.VERSION}", "cached")
    assert hub.run(load, {"ADAFUSE_KERNEL_REPO": repo + pin}) == "cached"
    hub.down = True
    hub.requests.clear()
    assert hub.run(load, {"ADAFUSE_KERNEL_REPO": repo + pin}) == "cached"
    assert hub.requests == []


def test_an_override_comes_first(hub, publish, tmp_path):
    override = f"other/kernel=/nowhere:peft-adafuse/sgmm={marked_build(tmp_path, 'local')}"
    assert hub.run(load, {"LOCAL_KERNELS": override, "ADAFUSE_KERNEL_REPO": "org/sgmm"}) == "local"
    assert hub.run(load, {"LOCAL_KERNELS": "other/kernel=/nowhere"}) == "bundled"
    assert hub.requests == []


def test_a_named_source_that_fails_is_not_replaced(hub, publish, tmp_path):
    assert hub.run(load, {"ADAFUSE_KERNEL_REPO": "org/absent"}).startswith("failed: ADAFUSE_KERNEL_REPO=org/absent")
    assert hub.run(load, {"LOCAL_KERNELS": f"peft-adafuse/sgmm={tmp_path}/absent"}).startswith("failed: LOCAL_KERNELS")


@pytest.mark.skipif(BEFORE_0_18, reason="`kernels` checks digests from 0.18 on")
def test_an_edited_download_is_refused(hub, publish, tmp_path):
    files = files_of(marked_build(tmp_path, "edited"))
    files["build/torch-cuda/__init__.py"] += b"MARK = 'tampered'\n"
    hub.commit("org/edited", f"v{build.VERSION}", files)
    assert re.match(r"(?s)failed.*__init__\.py", hub.run(load, {"ADAFUSE_KERNEL_REPO": "org/edited"}))


@pytest.mark.slow
def test_one_command_makes_a_folder_that_loads_from_a_hub(hub, publish, tmp_path):
    subprocess.run([sys.executable, "-m", "peft_adafuse.ops.build", tmp_path], check=True, capture_output=True)
    hub.commit("org/built", f"v{build.VERSION}", files_of(tmp_path))
    assert hub.run(load, {"ADAFUSE_KERNEL_REPO": "org/built"}) == "bundled"
    assert any(path.startswith("/kernels/org/built/resolve/") for path in hub.requests)
