"""Runs the model for the decoding loop, on the fastest rows that work."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat import generation
from ..engine.engine import failure
from ..schedule.guesser import LONGEST_CONTEXT, Guesser
from ..tuner.report import DecodeReport
from .call import GenerateCall
from .choosing import Chooser
from .dense import DenseRows
from .dense_cache import empty_out
from .eager import EagerRows
from .guessing import Guesses
from .paged import PagedRows

T = TypeVar("T")


class Decoder:
    """The engine reads the prompt if it can, and else the stock model does. Running out of memory ends in eager steps.

    Attributes:
        cache: Transformers' cache. If the caller can see it, `close` brings it up to date.
        guesses: If the call checks any. The loop tells it each token.
    """

    def __init__(self, call: GenerateCall, config: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> None:
        self._call, self._config, self._kwargs = call, config, model_kwargs
        self._model, self._scope = call.state.model, call.state.channel.scope
        self._replay = None if call.adapter is None else self._scope.replay
        self.cache = model_kwargs[generation.CACHE]
        self._cache_is_seen = config.return_dict_in_generate or generation.is_callers_cache(self.cache)
        most_steps = max(1, config.max_length - input_ids.shape[1] - 1)
        self._chooser = Chooser(call, config, len(input_ids), most_steps, self.cache, self._cache_is_seen)
        self._position_limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        self._exits = contextlib.ExitStack()
        self._rows: PagedRows | DenseRows | EagerRows | None = None
        self._out_of_memory = False
        self._lent = False  # to the model's own code, for one step
        self._columns = 0  # that the cache holds, padding included
        self._kwargs_behind = 0  # tokens that `_kwargs` has not been extended by
        self._steps, self.guesses = 0, None
        if most := self._chooser.most_guesses:
            longest = min(config.max_matching_ngram_size or LONGEST_CONTEXT, 4 * LONGEST_CONTEXT)
            memory = call.state.kept.successors if call.speculates else None
            guesser = Guesser(input_ids[0].tolist(), most, longest, memory, call.choice)
            self.guesses = Guesses(guesser, self._model.config.get_text_config())

    def prefill(self, input_ids: Tensor) -> Tensor:
        """The logits after the prompt."""
        if (logits := self._unless_out_of_memory(lambda: self._read_on_engine(input_ids))) is not None:
            return logits
        self._call.head_start.close()
        repeatable = not self.cache.get_seq_length()
        try:
            outputs = generation.prefill(self._model, input_ids, self._config, dict(self._kwargs))
        except torch.OutOfMemoryError:
            if not (self._call.state.kept.release() and repeatable):  # what earlier calls left must not cost this one
                raise
            outputs = None
        if outputs is None:
            empty_out(self.cache)
            outputs = generation.prefill(self._model, input_ids, self._config, dict(self._kwargs))
        self._kwargs = generation.advance(self._model, self._kwargs, outputs)
        self.cache = self._kwargs[generation.CACHE]
        return outputs.logits[:, -1]

    def can_run_ahead(self, input_ids: Tensor) -> bool:
        """Whether a step is cheap to launch, likely to be needed, and harmless if it isn't."""
        if (rows := self._rows) is None or not rows.runs_ahead or self._replay is not None:
            return False
        if self.guesses is not None and self.guesses.needs_token and isinstance(rows, PagedRows):
            return False
        limit = math.inf if rows.fused else self._position_limit or math.inf  # learned positions end there
        return input_ids.shape[1] < self._config.max_length and self._columns < limit

    def step(self, input_ids: Tensor) -> Tensor:
        """The logits after the last token of `input_ids`."""
        if self._lent and isinstance(self._rows, EagerRows):
            self._rows.linears.finish()
            self._kwargs, self._kwargs_behind, self._rows, self._lent = self._rows.model_kwargs, 0, None, False
        rows = self._rows or self._start(input_ids)
        if isinstance(rows, PagedRows) and rows.may_read_again:
            rows.linears.finish()
            rows.append_to(self.cache, self._columns)
            rows.keep()
            rows, self._lent = self._begin(self._eager()), True
        if not isinstance(rows, EagerRows):
            try:
                rows.make_room()
            except torch.OutOfMemoryError as error:
                self._note(error)
                rows.linears.finish()
                rows.append_to(self.cache, self._columns, free=True)
                rows = self._begin(self._eager())
        if self.guesses is not None:
            if isinstance(rows, PagedRows):
                return self.guesses.step(rows, input_ids)
            self._chooser.plan.allows(None if self._lent else "guesses need a paged cache")
        if not isinstance(rows, EagerRows):
            return rows.step(input_ids, None if self._replay is None else self._replay.take_one(input_ids.device))
        logits = rows.step(input_ids)
        self.cache = rows.model_kwargs[generation.CACHE]
        return logits

    def accept(self, input_ids: Tensor) -> None:
        """Count the last step, which the loop has found that it needed."""
        self._steps += 1
        self._columns += 1
        self._kwargs_behind += 1
        if self._scope.records and self._rows is not None and self._rows.routes is not None:
            ids, weights = (part[: len(input_ids), None] for part in self._rows.routes.joined())
            for record in self._scope.records:
                record._add(ids, weights, input_ids[:, -1:])

    def close(self) -> None:
        with self._exits:
            if (rows := self._rows) is None:
                strategy = "gather" if self._call.strategy == "auto" else self._call.strategy
                reason = "the call ended with the prompt's pass, before any decoding step"
                self._call.report = DecodeReport(strategy, reason=reason)
                return
            rows.linears.finish()
            self._call.report = rows.report(self._chooser.plan.reasons)
            if self.guesses is not None and (kept := self.guesses.kept):
                self._call.report = replace(self._call.report, tokens_per_step=self._steps / (self._steps - kept))
            if not isinstance(rows, EagerRows):
                if self._cache_is_seen:
                    rows.append_to(self.cache, self._columns)
                rows.keep()

    def _read_on_engine(self, input_ids: Tensor) -> Tensor | None:
        if (found := self._chooser.for_prompt(generation.first_inputs(self._model, input_ids, self._kwargs))) is None:
            return None
        (rows, prompt), records = found, self._scope.records
        forced = None if self._replay is None else self._replay.take(input_ids.shape[1], torch.device("cpu"))
        logits, routes = rows.read(prompt, forced, bool(records), self._call.head_start)
        for record in records if routes is not None else ():
            record._add(*routes, torch.from_numpy(prompt.tokens).masked_fill(~torch.from_numpy(prompt.real), -1))  # type: ignore
        self._rows, self._columns, self._kwargs_behind = rows, input_ids.shape[1], 1
        return logits

    def _start(self, input_ids: Tensor) -> PagedRows | DenseRows | EagerRows:
        """After the stock model has read the prompt."""
        self._exits.enter_context(generation.decoding_mode(self._model))
        inputs = generation.next_inputs(self._model, input_ids, self._kwargs)
        if (rows := self._unless_out_of_memory(lambda: self._chooser.after_prompt(inputs))) is None:
            self._lent = inputs.get(generation.CACHE) is None and self._chooser.plan.layout is not None
            return self._begin(self._eager())
        self._columns = int(self.cache.get_seq_length())
        if not self._cache_is_seen:
            empty_out(self.cache)
        return self._begin(rows)

    def _begin(self, rows: PagedRows | DenseRows | EagerRows) -> PagedRows | DenseRows | EagerRows:
        self._rows = rows
        rows.linears.begin(self._chooser.choice)
        return rows

    def _eager(self) -> EagerRows:
        for _ in range(self._kwargs_behind):
            self._kwargs = generation.advance(self._model, self._kwargs, {})
        return self._chooser.eager(self._kwargs)

    def _unless_out_of_memory(self, attempt: Callable[[], T]) -> T | None:
        """What earlier calls left must not cost this one, so it is freed for a second attempt."""
        while not self._out_of_memory:
            try:
                return attempt()
            except torch.OutOfMemoryError as error:
                if not self._call.state.kept.release():
                    self._note(error)
        return None

    def _note(self, error: torch.OutOfMemoryError) -> None:
        self._out_of_memory = True
        self._call.state.kept.release()
        self._chooser.plan.allows(reason := failure("", error))
        self._call.state.kept.warn_once(reason)
