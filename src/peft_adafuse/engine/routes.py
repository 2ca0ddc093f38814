"""The routes of a step's tokens, in device memory."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..routing.choice import Choice
from ..routing.route import widen

Places = tuple[Tensor, Tensor]
"""int32 ids and fp32 weights, `[tokens, width]`. An unused place has id -1 and weight 0."""


class Routes(NamedTuple):
    """What the layers read to know each token's experts.

    Attributes:
        route: The router writes its choices here.
        pinned: The caller's part of the route, for layers ahead of the router.
        stacked: Of width 1, for each stacked expert after the first.
        routed: bool `[tokens]`: where the router decides.
    """

    route: Places
    pinned: Places
    stacked: list[Places]
    routed: Tensor

    @classmethod
    def empty(cls, tokens: int, width: int, depth: int, device: torch.device, dtype: torch.dtype) -> Self:
        """For a loop that has no `Step`, and fills the routes with `follow`. `dtype` is the model's."""

        def places(width: int) -> Places:
            ids = torch.full((tokens, width), -1, dtype=torch.int32, device=device)
            return ids, torch.zeros(tokens, width, dtype=weight_dtype(dtype), device=device)

        with torch.inference_mode(False):
            routed = torch.zeros(tokens, dtype=torch.bool, device=device)
            return cls(places(width), places(width), [places(1) for _ in range(depth)], routed)

    @classmethod
    def known(cls, ids: Tensor, weights: Tensor) -> Self:
        """Of a step that has run, for whoever records them."""
        return cls((ids, weights), (ids, weights), [], torch.empty(0))

    def follow(self, choice: Choice) -> None:
        """Route each token as its row of `choice` says."""
        device = self.routed.device
        for (ids, weights), level in zip((self.pinned, *self.stacked), (choice, *choice.stacked), strict=True):
            if (pins := level.pinned_route(device, weights.dtype)) is None:
                ids.fill_(-1)
                weights.zero_()
            else:
                fill((ids, weights), (pins.ids[:, 0], pins.weights[:, 0]))
        fill(self.route, self.pinned)
        self.routed.copy_(choice.routed_rows(device).flatten())

    def force(self, places: Places) -> None:
        """Give the tokens this route in place of the router's."""
        fill(self.route, places)
        self.routed.zero_()

    def joined(self) -> Places:
        """A copy of the route, with the stacked experts beside it, as a record keeps them."""
        ids, weights = (torch.cat(parts, -1) for parts in zip(self.route, *self.stacked, strict=True))
        return ids, weights


def fill(target: Places, places: Places) -> None:
    for buffer, values in zip(target, widen(*places, target[0].shape[-1]), strict=True):
        buffer.copy_(values)


def weight_dtype(model_dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(model_dtype, torch.float32)


def width_for(widest: int, top_k: int) -> int:
    """The places of a route that must hold `widest` experts. Few widths make for few kernels and graphs."""
    return top_k if widest <= top_k else 1 << (widest - 1).bit_length()
