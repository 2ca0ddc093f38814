"""`experts=`: the caller's choice for each row, checked and turned into a route."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..config import AdaFuseConfig, unknown_expert
from .route import Route

Mix = tuple[tuple[int, float], ...]
"""Pairs of an expert's index and its weight. They are in the order of the adapter's experts or of a pool's
registrations, whichever slots those have."""
FUSED = -2
"""The id in the first place of a token that uses its adapter's fusion. To everything else, that place is unused."""
FUSION: Mix = ((FUSED, 0.0),)


class Stack:
    """An `experts=` value for Houlsby and Pfeiffer experts: each of `names` reads the output of the one before it."""

    def __init__(self, *names: str) -> None:
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f'`Stack` takes one or more names, as in `Stack("german", "legal")`; got {names!r}.')
        self.names = names

    def __repr__(self) -> str:
        return f"Stack({', '.join(map(repr, self.names))})"


class Fuse:
    """An `experts=` value that attends over the outputs of `names`: the experts that `add_fusion` was given."""

    def __init__(self, *names: str) -> None:
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(
                f'`Fuse` takes the names that `add_fusion` got, as in `Fuse("sql", "bash")`; got {names!r}.'
            )
        self.names = names

    def __repr__(self) -> str:
        return f"Fuse({', '.join(map(repr, self.names))})"


@dataclass(frozen=True)
class Choice:
    """A checked `experts=`.

    Attributes:
        mixes: One for each row, or a single one for all. `None` leaves a row to the router.
        per_row: Whether the caller gave a list.
        stacked: For each place in a `Stack` after its first, that expert of each row, or none.
    """

    mixes: tuple[Mix | None, ...]
    per_row: bool
    num_experts: int
    stacked: tuple["Choice", ...] = ()

    @classmethod
    def of(cls, experts: Any, config: AdaFuseConfig, stacks: bool = True) -> "Choice":
        """For an adapter. `stacks` says whether the caller can carry a `Stack`."""
        names = config._names
        fused = [names[index] for index in config.fused_experts or ()]
        return cls.parse(experts, names, stacks and config._is_serial, config._has_router, fused)

    @classmethod
    def parse(
        cls,
        experts: Any,
        names: Sequence[str] | Mapping[str, int],
        serial: bool = False,
        has_router: bool = True,
        fused: Sequence[str] = (),
    ) -> "Choice":
        """`names` lists the experts in order. A pool, which may have very many, gives each name's index."""
        per_row = isinstance(experts, list)
        if per_row and not experts:
            raise ValueError("`experts` is an empty list. Give one entry for each row, or `{}` for no experts.")
        entries = experts if per_row else [experts]
        if not serial and any(isinstance(entry, Stack) for entry in entries):
            raise ValueError(
                'A `Stack` needs serial experts, of `expert_type="houlsby"` or `"pfeiffer"`, and the `experts=` of '
                "`forward` or `generate`. To add other experts up, pass a dict of names and weights."
            )
        rows = [entry.names if isinstance(entry, Stack) else (entry,) for entry in entries]
        first, *stacked = (
            cls(tuple(_parse_mix(entry, names, has_router, fused) for entry in place), per_row, len(names))
            for place in itertools.zip_longest(*rows, fillvalue={})
        )
        return replace(first, stacked=tuple(stacked))

    def row(self, index: int) -> "Choice":
        stacked = tuple(place.row(index) for place in self.stacked)
        return Choice((self.mixes[index if self.per_row else 0],), False, self.num_experts, stacked)

    @property
    def used(self) -> list[int]:
        """The pinned experts, in order."""
        mixes = (mix for place in (self, *self.stacked) for mix in place.mixes)
        return sorted({index for mix in mixes for index, _ in mix or ()} - {FUSED})

    @property
    def needs_router(self) -> bool:
        return None in self.mixes

    @property
    def fuses(self) -> bool:
        return FUSION in self.mixes

    @property
    def width(self) -> int:
        return max([0, *(len(mix or ()) for mix in self.mixes)])

    def single_mix(self) -> Mix:
        """For work that makes one set of weights. A list will do if its rows agree, as `choose_experts` gives one."""
        if (mix := self.mixes[0]) is None or len(set(self.mixes)) > 1:
            raise ValueError(
                "The router picks experts for each token, and a list for each row, so neither has a single merged "
                'form. Name one mix, such as `experts="sql"` or `experts={"sql": 0.5, "bash": 0.5}`.'
            )
        return mix

    def check_rows(self, rows: int) -> None:
        if self.per_row and len(self.mixes) != rows:
            raise ValueError(f"`experts` has {len(self.mixes)} entries, but the batch has {rows} rows.")

    def spread_over(self, rows: int) -> "Choice":
        """Repeat each entry, as `generate` repeats a prompt for beams and `num_return_sequences`."""
        repeats = max(rows // len(self.mixes), 1) if self.per_row else 1
        mixes = tuple(mix for mix in self.mixes for _ in range(repeats))
        return Choice(mixes, self.per_row, self.num_experts, tuple(place.spread_over(rows) for place in self.stacked))

    def routed_rows(self, device: torch.device) -> Tensor:
        """`[rows or 1, 1, 1]`: true where the router decides."""
        return self._by_row([[mix is None] for mix in self.mixes], torch.bool, device)

    def pinned_route(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Route | None:
        """The pinned rows' route, with the router's rows left empty; `None` if it uses no expert."""
        mixes = [dict(mix or ()) for mix in self.mixes]
        if not any(mixes):
            return None
        used = sorted({index for mix in mixes for index in mix} - {FUSED}) or [0]
        width = self.width
        ids = self._by_row([list(mix) + [-1] * (width - len(mix)) for mix in mixes], torch.long, device)
        weights = self._by_row([list(mix.values()) + [0.0] * (width - len(mix)) for mix in mixes], dtype, device)
        gates = [[mix.get(index, 0.0) for index in used] for mix in mixes]
        unweighted = all(gate == 1 for row in gates for gate in row)
        return Route(ids, weights, self._by_row(gates, dtype, device), _index(used, device), tuple(used), unweighted)

    def _by_row(self, values: list[list], dtype: torch.dtype, device: torch.device) -> Tensor:
        """`[rows, 1, ...]`."""
        return _send(values, dtype, device)[:, None]


BASE = Choice(((),), False, 0)
"""No experts, in any row."""


def _send(values: list, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work queued there."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def _index(experts: list[int], device: torch.device) -> int | slice | Tensor:
    """The cheapest way to take these sorted experts out of a bank."""
    if experts[-1] - experts[0] >= len(experts):
        return _send(experts, torch.long, device)
    return experts[0] if len(experts) == 1 else slice(experts[0], experts[-1] + 1)


def _parse_mix(
    entry: Any, names: Sequence[str] | Mapping[str, int], has_router: bool, fused: Sequence[str]
) -> Mix | None:
    if entry is None:
        return None if has_router else ((0, 1.0),)
    if isinstance(entry, Fuse):
        if sorted(entry.names) != sorted(fused):
            advice = f"Its fusion is {Fuse(*fused)}." if fused else "`add_fusion` gives bottleneck experts one."
            raise ValueError(f"This adapter has no {entry}. {advice}")
        return FUSION
    if isinstance(entry, str):
        entry = {entry: 1.0}
    if not isinstance(entry, Mapping):
        raise TypeError(
            "`experts` takes an expert's name, a dict of names and weights, None for the router, or a list with one "
            f"of these for each row; got the {type(entry).__name__} {entry!r}."
        )
    for name, weight in entry.items():
        if name not in names:
            raise unknown_expert(name, names)
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise ValueError(f"The weight of expert {name!r} must be a finite number; got {weight!r}.")
    index = names.__getitem__ if isinstance(names, Mapping) else names.index
    return tuple(sorted((index(name), float(weight)) for name, weight in entry.items() if weight))
