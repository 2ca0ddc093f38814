"""Looks for upstream names that a release may have moved, renamed or removed."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any


class _StandIn:
    """Takes the place of a missing class or function."""


def stand_in(refuse: Callable[[], None]) -> type:
    """A class that calls `refuse`, which must raise, when it is called."""
    return type("Missing", (_StandIn,), {"__new__": lambda *args, **kwargs: refuse()})


def find(target: str) -> Any:
    """What `"module:Class.attribute"` names, or `None`."""
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return None
    return None if isinstance(found, type) and issubclass(found, _StandIn) else found


def lacking(target: str, arguments: list[str], mentions: list[str]) -> str | None:
    """Words for what is missing: `target`, one of its `arguments`, or a name that its code `mentions`."""
    shown = f"`{target.replace(':', '.')}`"
    if (found := find(target)) is None:
        return shown
    for name in arguments:
        if name not in inspect.signature(found).parameters:
            return f"the argument `{name}` of {shown}"
    used = set(_names_used_by(found)) if mentions else set()
    return next((f"`{name}` in {shown}" for name in mentions if name not in used), None)


def _names_used_by(found: Any) -> Iterator[str]:
    if isinstance(found, type):
        for member in vars(found).values():
            if inspect.isfunction(member):
                yield from _names_used_by(member)
    elif isinstance(found, CodeType):
        yield from found.co_names
        for constant in found.co_consts:
            if isinstance(constant, CodeType):
                yield from _names_used_by(constant)
    elif (code := getattr(inspect.unwrap(found), "__code__", None)) is not None:
        yield from _names_used_by(code)
