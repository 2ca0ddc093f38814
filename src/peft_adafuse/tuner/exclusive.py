"""Keeps other calls away from a model that one call is changing, as `"merge_inplace"` does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WeightGuard:
    """Many `generate` calls may read the weights, or one may write them.

    Attributes:
        writer: The thread that holds the model exclusively.
        rewritten: Whether the weights differ from the base model's right now.
        switches: Counts the rewrites, so that a plain forward pass can tell that one overlapped it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: list[int] = []
        self._deputies: set[int] = set()
        self.writer: int | None = None
        self.rewritten = False
        self.switches = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightGuard, ()

    @contextmanager
    def hold(self, exclusive: bool) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self.wait_for_writer()
            if exclusive:
                self._changed.wait_for(lambda: self.writer in (None, me) and set(self._readers) <= {me})
                outer, self.writer = self.writer, me
            self._readers.append(me)
        try:
            yield
        finally:
            with self._changed:
                self._readers.remove(me)
                if exclusive:
                    self.writer = outer
                self._changed.notify_all()

    @contextmanager
    def as_deputy(self) -> Iterator[None]:
        """For a thread that does the writer's work while the writer waits for it. Its passes don't wait in turn."""
        self._deputies.add(me := threading.get_ident())
        try:
            yield
        finally:
            self._deputies.remove(me)

    def wait_for_writer(self) -> None:
        me = threading.get_ident()
        if self.writer == me and self.rewritten:
            raise RuntimeError(
                'The model was called during its own "merge_inplace" decoding, as `guidance_scale` does, while its '
                'weights hold another token\'s experts. Use `adafuse_strategy="gather"`.'
            )
        with self._changed:
            self._changed.wait_for(lambda: self.writer in (None, me) or me in self._deputies)
