"""What a model keeps between calls: a few idle engines with their graphs, and what earlier checks showed."""

import itertools
import threading
import warnings
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from .._compat.torch import Graph

MAX_IDLE = 4
MAX_MEMORY_SHARE = 1 / 8
"""Of the GPU's memory, for all of a model's idle engines together."""
HOST_BUDGET = 1 << 28
"""The same in bytes, for other devices."""


class Idler(Protocol):
    """An engine, or an executor with a cache of its own."""

    def vacate(self) -> bool:
        """Free its cache, if its graphs outlast that. Returns whether they do."""


_Kind = TypeVar("_Kind", bound=Idler)


class _Idle(NamedTuple):
    key: Hashable
    engine: Idler
    nbytes: int
    graph: Graph | None


class Kept:
    """A copy or a pickle of the model starts with an empty one.

    Attributes:
        findings: Layouts, passed checks and failed captures, so that no call has to repeat them.
        memory: Stands for the places of the tensors that the idle engines read.
        watch: The last inspection of the model.
        successors: What `generate` has learned from earlier answers, to guess from.
        trunk: The graphs that read messages for the turn router.
        training: The graphs of the fused training pass.
        sampled_by_turn: For some rows of the last call that was routed by turn, the tokens around the answer's start.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._idle: list[_Idle] = []
        self._retired: deque[Graph | None] = deque(maxlen=MAX_IDLE)
        self._warned: set[str] = set()
        self.findings: dict[Hashable, Any] = {}
        self.memory: int | None = None
        self.watch: object = None
        self.successors: object = None
        self.trunk: object = None
        self.training: object = None
        self.sampled_by_turn: list[Tensor | Sequence[int]] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Kept, ()

    def follow(self, memory: int) -> None:
        """Drop every engine, finding and graph of the turn router if the model's tensors have moved."""
        with self._lock:
            if memory != self.memory:
                self.memory, self._idle, self.findings, self.trunk, self.training = memory, [], {}, None, None

    def take(self, key: Hashable, kind: type[_Kind]) -> _Kind | None:
        """An idle engine, which is the caller's until it is kept again; or `None`."""
        with self._lock:
            for index, idle in enumerate(self._idle):
                if idle.key == key and isinstance(idle.engine, kind):
                    del self._idle[index]
                    return idle.engine
        return None

    def keep(self, key: Hashable, engine: Idler, nbytes: int, graph: Graph | None, device: torch.device) -> None:
        """Keep the most recently used engines that fit the limits. `graph` holds this one's memory pool."""
        if device.type == "cuda":  # the next user may be on another stream
            torch.cuda.current_stream(device).synchronize()
        budget = memory_budget(device)
        with self._lock:
            self._idle.insert(0 if nbytes > budget else len(self._idle), _Idle(key, engine, nbytes, graph))
            while len(self._idle) > MAX_IDLE or sum(idle.nbytes for idle in self._idle) > budget:
                self._retired.append(self._idle.pop(0).graph)

    def take_retired(self) -> Graph | None:
        """A graph that won't run again, whose memory pool a new engine can take over."""
        with self._lock:
            return self._retired.pop() if self._retired else None

    def release(self) -> bool:
        """Whether there was an engine or a training pass's graph to free."""
        with self._lock:
            held = bool(self._idle or self.training)
            self._idle, self.successors, self.trunk, self.training, self.watch = [], None, None, None, None
            self._retired.clear()
            return held

    def make_way_for_training(self) -> None:
        """Free what only decoding uses, but for the graphs of the last engine if they outlast its cache."""
        with self._lock:
            self._idle = [idle for idle in self._idle[-1:] if idle.engine.vacate()]
            self.successors = self.trunk = None
            self._retired.clear()

    def note_sampled(self, rows: Iterable[tuple[Tensor | Sequence[int], int]]) -> None:
        """Each row is a prompt with its answer, and the prompt's length."""
        self.sampled_by_turn = [row[max(0, at - 8) : at + 8] for row, at in itertools.islice(rows, 64) if len(row) > at]

    def warn_once(self, reason: str, does: str = "decodes") -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"AdaFuse {does} on a slower path, because {reason}", stacklevel=1)


def memory_budget(device: torch.device) -> float:
    if device.type != "cuda":
        return HOST_BUDGET
    return torch.cuda.get_device_properties(device).total_memory * MAX_MEMORY_SHARE
