"""Picks the way that a call's steps run: on the engine, on a dense cache, or eagerly."""

import functools
from types import ModuleType
from typing import Any

import numpy
import torch

from .._compat import generation
from ..engine.executors.linears import SMALL_STEP, Linears
from ..engine.graphs import lasting_tensors
from ..engine.layout import windows_of
from ..engine.plan import Plan
from ..engine.routes import Routes, width_for
from ..ops import reference
from ..schedule.guesser import MOST_GUESSES
from .call import GenerateCall
from .dense import DenseRows
from .eager import EagerRows
from .eligibility import as_text, why_not_dense, why_not_paged, why_not_plain_inputs, why_own_cache
from .merges import Merge, MergeInPlace
from .paged import PagedRows, Prompt, Start


class Chooser:
    """Builds the rows of one call, or takes idle ones over. `plan.reasons` collects why faster ones are missing."""

    def __init__(self, call: GenerateCall, config: Any, rows: int, most_steps: int, cache: Any, seen: bool) -> None:
        """`seen` says whether the caller can see `cache`, which is Transformers'."""
        self._keeps_all, self._seen = seen and not any(windows_of(cache)), seen
        self.plan = Plan(call.state, call.inspection, call.strategy)
        self.choice = call.choice.spread_over(rows)
        self._call, self._state, self._rows, self._most_steps = call, call.state, rows, most_steps
        replay = call.state.channel.scope.replay
        top_k = 1 if call.adapter is None else call.state.config(call.adapter).top_k
        self._width = width_for(max(self.choice.width, 0 if replay is None else replay.ids.shape[-1]), top_k)
        self.most_guesses = self._count_guesses(config, replay is not None)
        self._merges = call.merges and self.plan.allows("adapters are disabled" if call.adapter is None else None)
        self._strategy_key = (call.strategy, self.choice.needs_router, self._width) if self._merges else None
        compiles = config.compile_config is not None and not config.disable_compile and not call.merges
        self._compile_options = config.compile_config.to_dict() if compiles and self.plan.has_graphs else None

    def for_prompt(self, inputs: dict[str, Any]) -> tuple[PagedRows, Prompt] | None:
        """The engine, if it can read the prompt too. Else the stock model does, and `after_prompt` takes over."""
        inputs = as_text(self._state.model, inputs)
        if self._merges or why_not_plain_inputs(inputs) or inputs[generation.CACHE].get_seq_length():
            return None
        tokens, mask, layout = inputs.get("input_ids"), inputs.get("attention_mask"), self.plan.layout
        if tokens is None or layout is None or why_not_paged(layout, inputs):
            return None
        if tokens.shape[1] > (layout.prompt_limit or tokens.shape[1]) or (
            mask is not None and mask.shape != tokens.shape
        ):
            return None
        if not (prompt := Prompt.of(inputs)).real[:, -1].all():  # the logits after padding are the stock model's own
            return None
        rows = self._paged(prompt.real, (prompt.positions[:, -1] + 1).tolist())
        return None if rows is None else (rows, prompt)

    def after_prompt(self, inputs: dict[str, Any]) -> PagedRows | DenseRows | None:
        """Rows that hold a copy of Transformers' cache. `inputs` are the stock loop's for the first decoding step."""
        if self._merges and self.choice.needs_router and self._rows > 1:
            raise ValueError(
                f'`adafuse_strategy="{self._call.strategy}"` needs one route for the whole batch, but the router would '
                f'choose for each of {self._rows} rows. Pin `experts=`, or use "gather".'
            )
        inputs = as_text(self._state.model, inputs)
        plan, cache, mask = self.plan, inputs.get(generation.CACHE), inputs.get("attention_mask")
        if not plan.allows(why_own_cache(inputs)):
            return None
        if plan.layout is not None and plan.allows(why_not_paged(plan.layout, inputs)):
            shape = (self._rows, cache.get_seq_length())  # type: ignore[union-attr]
            real = numpy.ones(shape, bool) if mask is None else (mask[:, : shape[1]] != 0).cpu().numpy()
            if (rows := self._paged(real, inputs["position_ids"][:, -1].expand(self._rows).tolist())) is not None:
                rows.load(cache)
                return rows
        if plan.has_graphs and plan.allows(why_not_dense(self._state.model, plan.layout, cache)):
            return next(filter(None, (self._dense(ops, inputs) for ops in plan.all_ops)), None)
        return None

    def eager(self, model_kwargs: dict[str, Any]) -> EagerRows:
        """Launched from Python one by one, our kernels gain nothing over PyTorch's."""
        linears = self._new_linears(reference if self._call.strategy == "auto" else self.plan.ops)
        return EagerRows(linears, self._new_routes(), self.choice, model_kwargs)

    def _paged(self, real: numpy.ndarray, positions: list[int]) -> PagedRows | None:
        plan, layout = self.plan, self.plan.layout
        assert layout is not None
        slides = any(layer.window and layer.window <= real.shape[1] + self._most_steps for layer in layout.layers)
        if (slides or layout.is_recurrent) and (real[:, :-1] & ~real[:, 1:]).any():  # the engine skips padding
            plan.allows("its prompts have padding between their tokens, which its windows or its states count")
            return None
        if (path := plan.path(self._rows)) is None or (self._compile_options is not None and not path.fused):
            return None
        if (engine := self._call.head_start.take(key := (plan.key, path, self._strategy_key))) is None:
            with lasting_tensors():
                engine = plan.new_engine(path, self._new_linears(path.ops))
        window = None if self._keeps_all else layout.window
        may_run_ahead = not (self._seen and layout.is_recurrent)
        start = Start(self.choice, real, positions, self._most_steps, window, may_run_ahead, self.most_guesses)
        return PagedRows(engine, key, layout, start)

    def _dense(self, ops: ModuleType, inputs: dict[str, Any]) -> DenseRows | None:
        shapes = tuple((one.keys.shape[:2], one.keys.dtype, one.is_sliding) for one in inputs[generation.CACHE].layers)
        subject = (ops, self._strategy_key, self._width, len(self.choice.stacked), shapes, repr(self._compile_options))
        subject += (inputs.get("position_ids") is None,)  # type: ignore[assignment]
        if (rows := self._state.kept.take(key := (self.plan.key, subject))) is None:
            with lasting_tensors():
                rows = DenseRows(key, self._new_linears(ops), self._new_routes(), inputs, self._compile_options)
        rows.load(inputs, self.choice, self._most_steps)
        return (
            rows if self.plan.passes(subject, "captured", functools.partial(rows.check, inputs, self.choice)) else None
        )

    def _count_guesses(self, config: Any, replays: bool) -> int:
        most = config.prompt_lookup_num_tokens
        for name in ("prompt_lookup_num_tokens", "max_matching_ngram_size") if most is not None else ():
            if (value := getattr(config, name)) is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(f"`{name}` must be a positive integer; got {value!r}.")
        most = min(most or MOST_GUESSES * self._call.speculates, SMALL_STEP - 1)
        objection = "it replays a route" if replays else "its rows advance together" if self._rows > 1 else None
        return most if most and self.plan.allows(objection and f"{objection}, so nothing is guessed") else 0

    def _new_linears(self, ops: ModuleType) -> Linears:
        if not self._merges:
            return self.plan.new_linears(ops)
        kind = Merge if self._call.strategy == "merge" else MergeInPlace
        return kind(self._state, self._call.adapter, ops, self._width)

    def _new_routes(self) -> Routes:
        dtype: torch.dtype = self._state.model.dtype
        return Routes.empty(self._rows, self._width, len(self.choice.stacked), self.plan.device, dtype)
