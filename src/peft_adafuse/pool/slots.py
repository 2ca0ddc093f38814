"""A pool's banks. They never move, so a LoRA goes into a slot without a new CUDA graph."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from peft import inject_adapter_in_model
from torch import Tensor

from ..config import AdaFuseConfig
from ..experts.sources import LoraError
from ..ops.mixing import Factors
from ..tuner.bank import Bank
from ..tuner.checks import is_finite, some
from ..tuner.layer import AdaFuseLinear

ADAPTER = "pool"
MAX_NORM = 1e5
"""Of a layer's ‖A‖·‖B‖. Packed requests share one attention, where one's NaN would reach all the others."""


class _SlotsConfig(AdaFuseConfig):
    def _check_filled_in(self, expert_ranks: dict[str, int | list[int]]) -> None:
        """Slots are the one case of several experts without a router."""


class _Arena(NamedTuple):
    """All banks of one width on one device, so that one indexed copy fills a slot in each.

    Attributes:
        values: `[banks, slots, max_rank, features]`, zero past each true rank.
        ranks: int32 `[banks, slots]`.
    """

    values: Tensor
    ranks: Tensor
    banks: list[Bank]


class _Part(NamedTuple):
    """A LoRA's factors of one rank for one arena: `values` `[factors, rank, features]` go to its banks `rows`."""

    arena: int
    rows: Tensor
    values: Tensor


class Packed(NamedTuple):
    """A LoRA in the slots' dtype and layout, in host memory that is pinned if the slots are on a GPU."""

    parts: list[_Part]
    ranks: dict[str, int]

    @property
    def nbytes(self) -> int:
        return sum(part.values.nbytes for part in self.parts)


class Slots:
    def __init__(self, base: Any, modules: list[str], count: int, max_rank: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        stubs: dict[str, Any] = {name: [1] * count for name in modules}
        config = _SlotsConfig(num_experts=count, top_k=1, r=1, lora_alpha=1, target_modules=modules, expert_ranks=stubs)
        inject_adapter_in_model(config, base, ADAPTER)
        self._layers: dict[str, AdaFuseLinear] = {name: base.get_submodule(name) for name in modules}
        self._ranks = {name: [0] * count for name in modules}
        self._widest = [0] * count
        self._arenas: list[_Arena] = []
        self._places: dict[tuple[str, int], tuple[int, int]] = {}

        groups = defaultdict(list)
        for name, layer in self._layers.items():
            layer.ranks[ADAPTER] = self._ranks[name]
            for side, bank in enumerate(layer.banks(ADAPTER)):
                groups[bank.weight.device, bank.features].append((name, side))
        for (device, features), members in groups.items():
            values = torch.zeros(len(members), count, max_rank, features, dtype=dtype, device=device)
            arena = _Arena(values, values.new_zeros(len(members), count, dtype=torch.int32), [])
            for row, (name, side) in enumerate(members):
                layer, self._places[name, side] = self._layers[name], (len(self._arenas), row)
                arena.banks.append(Bank(values[row], trainable=False))
                (layer.adafuse_A, layer.adafuse_B)[side][ADAPTER] = arena.banks[-1]
                layer.live_ranks[ADAPTER] = arena.ranks[row]
            self._arenas.append(arena)

    def pack(self, lora: dict[str, Factors]) -> Packed:
        if outside := [name for name in lora if name not in self._layers]:
            raise LoraError(f"It adapts {some(outside)}, which the pool's `target_modules` leave out.")
        groups: dict[tuple[int, int], dict[int, Tensor]] = defaultdict(dict)
        for name, factors in lora.items():
            if factors.a.norm() * factors.b.norm() > MAX_NORM:
                raise LoraError(f"Its weights at `{name}` are so large that they would overflow. Did training diverge?")
            for side, factor in enumerate(factors):
                arena, row = self._places[name, side]
                groups[arena, len(factor)][row] = factor
        parts = []
        for (arena, _), by_row in groups.items():
            values, device = torch.stack([*by_row.values()]).to(self._dtype), self._arenas[arena].values.device
            if not is_finite(values):
                raise LoraError(f"Its weights overflow the pool's {self._dtype}.")
            rows = torch.tensor([*by_row], device=device)
            parts.append(_Part(arena, rows, values.pin_memory() if device.type == "cuda" else values))
        return Packed(parts, {name: len(factors.a) for name, factors in lora.items()})

    def write(self, slot: int, lora: Packed) -> None:
        """On return, every stream sees the LoRA."""
        if any(arena.banks[0].weight.data_ptr() != arena.values.data_ptr() for arena in self._arenas):
            raise RuntimeError("The model was moved or cast after its `ExpertPool` was made. Do that first.")
        staged = [part.values.to(part.rows.device, non_blocking=True) for part in lora.parts]
        stale, self._widest[slot] = self._widest[slot], max(lora.ranks.values())
        for arena in self._arenas:
            arena.values[:, slot, :stale].zero_()
            arena.ranks[:, slot].zero_()
        for part, values in zip(lora.parts, staged, strict=True):
            arena, rank = self._arenas[part.arena], values.shape[1]
            arena.values[:, slot, :rank].index_copy_(0, part.rows, values)
            arena.ranks[:, slot].index_fill_(0, part.rows, rank)
        for name, ranks in self._ranks.items():
            ranks[slot] = lora.ranks.get(name, 0)
        self.synchronize()

    def synchronize(self) -> None:
        """Wait for this thread's work on the slots' devices."""
        for device in {arena.values.device for arena in self._arenas if arena.values.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
