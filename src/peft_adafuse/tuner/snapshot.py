"""Undoes a failed attempt to add an adapter."""

from collections import OrderedDict
from typing import Any

from torch import nn

from .state import optional_state


class Snapshot:
    """A model's structure: its modules, hooks, attributes and which weights train. It holds no copy of any tensor."""

    def __init__(self, model: nn.Module) -> None:
        state = optional_state(model)
        owners = [*model.modules(), *([state] if state else [])]
        values = [value for owner in owners for value in (vars(owner), *vars(owner).values())]
        self._containers: list[tuple[Any, Any]] = [
            (value, value.copy()) for value in values if type(value) in (dict, OrderedDict, list, set)
        ]
        self._trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]

    def restore(self) -> None:
        for container, contents in self._containers:
            if _identities(container) == _identities(contents):
                continue  # another thread may be using it
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for parameter, trainable in self._trainable:
            parameter.requires_grad = trainable


def _identities(container: Any) -> list[int]:
    return [id(item) for item in (*container, *(container.values() if isinstance(container, dict) else ()))]
