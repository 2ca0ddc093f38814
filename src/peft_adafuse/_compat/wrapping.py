"""Wraps an upstream method, for the places where PEFT and Transformers offer no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_ORIGINAL = "_adafuse_original"

Wrapper = Callable[["PendingCall"], Any]


def wrap_method(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Make a call of `owner.name` run `wrapper(call)`. Only `patches.patch` calls this."""
    found = inspect.getattr_static(owner, name)
    function = found.__func__ if isinstance(found, classmethod) else found
    original = getattr(function, _ORIGINAL, function)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(PendingCall(original, args, kwargs))

    setattr(wrapped, _ORIGINAL, original)
    setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)


class PendingCall:
    """A call that hasn't been made yet. `call["name"]` is an argument, however it was passed."""

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    @functools.cached_property
    def _bound(self) -> inspect.BoundArguments:
        return inspect.signature(self.function).bind(*self.args, **self.kwargs)

    def __getitem__(self, name: str) -> Any:
        """The argument, or its default; `None` for a keyword that is neither given nor declared."""
        given = {**self._bound.kwargs, **self._bound.arguments}
        declared = self._bound.signature.parameters.get(name)
        return given.get(name, declared and declared.default)

    def __call__(self, **changed: Any) -> Any:
        if not changed:
            return self.function(*self.args, **self.kwargs)
        self._bound.arguments.update(changed)
        return self.function(*self._bound.args, **self._bound.kwargs)
