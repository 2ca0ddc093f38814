"""Captures a step in a CUDA graph without disturbing other threads."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat.torch import Graph, capture

__all__ = ["DeviceConstants", "Graph", "available", "branch", "capture", "capture_stream"]

_one_at_a_time = threading.RLock()


def available(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def capture_stream(device: torch.device) -> Iterator[None]:
    """Switch to the stream that graphs are captured on. Run a step here once first: libraries set up per stream."""
    with _one_at_a_time, torch.cuda.device(device):
        stream, callers = _streams(device)[0], torch.cuda.current_stream()
        stream.wait_stream(callers)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            callers.wait_stream(stream)


def branch(device: torch.device) -> torch.cuda.Stream | None:
    """Inside `capture_stream`, a second stream, whose work a graph runs beside that of the first."""
    if device.type != "cuda":
        return None
    main, second = _streams(device)
    return second if torch.cuda.current_stream(device) == main else None


@functools.cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Of high priority: PyTorch deals out its ordinary streams in turn, to other threads too."""
    return [torch.cuda.Stream(device, priority=-1) for _ in range(2)]


class DeviceConstants(TorchFunctionMode):
    """Keeps on the device the small constants that a model sends there on every step, which a graph can't do.

    Falcon indexes with a list, Transformers 5.17 builds eager attention's mask with `torch.tensor(0.0)`, and PEFT's
    trainable tokens move a tensor of their indices. Constants are kept by value, so none can go stale.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[str, Tensor] = {}
        self._last_made: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(args) == 1 and (isinstance(args[0], int | float) or _is_int_list(args[0])):
            self._last_made = self._constant(args[0], **kwargs or {}).clone()
            return self._last_made
        if func is Tensor.to and args[0] is self._last_made and args[0].is_cpu and not kwargs:
            if len(args) == 2 and isinstance(args[1], torch.device):
                return self._constant(args[0].tolist(), dtype=args[0].dtype, device=args[1]).clone()
        elif func is Tensor.__getitem__ and isinstance(args[1], tuple):
            send: Callable[[Any], Any] = functools.partial(self._constant, device=args[0].device)
            args = (args[0], tuple(send(part) if _is_int_list(part) else part for part in args[1]))
        return func(*args, **kwargs or {})

    def _constant(self, data: Any, **options: Any) -> Tensor:
        if (key := repr((data, options))) not in self._known:
            self._known[key] = torch.tensor(data, **options)
        return self._known[key]


def _is_int_list(index: Any) -> bool:
    return isinstance(index, list) and bool(index) and all(type(item) is int for item in index)
