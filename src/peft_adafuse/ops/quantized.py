"""Banks in 8 or 4 bits: symmetric, with one bf16 scale for each group of 64 along the features."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64
CODE_TYPES = {8: torch.int8, 4: torch.uint8}


@dataclass(frozen=True)
class Quantized:
    """Stands in for a bank `[experts, rank, features]`: index its first two axes, and `expand` gives the values.

    Attributes:
        codes: Signed. At 4 bits a byte holds two, the first in its low half.
        scales: `[experts, rank, groups]`; the last group may be short.
    """

    codes: Tensor
    scales: Tensor
    features: int

    @classmethod
    def zeros(cls, experts: int, rank: int, features: int, bits: int) -> "Quantized":
        codes = torch.zeros(experts, rank, -(-features * bits // 8), dtype=CODE_TYPES[bits])
        return cls(codes, torch.zeros(experts, rank, -(-features // GROUP), dtype=torch.bfloat16), features)

    @classmethod
    def of(cls, bank: Tensor, bits: int) -> "Quantized":
        features, largest = bank.shape[-1], 2 ** (bits - 1) - 1
        groups = functional.pad(bank.float(), (0, -features % GROUP)).unflatten(-1, (-1, GROUP))
        scales = (groups.abs().amax(-1) / largest).bfloat16()
        codes = (groups / scales[..., None]).nan_to_num(0).round().clamp(-largest, largest).flatten(-2).to(torch.int8)
        if bits == 4:
            codes = (codes[..., 0::2] & 15 | codes[..., 1::2] << 4).view(torch.uint8)
        return cls(codes[..., : -(-features * bits // 8)].contiguous(), scales, features)

    @property
    def bits(self) -> int:
        return 8 if self.codes.dtype == CODE_TYPES[8] else 4

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __getitem__(self, index: Any) -> "Quantized":
        return Quantized(self.codes[index], self.scales[index], self.features)

    def expand(self) -> Tensor:
        """In fp32, which holds every value exactly."""
        codes = self.codes.view(torch.int8)
        if self.bits == 4:
            codes = torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(-2)
        groups = functional.pad(codes, (0, -codes.shape[-1] % GROUP)).unflatten(-1, (self.scales.shape[-1], GROUP))
        return (groups * self.scales[..., None].float()).flatten(-2)[..., : self.features].contiguous()


Stacked = Tensor | Quantized
"""One factor of every expert, `[experts, rank, features]`."""


def expanded(stack: Stacked) -> Tensor:
    return stack.expand() if isinstance(stack, Quantized) else stack
