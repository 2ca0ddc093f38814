"""Decoding steps on the model's own modules and Transformers' cache, for the calls that nothing faster can serve."""

from typing import Any

from torch import Tensor

from .._compat import generation
from ..engine.executors.linears import Linears
from ..engine.routes import Routes
from ..routing.choice import Choice
from ..tuner.report import DecodeReport, joined


class EagerRows:
    """Calls the model as the stock loop does, but with `linears` applying the experts.

    Attributes:
        model_kwargs: The stock loop's. The model may replace the cache among them.
        routes: Those of the last step; `None` if that was an ordinary pass, which records its own.
    """

    fused = runs_ahead = False

    def __init__(self, linears: Linears, routes: Routes, choice: Choice, model_kwargs: dict[str, Any]) -> None:
        self.linears, self._routes, self._choice, self.model_kwargs = linears, routes, choice, model_kwargs
        self.routes: Routes | None = None
        routes.follow(choice)

    def step(self, input_ids: Tensor) -> Tensor:
        state = self.linears.state
        inputs = generation.next_inputs(state.model, input_ids, self.model_kwargs)
        if inputs["input_ids"] is not None and inputs["input_ids"].shape[1] == 1:
            if (replay := state.channel.scope.replay) is not None and self.linears.adapter is not None:
                self._routes.force(replay.take_one(self.linears.device))
            self.linears.before_step()
            with self.linears.applying(self._routes):
                outputs, self.routes = state.model(**inputs, return_dict=True), self._routes
        else:  # the model reads earlier tokens again, each with its own route, so nothing may be merged
            self.linears.finish()
            outputs, self.routes = state.model(**inputs, return_dict=True), None
            self.linears.begin(self._choice)
        self.model_kwargs = generation.advance(state.model, self.model_kwargs, outputs)
        return outputs.logits[:, -1]

    def report(self, reasons: list[str]) -> DecodeReport:
        return DecodeReport(self.linears.strategy, self.linears.launched, reason=joined(reasons))
