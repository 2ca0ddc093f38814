"""Finds the fastest engine that gives a model's own answers."""

import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch

from ..ops import loader, reference
from ..tuner.state import State
from . import graphs
from .cache import PAGE_MULTIPLE, PagedCache
from .checking.check import check_engine
from .checking.fp8 import unrounded_inputs
from .engine import Engine, Executor, bucket, failure
from .executors.fused import FusedExecutor
from .executors.generic import GenericExecutor
from .executors.host import HostLinears
from .executors.linears import HALF_TYPES, SMALL_STEP, Linears
from .executors.repeatable import RepeatableLinears, why_not_together
from .families.description import Architecture
from .families.reader import describe
from .inspection import Inspection
from .layout import Layout, find_layout
from .storage.weights import why_no_capture
from .storage.widened import dtype_before_widening

_Found = TypeVar("_Found")


class Path(NamedTuple):
    """An executor, and the kernels or their PyTorch reference for it to call."""

    ops: ModuleType
    fused: bool = False


class Plan:
    """The ways to run one model as it is now. What they cost to find out is kept on the model.

    Args:
        strategy: With any but `"auto"`, kernels that should run and can't raise an error.
        repeatable: Whether a sequence's bits must not depend on the rest of its step.

    Attributes:
        key: Tells this state of the model from others, among its findings and idle engines.
        reasons: Why faster ways are missing.
    """

    def __init__(self, state: State, inspection: Inspection, strategy: str = "auto", repeatable: bool = False) -> None:
        self.state, self.adapter, self._strategy = state, state.active_adapter(), strategy
        self.device, self.key = state.model.device, (inspection.memory, inspection.settings)
        self.repeatable = repeatable
        kind = self.device.type
        self._narrow_dtype = self.finding("narrow dtype", functools.partial(dtype_before_widening, state.model))
        own = self._narrow_dtype or state.model.dtype
        self.dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else own
        self.reasons: list[str] = []
        self.ops = self._choose_ops()
        objection = self.finding("capture", functools.partial(why_no_capture, state.model))
        self.has_graphs = self.allows(
            objection if graphs.available(self.device) else f"CUDA graphs and kernels don't run on {kind}"
        )

    def allows(self, objection: str | None) -> bool:
        if objection:
            self.reasons.append(objection)
        return not objection

    def finding(self, subject: Hashable, find: Callable[[], _Found]) -> _Found:
        findings = self.state.kept.findings
        if (key := (self.key, subject)) not in findings:
            findings[key] = find()
        return findings[key]

    @functools.cached_property
    def layout(self) -> Layout | None:
        """`None` if the model can't be paged."""
        found = self.finding("layout", functools.partial(find_layout, self.state, self._description is not None))
        if isinstance(found, str):
            self.reasons.append(found)
            return None
        return found.narrowed(self.dtype) if self._narrow_dtype and self._description is not None else found

    @functools.cached_property
    def _description(self) -> Architecture | None:
        if self.ops is reference:
            return None
        found = self.finding("description", lambda: describe(self.state, self.ops, self.dtype))
        if isinstance(found, str):
            self.reasons.append(found)
            return None
        return found

    @property
    def all_ops(self) -> list[ModuleType]:
        """To try in order."""
        return [self.ops] if self.ops is reference or self._strategy != "auto" else [self.ops, reference]

    def path(self, rows: int) -> Path | None:
        """The fastest that agrees with the stock model when `rows` sequences decode; `None` if none does."""
        if (layout := self.layout) is None:
            return None
        paths = [] if layout.needs_fusing else [Path(ops) for ops in self.all_ops]
        other = next((layer.dtype for layer in layout.layers if layer.dtype != self.dtype), None)
        objection = None if other is None else f"its cache is in {other}, not {self.dtype}"
        if self._description is not None and self.allows(objection):
            paths.insert(0, Path(self.ops, fused=True))
        for path in paths:
            size = 1 if path.ops is reference else bucket(min(rows, SMALL_STEP + 1))  # each has kernels of its own
            check = functools.partial(self._check, path, layout, size)
            if self.passes((path, size, self.repeatable), "fused" if path.fused else "generic", check):
                return path
        return None

    def runs_apart(self, path: Path | None) -> bool:
        """Whether repeatable answers need steps of their own. That gives a reason and a warning."""
        if not self.repeatable:
            return False
        objection: str | None = "it doesn't run on the fused step"
        if path is not None and path.fused and self._description is not None:
            objection = why_not_together(self.state, self._description, self.ops)
        if objection:
            self.state.kept.warn_once(reason := f"{objection}, so repeatable requests run one at a time")
            self.allows(reason)
        return bool(objection)

    def passes(self, subject: Hashable, kind: str, check: Callable[[], None]) -> bool:
        """Run `check` unless its outcome is known. A failure gives a reason and a warning."""

        def outcome() -> str | None:
            try:
                with unrounded_inputs(self.state.model):
                    check()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if self._strategy != "auto" and isinstance(error, getattr(self.ops, "KernelError", ())):
                    raise
                self.state.kept.warn_once(reason := failure(kind, error))
                return reason
            return None

        return self.allows(self.finding(subject, outcome))

    def new_linears(self, ops: ModuleType) -> Linears:
        if self.repeatable and ops is not reference:
            return RepeatableLinears(self.state, self.adapter, ops)
        on_host = self.device.type == "cpu" and not self.has_graphs and not torch.is_autocast_enabled("cpu")
        return (HostLinears if on_host else Linears)(self.state, self.adapter, ops)

    def new_engine(self, path: Path, linears: Linears, page_size: int = PAGE_MULTIPLE, captured: bool = True) -> Engine:
        """Its cache starts without pages."""
        model, kept, layout, captured = self.state.model, self.state.kept, self.layout, captured and self.has_graphs
        assert layout is not None
        cache = PagedCache(layout.layers, page_size, self.device)
        executor: Executor
        if path.fused:
            assert self._description is not None
            executor = FusedExecutor(self._description, layout, linears, cache)
        else:
            executor = GenericExecutor(model, layout, linears, cache, captured)
        own_graphs = graphs.Graphs(self.device, kept.take_retired()) if captured else None
        return Engine(executor, linears, cache, own_graphs, kept)

    def _check(self, path: Path, layout: Layout, rows: int) -> None:
        check_engine(self.state, self.new_engine(path, self.new_linears(path.ops), captured=False), layout, rows)

    def _choose_ops(self) -> ModuleType:
        if not loader.may_have_kernels(self.device):
            return reference
        if self.dtype not in HALF_TYPES:
            self.allows(f"the kernels take bf16 and fp16, and the model computes in {self.dtype}")
            return reference
        if not isinstance(found := loader.kernels_for(self.device), str):
            return found
        if self._strategy != "auto":
            raise RuntimeError(f'`adafuse_strategy="{self._strategy}"` can\'t run: {found}. Use "auto".')
        self.state.kept.warn_once(found)
        self.allows(found)
        return reference
