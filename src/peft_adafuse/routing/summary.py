"""What a fitted router remembers of an expert's text, so that it can learn of a new expert without that text."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

DIRECTIONS, TOKENS_PER_DIRECTION = 128, 8
"""With nearly as many directions as tokens, the directions would give the tokens away."""


class Summary(NamedTuple):
    """A normal distribution that approximates the router's normalised inputs. It holds no token and no order.

    Attributes:
        mean: `[features]`.
        directions: `[DIRECTIONS or fewer, features]`: the main axes, each as long as its standard deviation.
        rest: `[features]`: the standard deviation that those leave.
    """

    mean: Tensor
    directions: Tensor
    rest: Tensor

    @classmethod
    def of(cls, features: Tensor) -> Self:
        mean = features.mean(0)
        centred = (features - mean) / len(features) ** 0.5
        axes = _normal(min(DIRECTIONS, -(-len(features) // TOKENS_PER_DIRECTION)), len(mean)).to(centred).T
        for _ in range(4):  # subspace iteration
            axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
        directions = torch.linalg.qr(centred @ axes, mode="r").R @ axes.T
        rest = (centred.square().sum(0) - directions.square().sum(0)).clamp(min=0).sqrt()
        return cls(*(part.cpu() for part in (mean, directions, rest)))

    def draw(self, count: int, seed: int) -> Tensor:
        """`[count, features]`."""
        along, beside = _normal(count, len(self.directions) + len(self.mean), seed).split(
            [len(self.directions), len(self.mean)], 1
        )
        return self.mean + along @ self.directions + beside * self.rest


def _normal(rows: int, columns: int, seed: int = 0) -> Tensor:
    """The caller's random numbers stay as they were."""
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
