"""Patches a module that is slow to import, without importing it."""

import copy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(module: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as `module` has been imported, which may be now."""
    if module in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(module, action))


class _Watcher:
    """Lets the finders after it find the module, and adds the action to its loader."""

    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self.module, self.action = module, action

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.module:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            stock, spec.loader = spec.loader, copy.copy(spec.loader)  # a loader may serve other modules too

            def execute(module: ModuleType) -> None:
                module.__loader__ = spec.loader = stock
                stock.exec_module(module)
                self.action()

            spec.loader.exec_module = execute
        return spec
