"""The padded rows of a `generate` call, as sequences of a scheduler."""

from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..routing.choice import Choice
from ..schedule.request import Request
from ..schedule.sequence import Sequence


class Prompt(NamedTuple):
    """What the model is to read next, on the host.

    Attributes:
        tokens: `[rows, new columns]`, as are `positions`.
        real: `[rows, columns]`, those in Transformers' cache included. It is false on padding, which steps leave out.
    """

    tokens: numpy.ndarray
    positions: numpy.ndarray
    real: numpy.ndarray

    @classmethod
    def of(cls, inputs: dict[str, Any], cached: int) -> "Prompt":
        """From the model's `inputs`, in one copy."""
        tokens, mask = inputs["input_ids"], inputs.get("attention_mask")
        mask = tokens.new_ones(len(tokens), cached + tokens.shape[1]) if mask is None else mask.long()
        whole = torch.cat([tokens, inputs["position_ids"].expand_as(tokens), mask], 1).cpu().numpy()
        tokens, positions, real = numpy.split(whole, [tokens.shape[1], 2 * tokens.shape[1]], 1)
        return cls(tokens, positions, real != 0)

    @classmethod
    def ending(cls, input_ids: Tensor) -> "Prompt":
        """For a runner that keeps track of all but the last tokens by itself."""
        tokens = input_ids[:, -1:].cpu().numpy()
        return cls(tokens, numpy.zeros_like(tokens), numpy.ones_like(tokens, bool))

    @property
    def cached(self) -> int:
        return self.real.shape[1] - self.tokens.shape[1]

    @property
    def new(self) -> numpy.ndarray:
        """The part of `real` that belongs to `tokens`."""
        return self.real[:, self.cached :]


def rows_of(prompt: Prompt, choice: Choice, most: int) -> list[Sequence]:
    """One for each row, which picks at most so many tokens. Zeros stand for the tokens that are cached."""
    rows = []
    for row, (tokens, new, real) in enumerate(zip(prompt.tokens, prompt.new, prompt.real, strict=True)):
        cached = int(real[: prompt.cached].sum())
        request = Request([0] * cached + tokens[new].tolist(), most)
        rows.append(Sequence(request, choice.row(row) if choice.per_row else choice, None, lambda: None, cached=cached))
    return rows
