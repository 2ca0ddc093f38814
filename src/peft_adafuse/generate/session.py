"""A captured decoding step, with the memory that it reads and writes. One call uses it at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import graph
from .cache import SlotCache, capacity_for
from .fused import FusedStep
from .gather import Gather
from .generic import GenericStep
from .graph import Graph


class Session:
    """
    Attributes:
        graph: The last one captured, or a retired one whose memory pool the next will take over.
        captured: Whether `graph` is this session's step, as its cache now lies.
    """

    def __init__(self, engine: Gather, step: FusedStep | GenericStep, like: Any, retired: Graph | None) -> None:
        self.engine, self.step = engine, step
        self.cache = SlotCache(like)
        self.tokens = torch.zeros(len(self.cache.mask), dtype=torch.long, device=engine.device)
        self.positions = torch.zeros_like(self.tokens)
        self.graph, self.captured = retired, False
        self._logits = torch.empty(0)

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + self.engine.held_bytes

    def reserve(self, slots: int) -> None:
        """Make room for `slots` tokens. Growing moves the cache, so the step has to be captured again."""
        if slots > self.cache.capacity:
            self.captured, self._logits = False, torch.empty(0)
            with lasting_tensors():
                self.cache.grow(capacity_for(slots))

    def rehearse(self) -> Tensor:
        """Run the step without a graph and without moving on, and return its logits."""
        self.engine.before_step()
        with lasting_tensors(), graph.capture_stream(self.engine.device):
            return self._run()

    def capture(self) -> None:
        """Call `rehearse` first: compiling and setting up libraries can't be captured."""

        def advance() -> None:
            self._logits = self._run()
            self.cache.length.add_(1)
            self.positions.add_(1)

        with lasting_tensors(), graph.capture_stream(self.engine.device):
            self.graph = graph.capture(advance, self.engine.device, self.graph)
        self.captured = True

    def advance(self) -> Tensor:
        """Read `tokens`, and return the logits, in a buffer that the next step overwrites."""
        assert self.captured and self.graph is not None
        self.engine.before_step()
        self.graph.replay()
        return self._logits

    def _run(self) -> Tensor:
        # Autocast keeps its casts of weights; a graph that used one would not see the weights change.
        kind = self.engine.device.type
        torch.clear_autocast_cache()
        with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False), self.engine.stepping():
            return self.step(self.engine, self.cache, self.tokens, self.positions)


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """Tensors made under a caller's `inference_mode` could not be written by later calls outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield
