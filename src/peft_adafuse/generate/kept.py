"""What a model keeps between `generate` calls: a few idle sessions, and what earlier captures showed."""

import threading
import warnings
from collections import deque
from collections.abc import Hashable

import torch

from .graph import Graph
from .session import Session

MAX_SESSIONS = 4
MAX_MEMORY_SHARE = 1 / 8
"""Of the GPU's memory, for all of a model's idle sessions together."""


class SessionPool:
    """
    Attributes:
        verified: The steps that have matched the stock step.
        failures: Why a step can't be captured, so that it isn't tried on every call.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._idle: list[tuple[Hashable, Session]] = []
        self._retired: deque[Graph | None] = deque(maxlen=MAX_SESSIONS)
        self._memory: int | None = None
        self._warned: set[str] = set()
        self.verified: set[Hashable] = set()
        self.failures: dict[Hashable, str] = {}

    def follow(self, memory: int) -> None:
        """Drop everything if the model's tensors have moved."""
        with self._lock:
            if memory != self._memory:
                self.release()
                self._memory, self.verified, self.failures = memory, set(), {}

    def take(self, key: Hashable) -> Session | None:
        with self._lock:
            index = next((i for i, (other, _) in enumerate(self._idle) if other == key), None)
            return None if index is None else self._idle.pop(index)[1]

    def keep(self, key: Hashable, session: Session) -> None:
        """Keep the most recently used sessions that fit the limits."""
        budget = memory_budget(session.engine.device)
        with self._lock:
            self._idle.insert(0 if session.nbytes > budget else len(self._idle), (key, session))
            while len(self._idle) > MAX_SESSIONS or sum(idle.nbytes for _, idle in self._idle) > budget:
                self._retired.append(self._idle.pop(0)[1].graph)

    def take_retired(self) -> Graph | None:
        with self._lock:
            return self._retired.pop() if self._retired else None

    def release(self) -> bool:
        """Whether there was anything to free."""
        with self._lock:
            idle, self._idle = self._idle, []
            self._retired.clear()
            return bool(idle)

    def warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warn_of_slow_path(reason)


def warn_of_slow_path(reason: str) -> None:
    warnings.warn(f"AdaFuse decodes on a slower path, because {reason}", stacklevel=1)


def memory_budget(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory * MAX_MEMORY_SHARE
