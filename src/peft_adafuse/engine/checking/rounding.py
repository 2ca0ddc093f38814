"""How far from the stock model's results rounding alone can take another path."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...tuner.state import State

ROUNDINGS_PER_BLOCK = 4
"""In most models, two correct paths drift apart by about one epsilon times the root of the depth."""
SLACK = 2
"""Others amplify rounding, as Pythia does in bf16. A path may then be this many times as far off as they are."""


class Yardstick:
    """The `output` of a stock pass. `repeat` runs that pass again on the same route, which only a mismatch needs.

    Args:
        narrower: The dtype that the other path computes in, if that is narrower than the model's.
    """

    def __init__(
        self, state: State, output: Any, repeat: Callable[[], Any], narrower: torch.dtype | None = None
    ) -> None:
        self._state, self.output, self._repeat, self._narrower = state, output, repeat, narrower

    def compare(self, what: str, actual: Tensor, part_of: Callable[[Any], Tensor]) -> None:
        """Raises if `actual` is further from that part of the output than rounding explains."""
        if actual.shape != (expected := part_of(self.output)).shape:
            raise ArithmeticError(f"its {what} have another shape than the stock step's")
        kind = actual.device.type
        dtypes = [expected.dtype, self._narrower or self._state.model.dtype]
        dtypes += [torch.float16]  # fp32 products may be TF32, as exact as fp16
        dtypes += [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
        epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
        limit = ROUNDINGS_PER_BLOCK * epsilon * math.sqrt(len(self._state.blocks) + 1)
        if (error := _distance(actual, expected)) <= limit:
            return
        if math.isfinite(own := _distance(part_of(self._rounded_otherwise), expected)):
            limit = max(limit, SLACK * own)
        if not error <= limit:
            raise ArithmeticError(
                f"its {what} are {error:.1%} from the stock step's, and rounding explains {limit:.1%}"
            )

    @functools.cached_property
    def _rounded_otherwise(self) -> Any:
        with torch.no_grad(), _OtherRounding(self._narrower):
            return self._repeat()


def _distance(actual: Tensor, expected: Tensor) -> float:
    comparable = expected.isfinite()  # a NaN that the stock step has too is the model's, not the step's
    actual, expected = actual[comparable].float(), expected[comparable].float()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


class _OtherRounding(TorchFunctionMode):
    """In this thread, moves each output of a linear layer by up to one rounding. No global random number is drawn."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._dtype, self._random = dtype, torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        if func not in (torch.nn.functional.linear, torch.addmm):
            return y
        noise = torch.rand(y.shape, generator=self._random, dtype=torch.float32, device="cpu").to(y.device) - 0.5
        return (y * (1 + noise * torch.finfo(self._dtype or y.dtype).eps)).to(y.dtype)
