"""Reads an adapter's files into memory. None is ever mapped: overwriting a mapped file would kill the process."""

import io
from pathlib import Path
from typing import Any

import safetensors.torch
import torch


def parse_weights(file: Path, contents: bytes) -> Any:
    """What `file` holds, given its `contents`. A pickle may hold only tensors and plain containers."""
    if file.suffix == ".safetensors":
        return safetensors.torch.load(contents)
    return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True, mmap=False)
