"""Lets one writer at a time change a folder, and clears up after those that were stopped. Readers never wait."""

import logging
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from peft.utils import CONFIG_NAME

from .switching import SCRATCH, is_incomplete, settle

logger = logging.getLogger(__name__)
_ATTEMPTS = 100
_holders: set[tuple[int, int, Path]] = set()
"""The process, the thread and the folder of each lock that is held."""


@contextmanager
def locked(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Keep other threads and processes from saving to `folder`, once those that are at it have finished.

    Hold it from before reading what you will update until after the save, which takes it again. The folder need not
    exist, and is left only if it gets files.
    """
    folder = Path(os.path.realpath(folder))
    if (holder := (os.getpid(), threading.get_ident(), folder)) in _holders:
        yield
        return
    with ExitStack() as stack:
        try:
            stack.enter_context(_holding(folder, "lock", wait=False))
        except Timeout:
            logger.warning("Waiting for another save to %s.", folder)
            stack.enter_context(_holding(folder, "lock"))
        stack.callback(_holders.discard, holder)
        _holders.add(holder)
        _clear_up(folder)
        yield


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """An empty folder on the file system of `folder`. A lock of its own tells that its writer is alive."""
    name = f"writing-{uuid.uuid4().hex}"
    with _holding(folder, f"{name}.lock"):
        scratch = folder / SCRATCH / name
        try:
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def finish_stopped_save(folder: Path) -> None:
    """For a reader. A named adapter is saved through the folder above it."""
    for place in () if os.path.exists(folder / CONFIG_NAME) else (folder, folder.parent):
        if is_incomplete(place):
            with suppress(OSError), _holding(place, "lock", wait=False):  # the folder may be read-only, or in use
                _clear_up(place)


def _clear_up(folder: Path) -> None:
    settle(folder)
    for name in {entry.stem for entry in (folder / SCRATCH).glob("writing-*")}:
        with suppress(OSError), _holding(folder, f"{name}.lock", wait=False):
            shutil.rmtree(folder / SCRATCH / name)


@contextmanager
def _holding(folder: Path, name: str, wait: bool = True) -> Iterator[None]:
    """Hold the lock `name`. Its file goes afterwards, and so do the folders that were made for it."""
    file = folder / SCRATCH / name
    made = [*file.parents[: len(SCRATCH.parts)], *(path for path in (folder, *folder.parents) if not path.exists())]
    lock = FileLock(file, blocking=wait)
    with ExitStack() as stack:
        for path in reversed(made):
            stack.callback(_if_possible, path.rmdir)
        stack.callback(lock.release)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                lock.acquire()
                break
            except (FileNotFoundError, FileExistsError):  # the last holder may just have removed the empty folders
                if not attempts_left:
                    raise
        stack.callback(_if_possible, file.unlink)  # while it is held: filelock gives up a file that has lost its name
        yield


def _if_possible(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()
