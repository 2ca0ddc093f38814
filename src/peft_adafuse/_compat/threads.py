"""Per-thread attributes that survive `torch.compile`."""

import threading
from typing import Any, Self


class _Values:
    """A plain object: compiled code can't write to a `SimpleNamespace`."""


class _Local(threading.local):
    def __init__(self, owner: Any) -> None:
        self.values = _Values()
        owner.__init__(self.values)


class PerThread:
    """A base class like `threading.local`: `__init__` gives each thread its own attributes. A copy starts afresh.

    At a graph break, torch 2.13 silently loses what compiled code wrote to a subclass of `threading.local` itself.
    """

    _local: _Local

    def __new__(cls) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_local", _Local(cls))
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local.values, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._local.values, name, value)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()
