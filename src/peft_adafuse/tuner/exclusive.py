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
        self._wanting: list[int] = []  # the threads that wait to write
        self._pausers: list[int] = []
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
                self._wait_until_alone(me)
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

    @property
    def is_wanted(self) -> bool:
        """Whether a thread waits to write."""
        return bool(self._wanting)

    @contextmanager
    def hold_after_writers(self) -> Iterator[None]:
        """For a reader that comes back at once, and so would never leave a waiting writer its turn."""
        with self._changed:
            self._changed.wait_for(lambda: not self._wanting)
        with self.hold(exclusive=False):
            yield

    @contextmanager
    def in_place_of(self, paused: int | None) -> Iterator[None]:
        """Take over what the thread `paused` holds. This thread can then write, and others still wait for both."""
        me = threading.get_ident()
        with self._changed:
            held = [reader for reader in self._readers if reader == paused]
            self._readers = [me if reader == paused else reader for reader in self._readers]
            self._pausers.append(me)
        try:
            yield
        finally:
            with self._changed:
                self._pausers.remove(me)
                for reader in held:
                    self._readers[self._readers.index(me)] = reader

    def refuse_in_pause(self) -> None:
        """For a call that may have to wait for a pool's slots."""
        if threading.get_ident() in self._pausers:
            raise RuntimeError(
                "This call could wait for ever for slots that paused requests hold. End the pause first."
            )

    @contextmanager
    def as_deputy(self) -> Iterator[None]:
        """For a thread that does the writer's work while the writer waits for it. Its passes don't wait in turn."""
        self._deputies.add(me := threading.get_ident())
        try:
            yield
        finally:
            self._deputies.remove(me)

    def _wait_until_alone(self, me: int) -> None:
        if me in self._readers and any(other in self._readers for other in self._wanting):
            raise RuntimeError(
                "Two threads that are using the model each need it to themselves. Run one after the other."
            )
        self._wanting.append(me)
        try:
            self._changed.wait_for(lambda: self.writer in (None, me) and set(self._readers) <= {me})
        finally:
            self._wanting.remove(me)
            self._changed.notify_all()

    def wait_for_writer(self) -> None:
        me = threading.get_ident()
        if self.writer == me and self.rewritten:
            raise RuntimeError(
                'The model was called during its own "merge_inplace" decoding, as `guidance_scale` does, while its '
                'weights hold another token\'s experts. Use `adafuse_strategy="gather"`.'
            )
        with self._changed:
            self._changed.wait_for(lambda: self.writer in (None, me) or me in self._deputies)
