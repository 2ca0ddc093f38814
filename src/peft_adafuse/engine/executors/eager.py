"""Decoding steps on the model's own modules and Transformers' cache, for the calls that nothing faster can serve."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._compat import generation
from ...routing.choice import Choice
from ...tuner.report import DecodeReport, joined
from ..engine import Result
from ..routes import Routes
from ..step import Step
from .linears import Linears


class EagerExecutor:
    """Calls the model as the stock loop does, with a new token for each row, but with `linears` applying the experts.

    Args:
        texts: Gives the rows' tokens so far, since the model may want to read them all.

    Attributes:
        model_kwargs: The stock loop's. The model may replace the cache among them.
    """

    def __init__(
        self,
        linears: Linears,
        routes: Routes,
        choice: Choice,
        model_kwargs: dict[str, Any],
        texts: Callable[[], Tensor],
    ) -> None:
        self.linears, self.model_kwargs = linears, model_kwargs
        self._routes, self._choice, self._texts = routes, choice, texts
        routes.follow(choice)

    def run(self, step: Step) -> Result:
        state, routes = self.linears.state, None
        inputs = generation.next_inputs(state.model, self._texts(), self.model_kwargs)
        if inputs["input_ids"] is not None and inputs["input_ids"].shape[1] == 1:
            self.linears.before_step([self._choice])
            with self.linears.applying(routes := self.linears.replayed(self._routes)):
                outputs = state.model(**inputs, return_dict=True)
        else:  # the model reads earlier tokens again, each with its own route, so nothing may be merged
            self.linears.finish()
            outputs = state.model(**inputs, return_dict=True)
            self.linears.begin(self._choice)
        self.model_kwargs = generation.advance(state.model, self.model_kwargs, outputs)
        return Result(outputs.logits[:, -1], routes)

    def report(self, reasons: list[str]) -> DecodeReport:
        return DecodeReport(self.linears.strategy, self.linears.launched, reason=joined(reasons))

    def make_room(self) -> None:
        """Transformers' cache grows by itself."""

    def hand_back(self, cache: Any, picks: int, free: bool) -> None:
        """It has all already."""

    def keep(self) -> None:
        """There is nothing to use again."""
