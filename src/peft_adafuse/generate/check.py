"""Compares a step that is about to be captured with the stock model's, on the same token and route."""

import math
from typing import Any

import torch
from torch import Tensor

from .._compat import generation
from ..routing.record import RoutingRecord
from ..tuner.state import State
from .cache import UnchangedCache

ROUNDINGS_PER_BLOCK = 4
"""Two correct paths drift apart by about one epsilon times the root of the depth."""


class StockStep:
    """
    Attributes:
        route: Ids and weights `[rows, width]`, after `run`; of a `Stack`, only its first expert.
    """

    def __init__(self, state: State, inputs: dict[str, Any]) -> None:
        self._state, self._inputs = state, inputs
        self._logits: Tensor | None = None
        self.route: tuple[Tensor, Tensor]

    def run(self) -> None:
        """Leaves no trace in the cache, or in the caller's records."""
        if self._logits is not None:
            return
        channel, record = self._state.channel, RoutingRecord([])
        inputs = self._inputs | {generation.CACHE: UnchangedCache(self._inputs[generation.CACHE])}
        with channel.scoped(records=(record,), replay=None):
            self._logits = self._state.model(**inputs, return_dict=True).logits[:, -1]
        width = record.ids.shape[-1] - len(channel.scope.default_choice.stacked if channel.scope.default_choice else ())
        self.route = (record.ids[:, -1, :width], record.weights[:, -1, :width])

    def compare(self, logits: Tensor) -> None:
        assert self._logits is not None
        expected, actual = self._logits.float(), logits.float()
        comparable = expected.isfinite()  # a NaN that the stock step has too is the model's, not the step's
        error = float((actual - expected)[comparable].norm() / expected[comparable].norm().clamp(min=1e-30))
        kind = logits.device.type
        dtypes = [logits.dtype, self._state.model.dtype, torch.float16]  # fp32 products may be TF32, as exact as fp16
        dtypes += [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
        epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
        limit = ROUNDINGS_PER_BLOCK * epsilon * math.sqrt(len(self._state.blocks) + 1)
        if not error <= limit:
            raise ArithmeticError(
                f"its logits are {error:.1%} from the stock step's, and rounding explains {limit:.1%}"
            )
