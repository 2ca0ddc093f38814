"""Runs the model for the decoding loop, on the fastest path of the plan that works."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from .._compat import generation
from .cache import empty_out
from .call import DecodeReport, GenerateCall
from .check import StockStep
from .fingerprint import fingerprint
from .fused import FusedStep
from .gather import Gather
from .generic import GenericStep
from .kept import SessionPool
from .plan import Path, Plan
from .session import Session, lasting_tensors

HEADROOM = 256
"""Slots to reserve beyond the prompt. The cache grows from there, so a huge `max_length` costs nothing up front."""
COMPILED_HEADROOM = 2048
"""Growing under Inductor means compiling again."""


class Decoder:
    """The prompt goes through the stock model and its own cache. Steps then use a session, or else that cache.

    Attributes:
        cache: Transformers' cache. If the caller can see it, `close` brings it up to date.
    """

    def __init__(self, call: GenerateCall, pool: SessionPool, config: Any, model_kwargs: dict[str, Any]) -> None:
        self._call, self._pool, self._config, self._kwargs = call, pool, config, model_kwargs
        self._model, self._channel = call.state.model, call.state.channel
        self.cache = model_kwargs[generation.CACHE]
        self._cache_is_seen = config.return_dict_in_generate or generation.is_callers_cache(self.cache)
        self._position_limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        self._exits = contextlib.ExitStack()
        self._plan: Plan | None = None
        self._engine: Gather | None = None
        self._session: Session | None = None
        self._session_key: Any = None
        self._length = 0
        self._most_steps = 0
        self._graph_steps = 0
        strategy = "gather" if call.strategy == "auto" else call.strategy
        call.report = DecodeReport(strategy, reason="the call ended with the prompt's pass, before any decoding step")

    def prefill(self, input_ids: Tensor) -> Tensor:
        logits, repeatable = None, not self.cache.get_seq_length()
        while logits is None:
            try:
                logits = generation.prefill(self._model, input_ids, self._config, dict(self._kwargs)).logits[:, -1]
            except torch.OutOfMemoryError:
                if not (self._pool.release() and repeatable):  # what earlier calls left must not cost this one
                    raise
                empty_out(self.cache)
        self._kwargs = generation.advance(self._model, self._kwargs)
        self._length = self.cache.get_seq_length()
        self._most_steps = max(1, self._config.max_length - input_ids.shape[1] - 1)
        self._exits.enter_context(generation.decoding_mode(self._model))
        return logits

    def can_run_ahead(self, input_ids: Tensor) -> bool:
        """Whether a step is cheap to launch, likely to be needed, and harmless if it isn't."""
        if (session := self._session) is None or self._channel.scope.replay is not None:
            return False
        limit = math.inf if session.step.fused else self._position_limit or math.inf  # learned positions end there
        return input_ids.shape[1] < self._config.max_length and self._length < min(session.cache.capacity, limit)

    def step(self, input_ids: Tensor) -> Tensor:
        """The logits after the last token of `input_ids`."""
        if self._plan is None:
            self._start(input_ids)
        elif self._session is not None and self._length == self._session.cache.capacity:
            self._grow(self._session)
        engine, replay = self._engine, self._channel.scope.replay
        assert engine is not None
        if replay is not None and self._call.adapter is not None:
            engine.force(*(part[:, 0] for part in replay.take(1, engine.device)))
        if self._session is not None:
            self._session.tokens.copy_(input_ids[:, -1])
            return self._session.advance()
        inputs = generation.next_inputs(self._model, input_ids, self._kwargs)
        engine.before_step()
        with engine.stepping():
            logits = self._model(**inputs, return_dict=True).logits[:, -1]
        self._kwargs = generation.advance(self._model, self._kwargs)
        return logits

    def accept(self, input_ids: Tensor) -> None:
        """Count the last step, which the loop has found that it needed."""
        assert self._engine is not None
        self._length += 1
        self._graph_steps += self._session is not None
        for record in self._channel.scope.records:
            ids, weights = (
                torch.cat(parts, -1) for parts in zip(self._engine.route, *self._engine.stacked, strict=True)
            )
            record._add(ids[:, None], weights[:, None], input_ids[:, -1:])

    def close(self) -> None:
        engine, session = self._engine, self._session
        with self._exits:
            if engine is None or self._plan is None:
                return
            engine.finish()
            reason = "; ".join(dict.fromkeys(self._plan.reasons)) or None
            fused = session is not None and session.step.fused
            self._call.report = DecodeReport(engine.strategy, engine.launched, session is not None, fused, reason)
            if session is None:
                return
            if self._cache_is_seen:
                session.cache.append_to(self.cache, self._length)
            if engine.device.type == "cuda":  # the next user may be on another stream
                torch.cuda.current_stream(engine.device).synchronize()
            if session.captured:
                self._pool.keep(self._session_key, session)

    def _start(self, input_ids: Tensor) -> None:
        inputs = generation.next_inputs(self._model, input_ids, self._kwargs)
        self._plan = plan = Plan(self._call, self._pool, inputs, self._config)
        if plan.paths[0].graph:
            model_key = fingerprint(self._model, plan.device)
            self._pool.follow(model_key.memory)
            stock = StockStep(self._call.state, inputs)
            for path in plan.paths[:-1]:
                key = (model_key, plan.engine_key, path, None if path.fused else repr(plan.compile_options))
                if self._try_graph(plan, path, key, inputs, stock):
                    return
        self._start_eager(plan)

    def _start_eager(self, plan: Plan) -> None:
        self._engine = plan.new_engine(plan.paths[-1])
        self._engine.begin(plan.choice)

    def _try_graph(self, plan: Plan, path: Path, key: Any, inputs: dict[str, Any], stock: StockStep) -> bool:
        if key in self._pool.failures:
            plan.reasons.append(self._pool.failures[key])
            return False
        try:
            self._start_graph(plan, path, key, inputs, stock)
        except Exception as error:
            if self._engine is not None:
                self._engine.finish()
            self._engine = self._session = None
            if self._call.strategy != "auto" and isinstance(error, getattr(path.ops, "KernelError", ())):
                raise
            reason = self._note_failure(plan, path.fused, error)
            if not isinstance(error, torch.OutOfMemoryError):
                self._pool.failures[key] = reason
            return False
        if not self._cache_is_seen:
            empty_out(self.cache)
        return True

    def _start_graph(self, plan: Plan, path: Path, key: Any, inputs: dict[str, Any], stock: StockStep) -> None:
        shapes = tuple((layer.keys.shape[:2], layer.keys.dtype, layer.is_sliding) for layer in self.cache.layers)
        self._session_key = key = (key, shapes, inputs.get("position_ids") is None)
        if unverified := key not in self._pool.verified:
            stock.run()  # before a merge changes the weights
        if (session := self._pool.take(key)) is None:
            with lasting_tensors():
                step = FusedStep(self._model) if path.fused else GenericStep(self._model, inputs, plan.compile_options)
                session = Session(plan.new_engine(path), step, self.cache, self._pool.take_retired())
        headroom = HEADROOM if path.fused or plan.compile_options is None else COMPILED_HEADROOM
        session.reserve(self._length + min(headroom, self._most_steps))
        session.cache.load(self.cache, inputs.get("attention_mask"), wipe=not path.fused)
        session.cache.length.fill_(self._length)
        session.tokens.copy_(inputs["input_ids"][:, -1])
        positions = inputs.get("position_ids")
        session.positions.copy_(session.cache.length if positions is None else positions[:, -1])

        self._engine = engine = session.engine
        engine.begin(plan.choice)
        if unverified:
            engine.force(*stock.route)
            stock.compare(session.rehearse())
            engine.follow(plan.choice)
            self._pool.verified.add(key)
        elif not session.captured:
            session.rehearse()
        if not session.captured:
            session.capture()
        self._session = session

    def _grow(self, session: Session) -> None:
        """If there is no room for that, go on without a graph, on Transformers' cache."""
        assert self._plan is not None
        try:
            session.reserve(self._length + 1)
            session.rehearse()
            session.capture()
            return
        except RuntimeError as error:
            self._note_failure(self._plan, session.step.fused, error)
        session.engine.finish()
        session.cache.append_to(self.cache, self._length, free=True)
        self._session = None
        for _ in range(self._graph_steps):
            self._kwargs = generation.advance(self._model, self._kwargs)
        self._start_eager(self._plan)

    def _note_failure(self, plan: Plan, fused: bool, error: Exception) -> str:
        if isinstance(error, torch.OutOfMemoryError):
            self._pool.release()
            reason = "the GPU has no memory left for a CUDA graph's cache"
        else:
            reason = f"the {'fused' if fused else 'captured'} step failed ({type(error).__name__}: {error})"
        plan.reasons.append(reason)
        self._pool.warn_once(reason)
        return reason
