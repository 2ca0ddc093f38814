"""Captures steps in CUDA graphs without disturbing other threads."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat.torch import Graph, capture

_one_at_a_time = threading.RLock()


class CaptureError(RuntimeError):
    """A step ran, and its results are good, but it can't be captured. The cause says why."""


class Graphs:
    """One capture for each key. They run one at a time, so all share one memory pool.

    Attributes:
        last: The latest graph, or one of an earlier owner. PyTorch frees a pool only when memory runs out, so the next
            capture takes over this one's.
    """

    def __init__(self, device: torch.device, last: Graph | None) -> None:
        self._device, self.last = device, last
        self._graphs: dict[Hashable, Graph] = {}

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """Do `work` once. It must read and write only tensors that stay where they are."""
        if (graph := self._graphs.get(key)) is not None:
            return graph.replay()
        with lasting_tensors(), capture_stream(self._device):
            work()  # compiling, and a library's setting up for this stream, can't be captured
            try:
                self._graphs[key] = self.last = capture(work, self._device, self.last)
            except Exception as error:
                self.last = None  # a failed capture may leave its pool unusable
                raise CaptureError from error

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._graphs.pop(key, None)

    def clear(self) -> None:
        """For when those tensors have moved."""
        self._graphs.clear()


def available(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """Tensors made under a caller's `inference_mode` could not be written by later calls outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def uncached_autocast(device: torch.device) -> Iterator[None]:
    """Autocast keeps its casts of weights. A graph that used one would not see the weights change."""
    torch.clear_autocast_cache()
    with torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False):
        yield


@contextmanager
def capture_stream(device: torch.device) -> Iterator[None]:
    """Switch to the stream that graphs are captured on."""
    with _one_at_a_time, torch.cuda.device(device):
        stream, callers = _streams(device)[0], torch.cuda.current_stream()
        stream.wait_stream(callers)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            callers.wait_stream(stream)


class Branch:
    """In a graph, the work inside this context runs beside the work after it, until `join`."""

    def __init__(self, device: torch.device, wanted: bool = True) -> None:
        self._exits, self._streams = ExitStack(), None
        if wanted and device.type == "cuda" and torch.cuda.current_stream(device) == _streams(device)[0]:
            self._streams = _streams(device)

    def __enter__(self) -> Self:
        if self._streams is not None:
            main, second = self._streams
            second.wait_stream(main)
            self._exits.enter_context(torch.cuda.stream(second))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def join(self) -> None:
        if self._streams is not None:
            self._streams[0].wait_stream(self._streams[1])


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
