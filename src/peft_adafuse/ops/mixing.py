"""Arithmetic on LoRAs. It acts on the products B·A: sums of factors would add cross terms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """A change `b.T @ a` to a weight `[out, in]`: `a` is `[rank, in]`, and `b` is `[rank, out]`."""

    a: Tensor
    b: Tensor


def join_experts(a: Tensor, b: Tensor, ranks: Sequence[int], mix: Sequence[tuple[int, float]]) -> Factors:
    """The weighted sum of some experts of the banks `a` and `b`, exactly: their ranks side by side, in fp32 or more."""
    dtype = torch.promote_types(a.dtype, torch.float32)
    downs = [a[expert, : ranks[expert]].to(dtype) for expert, _ in mix]
    ups = [b[expert, : ranks[expert]].to(dtype) * weight for expert, weight in mix]
    return Factors(torch.cat([a[0, :0].to(dtype), *downs]), torch.cat([b[0, :0].to(dtype), *ups]))


def decompose(factors: Factors) -> tuple[Factors, Tensor]:
    """The same product by its singular directions, strongest first, and their singular values.

    The SVD is of a `[rank, rank]` core. Directions that are only rounding, where experts cancel, become zero.
    """
    (a_basis, a_core), (b_basis, b_core) = (torch.linalg.qr(factor.T.double()) for factor in factors)
    left, values, right = torch.linalg.svd(b_core @ a_core.T, full_matrices=False)
    uncancelled = (factors.a.norm(dim=1) * factors.b.norm(dim=1)).norm()
    values = values * (values > torch.finfo(factors.a.dtype).eps * uncancelled)
    root = values.sqrt()[:, None]
    return Factors((root * (right @ a_basis.T)).to(factors.a), (root * (b_basis @ left).T).to(factors.b)), values
