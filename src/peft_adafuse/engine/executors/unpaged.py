"""Runs a step's sequences one by one on the stock model, for models that the engine can't page."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._compat import generation
from ...routing.record import RoutingRecord
from ...routing.route import widen
from ...tuner.report import DecodeReport, joined
from ...tuner.state import State
from ..engine import Result
from ..routes import Routes
from ..step import Run, Step


@dataclass
class _History:
    """A sequence's tokens, and the stock loop's arguments for them, which hold its cache."""

    tokens: list[int] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)


class UnpagedRunner:
    """Each sequence has a cache of the model's own, which goes when the sequence does."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()

    def report(self, reasons: list[str]) -> DecodeReport:
        return DecodeReport("off", reason=joined(reasons))

    def run(self, step: Step) -> Result:
        leading = [] if step.leading is None else step.leading.tolist()
        runs = [run._replace(tokens=[token]) for run, token in zip(step.runs, leading, strict=False)]
        logits, records = zip(*map(self._run, [*runs, *step.runs[len(runs) :]]), strict=True)
        width = max(ids.shape[1] for ids, _ in records)
        ids, weights = map(torch.cat, zip(*(widen(ids, weights, width) for ids, weights in records), strict=True))
        return Result(torch.cat(logits).float(), Routes.known(ids, weights))

    def _run(self, run: Run) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """A prompt that comes in chunks is read from its start each time: few recurrent caches can take a second."""
        model, count, record = self._state.model, len(run.tokens), RoutingRecord([])
        history = self._histories.setdefault(run.owner, _History())
        history.tokens[run.start :] = run.tokens
        ids = torch.tensor([history.tokens], device=model.device)
        if count > 1 or not run.start or not generation.holds_cache(history.arguments):
            history.arguments = generation.starting_arguments(model, ids)
            inputs = generation.first_inputs(model, ids, history.arguments)
        else:
            inputs = generation.next_inputs(model, ids, history.arguments)
        if generation.takes(model, "logits_to_keep"):
            inputs["logits_to_keep"] = max(1, run.outputs)
        with torch.no_grad(), self._state.channel.scoped(default_choice=run.choice, records=(record,)):
            outputs = model(**inputs, return_dict=True)
        history.arguments = generation.advance(model, history.arguments, outputs)
        logits = outputs.logits[0]
        return logits[len(logits) - run.outputs :], (record.ids[0, -count:], record.weights[0, -count:])
