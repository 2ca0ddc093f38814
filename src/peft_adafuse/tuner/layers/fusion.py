"""AdapterFusion (Pfeiffer et al., 2021): attention over the outputs of a layer's bottleneck experts."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...routing.router import normalise

KEY_SIZE = 64
"""The paper's queries and keys are as wide as the model. They give one score for each expert, so ours are narrow."""


class Fusion(nn.Module):
    """The layer's own output is the query, and each expert's output a key and a value. It starts as their average.

    Attributes:
        experts: The indices of the experts that it attends over.
        value: What the value's matrix has beyond the identity, so that weight decay pulls towards that.
    """

    experts: Tensor

    def __init__(self, features: int, experts: list[int]) -> None:
        super().__init__()
        self.register_buffer("experts", torch.tensor(experts), persistent=False)
        self.query = nn.Parameter(torch.zeros(KEY_SIZE, features))
        self.key = nn.Parameter(torch.empty(KEY_SIZE, features).uniform_(-(features**-0.5), features**-0.5))
        self.value = nn.Parameter(torch.zeros(features, features))

    def forward(self, y: Tensor, outputs: Tensor) -> Tensor:
        """What to add to the layer's `y` `[..., features]`, given the experts' `outputs` `[..., experts, features]`."""
        own, outputs = y.to(self.value.dtype), outputs.to(self.value.dtype)
        query, keys = functional.linear(normalise(own), self.query), functional.linear(normalise(outputs), self.key)
        shares = ((keys * query[..., None, :]).sum(-1) * KEY_SIZE**-0.5).softmax(-1)
        mixed = (shares[..., None] * outputs).sum(-2)
        return (mixed + functional.linear(mixed, self.value)).to(y.dtype)
