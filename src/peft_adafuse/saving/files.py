"""Reads an adapter's files into memory. None is ever mapped: overwriting a mapped file would kill the process."""

import io
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

held: ContextVar[dict[Path, bytes] | None] = ContextVar("held", default=None)
"""The files of the save that is being loaded. The disk may have a newer one by now."""
_ATTEMPTS = 100  # an attempt fails only if a save lands while a few files are opened


def read_whole(file: Path) -> bytes:
    """The contents of one state of `file`, and never a blend of two."""
    if (contents := (held.get() or {}).get(file)) is not None:
        return contents
    with file.open("rb") as stream:
        return _read(file, stream)


def read_together(files: Sequence[Path]) -> dict[Path, bytes]:
    """Those of `files` that exist, as they all were at one moment. Put first a file that every save replaces."""
    for _ in range(_ATTEMPTS):
        with ExitStack() as stack:
            streams: dict[Path, BinaryIO] = {}
            for file in files:
                with suppress(FileNotFoundError):
                    streams[file] = stack.enter_context(file.open("rb"))
            if all(_is_still(file, streams.get(file)) for file in reversed(files)):
                return {file: _read(file, stream) for file, stream in streams.items()}
    raise OSError(f"The files in {files[0].parent} keep being replaced. Try again once they are in place.")


def parse_weights(file: Path, contents: bytes) -> Any:
    """What `file` holds, given its `contents`. A pickle may hold only tensors and plain containers."""
    if file.suffix == ".safetensors":
        return safetensors.torch.load(contents)
    return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True, mmap=False)


def _is_still(file: Path, stream: BinaryIO | None) -> bool:
    try:
        return os.path.samestat(file.stat(), os.fstat(stream.fileno())) if stream else not file.exists()
    except FileNotFoundError:
        return False


def _read(file: Path, stream: BinaryIO) -> bytes:
    before, contents, after = os.fstat(stream.fileno()), stream.read(), os.fstat(stream.fileno())
    if (before.st_mtime_ns, before.st_size) != (after.st_mtime_ns, after.st_size):
        raise OSError(f"{file} was written to while it was read. Try again once it is complete.")
    return contents
