"""The ways to run a call's steps, fastest first."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .._compat import generation
from ..ops import loader, reference
from .call import GenerateCall
from .eligibility import why_no_generic_graph, why_no_graph
from .gather import HALF_TYPES, Gather
from .host import HostGather
from .kept import SessionPool
from .merges import Merge, MergeInPlace
from .recognise import why_not_fused

MAX_KERNEL_ROWS = 256
"""`sgmm_linear` reads the weights once for every 64 rows. Past this, `"auto"` prefers one PyTorch product."""


class Path(NamedTuple):
    ops: ModuleType
    graph: bool
    fused: bool = False


class Plan:
    """
    Attributes:
        paths: To try in order; the last needs no graph.
        reasons: Why faster ones are missing.
        engine_key: What, besides the model, decides the engine's tensors and launches.
    """

    def __init__(self, call: GenerateCall, pool: SessionPool, inputs: dict[str, Any], config: Any) -> None:
        self.call, model, replay = call, call.state.model, call.state.channel.scope.replay
        self.rows, self.device = len(inputs["input_ids"]), model.device
        self.choice = call.choice.spread_over(self.rows)
        self.reasons: list[str] = []

        top_k = 1 if call.adapter is None else call.state.config(call.adapter).top_k
        widest = max(self.choice.width, replay.ids.shape[-1] if replay is not None else 0)
        self.width = top_k if widest <= top_k else 1 << (widest - 1).bit_length()  # few widths, so few kernels
        self.engine_class = self._engine_class()
        changing = self.engine_class is not Gather and self.choice.needs_router
        if changing and self.rows > 1:
            raise ValueError(
                f'`adafuse_strategy="{call.strategy}"` needs one route for the whole batch, but the router would '
                f'choose for each of {self.rows} rows. Pin `experts=`, or use "gather".'
            )
        self.engine_key = (call.adapter, self.engine_class, changing, self.width, len(self.choice.stacked))
        compiles = config.compile_config is not None and not config.disable_compile and not call.merges
        self.compile_options = config.compile_config.to_dict() if compiles else None

        self.paths = self._list_paths(pool, inputs)

    def new_engine(self, path: Path) -> Gather:
        on_host = (
            self.device.type == "cpu" and self.rows == 1 and not path.graph and not torch.is_autocast_enabled("cpu")
        )
        engine_class = HostGather if on_host and self.engine_class is Gather else self.engine_class
        return engine_class(self.call.state, self.call.adapter, path.ops, self.rows, self.width, self.device)

    def _list_paths(self, pool: SessionPool, inputs: dict[str, Any]) -> list[Path]:
        model, kind, auto = self.call.state.model, self.device.type, self.call.strategy == "auto"
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype
        ops, paths = self._choose_ops(pool, dtype), []
        if self._allows(why_no_graph(model, inputs, self.device)):
            cache_dtype = inputs[generation.CACHE].layers[0].keys.dtype
            if ops is not reference and self._allows(why_not_fused(model, self.call.adapter, dtype, cache_dtype)):
                paths.append(Path(ops, graph=True, fused=True))
            if not (no_generic := why_no_generic_graph(model)):
                paths.append(Path(ops, graph=True))
                if auto and ops is not reference:
                    paths.append(Path(reference, graph=True))
            elif not paths:
                self.reasons.append(no_generic)
        # Launched from Python one by one, our kernels gain nothing over PyTorch's.
        return [*paths, Path(reference if auto else ops, graph=False)]

    def _allows(self, objection: str | None) -> bool:
        if objection:
            self.reasons.append(objection)
        return not objection

    def _engine_class(self) -> type[Gather]:
        if not self.call.merges or not self._allows("adapters are disabled" if self.call.adapter is None else None):
            return Gather
        return Merge if self.call.strategy == "merge" else MergeInPlace

    def _choose_ops(self, pool: SessionPool, dtype: torch.dtype) -> ModuleType:
        auto = self.call.strategy == "auto"

        def missing(reason: str) -> None:
            if not auto:
                raise RuntimeError(f'`adafuse_strategy="{self.call.strategy}"` can\'t run: {reason}. Use "auto".')
            pool.warn_once(reason)

        ops, objection = choose_ops(self.device, dtype, self.rows if auto else 1, missing)
        self._allows(objection)
        return ops


def choose_ops(
    device: torch.device, dtype: torch.dtype, rows: int, missing: Callable[[str], None]
) -> tuple[ModuleType, str | None]:
    """The kernels, or else their reference and why. `missing` hears of kernels that should run but can't."""
    if not loader.may_have_kernels(device):
        return reference, None
    if dtype not in HALF_TYPES:
        return reference, f"the kernels take bf16 and fp16, and the model computes in {dtype}"
    if rows > MAX_KERNEL_ROWS:
        return reference, f"the batch has more than {MAX_KERNEL_ROWS} rows"
    if not isinstance(found := loader.kernels_for(device), str):
        return found, None
    missing(found)
    return reference, found
