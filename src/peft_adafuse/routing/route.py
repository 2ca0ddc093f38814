"""The route: which experts each token uses, and with what weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.quantized import Stacked, expanded


@dataclass(frozen=True)
class Route:
    """
    Attributes:
        ids: `[rows or 1, tokens or 1, width]`; -1 in an unused place.
        weights: The same shape; 0 in an unused place.
        gates: `[rows or 1, tokens or 1, experts]`: the weights spread over the experts in `subset`.
        subset: The part of a bank that the route can touch; `None` for all of it.
        used: The experts in `subset`, for the host.
        unweighted: Whether every gate is known to be 1.
    """

    ids: Tensor
    weights: Tensor
    gates: Tensor
    subset: int | slice | Tensor | None = None
    used: tuple[int, ...] = ()
    unweighted: bool = False

    @classmethod
    def over_all(cls, ids: Tensor, weights: Tensor, num_experts: int) -> "Route":
        gates = weights.new_zeros(*ids.shape[:-1], num_experts).scatter_add(-1, ids.clamp(min=0), weights)
        return cls(ids, weights, gates)

    def gates_for(self, vectors: int) -> Tensor:
        """For a layer with so many input vectors. Gemma 4's last blocks get only the last tokens of each row."""
        rows, tokens, _ = self.gates.shape
        if vectors >= rows * tokens:  # even a slice of everything costs two launches in the backward pass
            return self.gates
        return self.gates[:, -(vectors // rows) :]

    def widest(self, ranks: Sequence[int] | None) -> int | None:
        """The largest of the true `ranks` that the route touches; `None` for a bank's whole width."""
        return max([ranks[expert] for expert in self.used]) if ranks is not None and self.used else None

    def select(self, bank: Stacked, rank: int | None) -> Tensor:
        """`[experts * rank, features]`: the experts that `gates` refers to, without the padding past `rank`."""
        experts = self.subset.to(bank.device) if isinstance(self.subset, Tensor) else self.subset
        if experts is not None:
            bank = bank[experts] if rank is None or rank == bank.shape[1] else bank[experts, : max(rank, 1)]
        return expanded(bank) if isinstance(experts, int) else expanded(bank).flatten(0, 1)


def widen(ids: Tensor, weights: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Append unused places up to `width`."""
    extra = (0, width - ids.shape[-1])
    return functional.pad(ids, extra, value=-1), functional.pad(weights, extra)


def choose_by_row(
    routed: Tensor, learned: tuple[Tensor, Tensor], pinned: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """The `learned` ids and weights where `routed` is true, and the `pinned` ones elsewhere."""
    width = max(learned[0].shape[-1], pinned[0].shape[-1])
    (ids, weights), (pinned_ids, pinned_weights) = widen(*learned, width), widen(*pinned, width)
    routed = routed.to(ids.device)
    return torch.where(routed, ids, pinned_ids.to(ids)), torch.where(routed, weights, pinned_weights.to(weights))
