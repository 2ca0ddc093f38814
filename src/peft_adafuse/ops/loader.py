"""Finds the SGMM kernel package, always through the `kernels` library."""

import atexit
import functools
import inspect
import os
import shutil
import tempfile
import threading
from pathlib import Path
from types import ModuleType

import torch

from . import build

OVERRIDE_KEY = "peft-adafuse/sgmm"
_lock = threading.Lock()


def load_package() -> ModuleType:
    """A `LOCAL_KERNELS` override, else the Hub repo in `ADAFUSE_KERNEL_REPO`, else the copy that came with us.

    No repo is trusted by default: whoever claimed its name could run code on users' machines.
    """
    override, repo = _settings()
    try:
        with _lock:
            return _load(override, repo)
    except Exception as error:
        if not override and not repo:
            raise
        raise RuntimeError(f"{origin()} names a kernel that can't be loaded: {error}") from error


def origin() -> str:
    override, repo = _settings()
    if override:
        return f"LOCAL_KERNELS={OVERRIDE_KEY}={override}"
    return f"ADAFUSE_KERNEL_REPO={repo}" if repo else "the copy in this package"


def _settings() -> tuple[str | None, str | None]:
    overrides = dict(entry.partition("=")[::2] for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
    return overrides.get(OVERRIDE_KEY), os.environ.get("ADAFUSE_KERNEL_REPO")


def may_have_kernels(device: torch.device) -> bool:
    return device.type != "cpu"


@functools.cache
def kernels_for(device: torch.device) -> ModuleType | str:
    """The package, or the reason why its kernels can't run on `device`."""
    try:
        package = load_package()
        package.check_device(device)
    except Exception as error:  # `kernels` and the Hub client raise many types
        return f"{error}"
    return package


@functools.cache
def _load(override: str | None, repo: str | None) -> ModuleType:
    import kernels

    if override:
        folder = Path(override)
    elif repo:
        folder = _download(repo)
    else:
        temporary = tempfile.mkdtemp(prefix="peft-adafuse-")
        atexit.register(_remove, temporary, os.getpid())
        folder = build.build(Path(temporary))
    return kernels.get_local_kernel(folder)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits the exit handlers
        shutil.rmtree(folder, ignore_errors=True)


def _download(source: str) -> Path:
    import kernels

    repo, _, revision = source.partition("@")
    install = functools.partial(kernels.install_kernel, repo, revision=revision or f"v{build.VERSION}")
    if "trust_remote_code" in inspect.signature(kernels.install_kernel).parameters:  # from kernels 0.17 on
        install = functools.partial(install, trust_remote_code=[repo])
    try:
        return install(local_files_only=True)  # asking the Hub first would fail, slowly, whenever it is down
    except Exception:
        return install()
