"""The learned router."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..config import AdaFuseConfig
from .summary import Summary

NORM_EPS = 1e-6


def normalise(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=NORM_EPS)


def with_first_expert(ids: Tensor) -> Tensor:
    """Expert 0 takes the last place of each route `[..., top_k]` that lacks it."""
    return torch.cat([ids[..., :-1], ids[..., -1:] * (ids == 0).any(-1, keepdim=True)], -1)


class Router(nn.Module):
    """Scores the experts from a token's normalised input, in fp32: in bf16, 0.36% of Top-2 choices change.

    Attributes:
        learns_from_all: Whether training takes the gradient through the softmax over all experts. Through the picked
            ones alone, a router never learns of a finished expert that it doesn't pick yet.
        abstains: Whether one more score, the last, stands for no expert.
        shared: Whether every token uses the first expert.
        summaries: For each score, what its text looked like when the router was fitted, if that is known.
    """

    def __init__(
        self,
        in_features: int,
        num_experts: int,
        top_k: int,
        *,
        ready: bool = True,
        learns_from_all: bool = False,
        abstains: bool = False,
        shared: bool = False,
    ) -> None:
        super().__init__()
        self.num_experts, self.top_k, self.learns_from_all = num_experts, top_k, learns_from_all
        self.abstains, self.shared = abstains, shared
        self.weight = nn.Parameter(torch.zeros(num_experts + abstains, in_features, dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(num_experts + abstains, dtype=torch.float32))
        self.summaries: list[Summary | None] = [None] * len(self.bias)
        if ready:  # otherwise it stays zero, which is how we tell that nothing has trained it
            nn.init.uniform_(self.weight, -(in_features**-0.5), in_features**-0.5)

    @classmethod
    def of(cls, config: AdaFuseConfig, in_features: int, *, blank: bool = False) -> Self:
        """A `blank` router is all zeros, for a caller that fills it."""
        options = {"ready": config.router_ready and not blank, "learns_from_all": config.experts_imported}
        options |= {"abstains": config.abstains, "shared": config.shared_expert}
        return cls(in_features, config.num_experts, config.top_k, **options)

    def forward(self, x: Tensor) -> Tensor:
        """`[..., in_features]` to logits `[..., num_experts + abstains]`."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            return functional.linear(normalise(x.to(dtype)), self.weight.to(dtype), self.bias.to(dtype))

    def pick(self, logits: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The ids and weights `[..., top_k]` of the best experts, or the `given` ones. That of no expert is unused."""
        if given is not None:
            best = logits.gather(-1, ids := given.masked_fill(given < 0, logits.shape[-1] - 1))
        else:
            best, ids = logits.topk(self.top_k, dim=-1)
            if self.shared:
                best = logits.gather(-1, ids := with_first_expert(ids))
        # A softmax over one logit is constant, and would give the router no gradient.
        weights = logits.softmax(-1).gather(-1, ids) if self.top_k == 1 else best.softmax(-1)
        if not self.abstains:
            return ids, weights
        unused = ids == self.num_experts
        return ids.masked_fill(unused, -1), weights.masked_fill(unused, 0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `model.to(...)` to another device, but not down to 16 bits."""

        def keep_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.element_size() < min(tensor.element_size(), 4) else moved

        return super()._apply(keep_precision, recurse)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.weight.shape[1]}, num_experts={self.num_experts}, top_k={self.top_k}"
        return sizes + ", abstains=True" * self.abstains + ", shared=True" * self.shared
