"""A pool's banks. They never move, so a LoRA goes into a slot without a new CUDA graph."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from peft import inject_adapter_in_model
from torch import Tensor

from ..config import AdaFuseConfig
from ..experts.importing.lora_reader import Lora
from ..experts.importing.sources import LoraError
from ..ops.edits import Edit
from ..tuner.checks import is_finite, some
from ..tuner.layers.bank import Bank
from ..tuner.layers.edits import set_edits
from ..tuner.layers.linear import AdaFuseLinear
from ..tuner.state import Owned, find_state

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
        vectors: The `gains` and `biases` that some LoRA has needed so far, each fp32 `[banks, slots, features]`.
    """

    values: Tensor
    ranks: Tensor
    banks: list[Bank]
    vectors: dict[str, Tensor]


class _Part(NamedTuple):
    """A LoRA's factors of one rank for one arena: `values` `[factors, rank, features]` go to its banks `rows`.

    With a `kind` they are vectors, `[vectors, features]`.
    """

    arena: int
    rows: Tensor
    values: Tensor
    kind: str | None


class PackedLora(NamedTuple):
    """A LoRA in the slots' dtype and layout, in host memory that is pinned if the slots are on a GPU."""

    parts: list[_Part]
    ranks: dict[str, int]
    edits: list[Edit]

    @property
    def nbytes(self) -> int:
        edited = sum(tensor.nbytes for edit in self.edits for tensor in edit.tensors.values())
        return edited + sum(part.values.nbytes for part in self.parts)


class _SlotEdits:
    """The edits of the LoRAs that are in use. It never changes, so passes in other threads can go on with it."""

    def __init__(self, by_slot: dict[int, list[Edit]]) -> None:
        self.edited_modules: dict[str, list[tuple[int, Edit]]] = {}
        self.stamps = {slot: tuple(edit.stamp for edit in edits) for slot, edits in by_slot.items()}
        for slot, edits in by_slot.items():
            for edit in edits:
                self.edited_modules.setdefault(edit.module, []).append((slot, edit))

    def at(self, module: str) -> Owned:
        return self.edited_modules.get(module, ())


class Slots:
    """The banks of a pool's layers. Vectors, and banks for the `head`, are added when a LoRA first needs them."""

    def __init__(
        self, base: Any, modules: list[str], head: str | None, count: int, max_rank: int, dtype: torch.dtype
    ) -> None:
        self._head, self._count, self._max_rank, self._dtype = head, count, max_rank, dtype
        inject_adapter_in_model(self._stub_config(modules), base, ADAPTER)
        self.state = find_state(base)
        self._lock = threading.Lock()
        self._ranks: dict[str, list[int]] = {}
        self._widest = [0] * count
        self._arenas: list[_Arena] = []
        self._places: dict[tuple[str, int], tuple[int, int]] = {}
        self._edits: dict[int, list[Edit]] = {}
        self._added: dict[tuple[int, str | None], int] = {}  # the revision that brought an arena, or its vectors
        self._revisions, self._edits_revision = [0] * count, 0
        self._add_arenas({name: base.get_submodule(name) for name in modules})

    def _stub_config(self, modules: list[str], **fields: Any) -> AdaFuseConfig:
        stubs: dict[str, Any] = {name: [1] * self._count for name in modules}
        sizes: dict[str, Any] = {"num_experts": self._count, "top_k": 1, "r": 1, "lora_alpha": 1}
        return _SlotsConfig(target_modules=modules, expert_ranks=stubs, **sizes, **fields)

    def _add_arenas(self, layers: dict[str, AdaFuseLinear]) -> None:
        groups = defaultdict(list)
        for name, layer in layers.items():
            self._ranks[name] = [0] * self._count
            layer.set_up(ADAPTER, ranks=self._ranks[name])
            for side, bank in enumerate(layer.banks(ADAPTER)):
                groups[bank.weight.device, bank.features].append((name, side))
        for (device, features), members in groups.items():
            values = torch.zeros(len(members), self._count, self._max_rank, features, dtype=self._dtype, device=device)
            arena = _Arena(values, values.new_zeros(len(members), self._count, dtype=torch.int32), [], {})
            for row, (name, side) in enumerate(members):
                layer, self._places[name, side] = layers[name], (len(self._arenas), row)
                arena.banks.append(Bank(values[row], trainable=False))
                (layer.adafuse_A, layer.adafuse_B)[side][ADAPTER] = arena.banks[-1]
                layer.set_up(ADAPTER, live_ranks=arena.ranks[row])
            self._arenas.append(arena)

    def pack(self, lora: Lora) -> PackedLora:
        if outside := [name for name in lora.factors if name not in self._ranks and name != self._head]:
            raise LoraError(f"It adapts {some(outside)}, which the pool's `target_modules` leave out.")
        _check_sizes(lora)
        with self._lock, torch.inference_mode(False):
            self._make_room(lora)
        groups: dict[tuple[int, int | str], dict[int, Tensor]] = defaultdict(dict)
        for name, factors in lora.factors.items():
            for side, factor in enumerate(factors):
                arena, row = self._places[name, side]
                groups[arena, len(factor)][row] = factor
        for (name, kind), vector in lora.vectors.items():
            arena, row = self._places[name, 1]
            groups[arena, kind][row] = vector
        parts = []
        for (arena, key), by_row in groups.items():
            kind_of_vector, device = key if isinstance(key, str) else None, self._arenas[arena].values.device
            values = torch.stack([*by_row.values()]).to(torch.float32 if kind_of_vector else self._dtype)
            if not is_finite(values):
                raise LoraError(f"Its weights overflow the pool's {self._dtype}.")
            rows = torch.tensor([*by_row], device=device)
            parts.append(_Part(arena, rows, values.pin_memory() if device.type == "cuda" else values, kind_of_vector))
        return PackedLora(parts, {name: len(factors.a) for name, factors in lora.factors.items()}, lora.edits)

    def _make_room(self, lora: Lora) -> None:
        """What is added is zero in every slot, so calls that are under way go on as before."""
        if self._head is not None and self._head in lora.factors and self._head not in self._ranks:
            head = AdaFuseLinear(self.state.model.get_submodule(self._head), self.state.channel)
            head.update_layer(ADAPTER, self._stub_config([self._head], head_module=self._head), self._head)
            head.set_adapter(ADAPTER, inference_mode=True)
            self._add_arenas({self._head: head.eval()})
            self.state.layers.append(head)
            self.state.model.set_submodule(self._head, head)
            self.state.revise()
            self._added |= {(self._places[self._head, side][0], None): self.state.revision for side in range(2)}
        for index, kind in {(self._places[name, 1][0], kind) for name, kind in lora.vectors}:
            if kind not in (arena := self._arenas[index]).vectors:
                vectors = arena.vectors[kind] = torch.zeros_like(arena.values[:, :, 0], dtype=torch.float32)
                for (_, side), (home, row) in self._places.items():
                    if side == 1 and home == index:
                        arena.banks[row].register_buffer(kind, vectors[row])
                self.state.revise()
                self._added[index, kind] = self.state.revision

    def write(self, slot: int, lora: PackedLora) -> None:
        """On return, every stream sees the LoRA."""
        if any(arena.banks[0].weight.data_ptr() != arena.values.data_ptr() for arena in self._arenas):
            raise RuntimeError("The model was moved or cast after its `ExpertPool` was made. Do that first.")
        staged = [part.values.to(part.rows.device, non_blocking=True) for part in lora.parts]
        with self._lock:
            stale, self._widest[slot] = self._widest[slot], max(lora.ranks.values(), default=0)
            for arena in self._arenas:
                arena.values[:, slot, :stale].zero_()
                arena.ranks[:, slot].zero_()
                for vectors in arena.vectors.values():
                    vectors[:, slot].zero_()
            for part, values in zip(lora.parts, staged, strict=True):
                arena, rank = self._arenas[part.arena], values.shape[1]
                if part.kind is not None:
                    arena.vectors[part.kind][:, slot].index_copy_(0, part.rows, values)
                    continue
                arena.values[:, slot, :rank].index_copy_(0, part.rows, values)
                arena.ranks[:, slot].index_fill_(0, part.rows, rank)
            for name, ranks in self._ranks.items():
                ranks[slot] = lora.ranks.get(name, 0)
            self._revisions[slot] = max((self._added.get((p.arena, p.kind), 0) for p in lora.parts), default=0)
            self._edits.pop(slot, None)
            if lora.edits:
                self._edits[slot] = [self._on_device(edit) for edit in lora.edits]
        self.synchronize()

    def apply_edits_of(self, slots: Iterable[int]) -> None:
        """Some edits keep the whole pool off the engine, so only those of the slots in use are on the model."""
        if self._edits or ADAPTER in self.state.edits:
            used = {slot: self._edits[slot] for slot in slots if slot in self._edits}
            first = self.state.why_ordinary_passes is None
            set_edits(self.state, ADAPTER, _SlotEdits(used) if used else None)
            if first and self.state.why_ordinary_passes is not None:
                self._edits_revision = self.state.revision

    def revision_for(self, slot: int) -> int:
        """The first `State.revision` that had all that the LoRA in `slot` needs. It must be in use."""
        return max(self._revisions[slot], self._edits_revision if slot in self._edits else 0)

    def _on_device(self, edit: Edit) -> Edit:
        device = next(self.state.model.get_submodule(edit.module).parameters(), self._arenas[0].values).device
        return edit if device.type == "meta" else edit._replace(tensors=send_to_device(edit.tensors, device))

    def synchronize(self) -> None:
        """Wait for this thread's work on the slots' devices."""
        for device in {arena.values.device for arena in self._arenas if arena.values.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


def _check_sizes(lora: Lora) -> None:
    sizes = [(name, factors.a.norm() * factors.b.norm()) for name, factors in lora.factors.items()]
    sizes += [(name, vector.abs().max()) for (name, _), vector in lora.vectors.items()]
    sizes += [(e.module, t.abs().max()) for e in lora.edits for part, t in e.tensors.items() if part != "indices"]
    for name, size in sizes:
        if float(size) > MAX_NORM:
            raise LoraError(f"Its weights at `{name}` are so large that they would overflow. Did training diverge?")
