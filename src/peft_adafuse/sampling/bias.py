"""A `logit_bias` that is checked once and sent to the device once, however many requests have it."""

from collections.abc import Mapping
from numbers import Integral, Real

import numpy
from torch import Tensor

HUGE = 1e30


class Bias(dict[int, float]):
    """It must not change once it is made.

    Attributes:
        extremes: Its lowest token and its highest, if it has any.
        on_device: The sampler's copy, with a value for every token.
    """

    def __init__(self, values: Mapping[int, float]) -> None:
        super().__init__(values)
        if not all(issubclass(kind, Integral) for kind in set(map(type, self))):
            raise ValueError("Each key of `logit_bias` must be a token's id.")
        numbers = all(issubclass(kind, Real) for kind in set(map(type, self.values())))
        if not numbers or not (numpy.fromiter(self.values(), float) <= HUGE).all():
            raise ValueError("Each value of `logit_bias` must be a finite number, or minus infinity.")
        self.extremes = (min(self), max(self)) if self else ()
        self.on_device: Tensor | None = None

    @classmethod
    def of(cls, values: Mapping[int, float]) -> "Bias":
        return values if isinstance(values, cls) else cls(values)

    def spread_over(self, vocabulary: int) -> numpy.ndarray:
        row = numpy.zeros(vocabulary)
        row[numpy.fromiter(self, int)] = numpy.fromiter(self.values(), float)
        return row
