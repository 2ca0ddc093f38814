"""Runs the model for a `generate` call, in legs on the fastest runner that can take over where the call stands."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._compat import generation
from ..engine.engine import failure
from ..engine.executors.dense_cache import empty_out
from ..engine.executors.eager import EagerExecutor
from ..tuner.report import DecodeReport, joined
from .call import GenerateCall
from .choosing import Chooser
from .leg import Leg, Picker
from .paged import PagedRunner


class Decoder:
    """Most calls are one leg. Between two, all that the model has read is in Transformers' cache.

    What no runner can read, such as a prompt with images, the stock model does. Running out of memory ends in eager
    steps.
    """

    def __init__(self, call: GenerateCall, config: Any, picker: Picker, model_kwargs: dict[str, Any]) -> None:
        self._call, self._config, self._picker, self._kwargs = call, config, picker, model_kwargs
        self._model, self._kept = call.state.model, call.state.kept
        self._leg: Leg | None = None
        self._cache_is_seen = config.return_dict_in_generate or generation.is_callers_cache(self.cache)
        self._exits = contextlib.ExitStack()
        self._chooser = Chooser(call, config, picker, self._cache_is_seen, self._exits)
        self._out_of_memory, self._guessed = False, 0
        strategy = "gather" if call.strategy == "auto" else call.strategy
        call.report = DecodeReport(strategy, reason="the call ended with the prompt's pass, before any decoding step")

    @property
    def cache(self) -> Any:
        """Transformers'. If the caller can see it, `close` brings it up to date."""
        eager = self._leg is not None and isinstance(self._leg.runner, EagerExecutor)
        return (self._leg.runner.model_kwargs if eager else self._kwargs)[generation.CACHE]  # type: ignore[union-attr]

    def advance(self) -> None:
        """Take a step, or the next move towards one."""
        if (leg := self._leg) is None:
            return self._begin_leg()
        try:
            leg.runner.make_room()
        except torch.OutOfMemoryError as error:
            self._note(error)
            leg.land()
            return self._end_leg(free=True)
        picks = leg.picks
        try:
            goes_on = leg.step()
        except torch.OutOfMemoryError as error:
            if picks or isinstance(leg.runner, EagerExecutor):
                raise
            leg.close()
            self._leg = None
            return None if self._kept.release() else self._note(error)
        of_no_use = self._picker.picks_late or not self._cache_is_seen  # beams will reorder what it holds
        if leg.picks and not picks and of_no_use and not isinstance(leg.runner, EagerExecutor):
            empty_out(self.cache)
        return None if goes_on or self._picker.done else self._end_leg()

    def reorder(self, parents: Tensor) -> None:
        """For beam search: each row goes on from the text of the row with that index."""
        if self._leg is not None and isinstance(self._leg.runner, PagedRunner):
            self._leg.branch(parents.tolist())
        else:
            self.cache.reorder_cache(parents)

    def close(self) -> None:
        with self._exits:
            if self._leg is not None:
                self._end_leg(last=True)
            if self._guessed and (report := self._call.report) is not None:
                steps = self._picker.count - 1
                self._call.report = replace(report, tokens_per_step=steps / (steps - self._guessed))

    def _begin_leg(self) -> None:
        model, input_ids, first = self._model, self._picker.input_ids, not self._picker.count
        if first:
            inputs = generation.prompt_inputs(model, input_ids, self._config, self._kwargs)
        else:
            inputs = generation.next_inputs(model, input_ids, self._kwargs)
        while not self._out_of_memory and self._leg is None:
            try:
                if (leg := self._chooser.fast_leg(inputs)) is None:
                    break
                self._leg = leg
            except torch.OutOfMemoryError as error:
                if not self._kept.release():  # what earlier calls left must not cost this one
                    self._note(error)
        if self._leg is None or not isinstance(self._leg.runner, PagedRunner):
            self._call.require_alone(len(input_ids), joined(self._chooser.plan.reasons) or "the engine can't read them")
        if self._leg is None and (first or self._chooser.reads_again(inputs)):
            outputs = self._read_prompt() if first else model(**inputs, return_dict=True)
            self._kwargs = generation.advance(model, self._kwargs, outputs)
            self._picker.start(outputs.logits[:, -1])
            self._picker.at(0)
            return
        self._leg = self._leg or self._chooser.eager_leg(self._kwargs)
        self._leg.runner.linears.begin(self._chooser.choice)

    def _read_prompt(self) -> Any:
        arguments, repeatable = (self._model, self._picker.input_ids, self._config), not self.cache.get_seq_length()
        try:
            return generation.prefill(*arguments, dict(self._kwargs))
        except torch.OutOfMemoryError:
            if not (self._kept.release() and repeatable):
                raise
        empty_out(self.cache)
        return generation.prefill(*arguments, dict(self._kwargs))

    def _end_leg(self, free: bool = False, last: bool = False) -> None:
        leg, cache = self._leg, self.cache
        assert leg is not None
        self._leg, self._kwargs = None, self._kwargs | {generation.CACHE: cache}
        leg.close()
        self._guessed += leg.builder.counts["guessed_tokens"]
        self._call.report = leg.runner.report(self._chooser.plan.reasons)
        if leg.picks and (self._cache_is_seen or not last):
            leg.runner.hand_back(cache, leg.picks, free)
        for _ in range(0 if last else leg.picks):
            self._kwargs = generation.advance(self._model, self._kwargs, {})
        if not free:
            leg.runner.keep()

    def _note(self, error: torch.OutOfMemoryError) -> None:
        if self._call.repeatable:  # slower steps would give other bits
            raise error
        self._out_of_memory = True
        self._kept.release()
        self._chooser.plan.allows(reason := failure("", error))
        self._kept.warn_once(reason)
