"""Reads an adapter's files into memory. None is ever mapped: overwriting a mapped file would kill the process."""

import io
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch


def read_whole(file: Path) -> bytes:
    """The contents of one state of `file`, and never a blend of two."""
    with file.open("rb") as stream:
        before, contents, after = os.fstat(stream.fileno()), stream.read(), os.fstat(stream.fileno())
    if (before.st_mtime_ns, before.st_size) != (after.st_mtime_ns, after.st_size):
        raise OSError(f"{file} was written to while it was read. Try again once it is complete.")
    return contents


def parse_weights(file: Path, contents: bytes) -> Any:
    """What `file` holds, given its `contents`. A pickle may hold only tensors and plain containers."""
    if file.suffix == ".safetensors":
        return safetensors.torch.load(contents)
    return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True, mmap=False)
