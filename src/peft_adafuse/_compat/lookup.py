"""Looks for upstream names that a release may have moved, renamed or removed."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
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
    used = _names_used_by(found) if mentions else set()
    return next((f"`{name}` in {shown}" for name in mentions if name not in used), None)


def _names_used_by(found: Any) -> set[str]:
    """Another library may have wrapped a method, as gptqmodel does. The original is then in the wrapper's closure."""
    names: set[str] = set()
    seen, left = set(), [*vars(found).values()] if isinstance(found, type) else [inspect.unwrap(found)]
    while left:
        if isinstance(item := left.pop(), CodeType):
            names.update(item.co_names)
            left += item.co_consts
        elif inspect.isfunction(item) and item not in seen:
            seen.add(item)
            left += [item.__code__, inspect.unwrap(item), *_held_by(item)]
    return names


def _held_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents
