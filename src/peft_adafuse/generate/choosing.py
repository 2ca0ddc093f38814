"""Picks what runs the next leg of a call: the engine, a dense cache, or eager steps."""

import contextlib
import functools
from types import ModuleType
from typing import Any

import torch

from .._compat import generation
from ..engine.engine import Engine
from ..engine.executors.dense import DenseExecutor
from ..engine.executors.eager import EagerExecutor
from ..engine.executors.linears import SMALL_STEP, Linears
from ..engine.graphs import lasting_tensors
from ..engine.layout import Layout, windows_of
from ..engine.plan import Plan
from ..engine.routes import Routes, width_for
from ..ops import reference
from ..sampling.trees import LONGEST_MATCH, GuessRules, Successors
from ..schedule.building.guesser import MOST_GUESSES, Guesser
from ..schedule.building.lockstep import UNLIMITED
from ..schedule.runner import guess_rules
from ..schedule.sequence import Sequence
from .call import GenerateCall
from .eligibility import as_text, why_not_dense, why_not_paged, why_own_cache
from .leg import Leg, Picker
from .merges import Merge, MergeInPlace
from .paged import PagedRunner
from .rows import Prompt, rows_of


class Chooser:
    """Builds the runners of one call, or takes idle ones over. `plan.reasons` collects why faster ones are missing.

    Args:
        seen: Whether the caller can see Transformers' cache.
        exits: Is closed when the call ends.
    """

    def __init__(
        self, call: GenerateCall, config: Any, picker: Picker, seen: bool, exits: contextlib.ExitStack
    ) -> None:
        self._call, self._state, self._config, self._picker = call, call.state, config, picker
        self._rows, self._seen, self._exits = len(picker.input_ids), seen, exits
        self._text_config = call.state.model.config.get_text_config()
        self.plan = Plan(call.state, call.inspection, call.strategy, call.repeatable)
        self.choice = call.choice.spread_over(self._rows)
        self._replay = replay = call.state.channel.scope.replay
        top_k = 1 if call.adapter is None else call.state.config(call.adapter).top_k
        self._width = width_for(max(self.choice.width, 0 if replay is None else replay.ids.shape[-1]), top_k)
        self._most_guesses = self._count_guesses()
        self._merges = call.merges and self.plan.allows("adapters are disabled" if call.adapter is None else None)
        self._strategy_key = (call.strategy, self.choice.needs_router, self._width) if self._merges else None
        compiles = config.compile_config is not None and not config.disable_compile and not call.merges
        self._compile_options = config.compile_config.to_dict() if compiles and self.plan.has_graphs else None

    def fast_leg(self, inputs: dict[str, Any]) -> Leg | None:
        """One that starts with the stock loop's next `inputs`. Only the engine can start with a prompt."""
        plan, decoding = self.plan, self._picker.count > 0
        if self._merges and decoding and self.choice.needs_router and self._rows > 1:
            raise ValueError(
                f'`adafuse_strategy="{self._call.strategy}"` needs one route for the whole batch, but the router would '
                f'choose for each of {self._rows} rows. Pin `experts=`, or use "gather".'
            )
        if (self._merges and not decoding) or self.reads_again(inputs):
            return None
        inputs, allows = as_text(self._state.model, inputs), plan.allows if decoding else lambda reason: not reason
        if not allows(why_own_cache(inputs, decoding)):
            return None
        layout = plan.layout
        if layout is not None and allows(why_not_paged(layout, inputs)) and (leg := self._paged(layout, inputs)):
            return leg
        if not decoding or not plan.has_graphs or not plan.allows("beams need pages" * self._picker.picks_late):
            return None
        if not plan.allows(why_not_dense(self._state.model, layout, inputs[generation.CACHE])):
            return None
        self._exits.enter_context(generation.decoding_mode(self._state.model))
        return next(filter(None, (self._dense(ops, inputs) for ops in plan.all_ops)), None)

    def reads_again(self, inputs: dict[str, Any]) -> bool:
        """Whether the model starts over for this one step, as with LongRoPE."""
        return inputs.get(generation.CACHE) is None and self.plan.layout is not None

    def eager_leg(self, model_kwargs: dict[str, Any]) -> Leg:
        """Launched from Python one by one, our kernels gain nothing over PyTorch's."""
        self._exits.enter_context(generation.decoding_mode(self._state.model))
        linears = self._new_linears(reference if self._call.strategy == "auto" else self.plan.ops)
        executor = EagerExecutor(linears, self._new_routes(), self.choice, model_kwargs, lambda: self._picker.input_ids)
        return self._unpaged_leg(executor, UNLIMITED, runs_ahead=False)

    def _paged(self, layout: Layout, inputs: dict[str, Any]) -> Leg | None:
        plan, cache = self.plan, inputs[generation.CACHE]
        prompt, most = Prompt.of(inputs, int(cache.get_seq_length())), self._steps_left
        real, last = prompt.real, int(prompt.positions[:, -1].max())
        if not real[:, -1].all():  # the logits after padding are the stock model's own
            return None
        slides = any(layer.window and layer.window < real.shape[1] + most for layer in layout.layers)
        if (slides or layout.is_recurrent) and (real[:, :-1] & ~real[:, 1:]).any():  # the engine skips padding
            plan.allows("its prompts have padding between their tokens, which its windows or its states count")
            return None
        if (path := plan.path(self._rows)) is None or (self._compile_options is not None and not path.fused):
            return None
        key = plan.key, path, self._strategy_key, plan.repeatable
        if (engine := self._state.kept.take(key, Engine)) is None:
            with lasting_tensors():
                engine = plan.new_engine(path, self._new_linears(path.ops))

        is_long = layout.rotary_limit is not None and last >= layout.rotary_limit  # the longest row decides for all
        most = most if layout.rotary_limit is None or is_long else min(most, layout.rotary_limit - last)
        most, is_safe = (most, True) if path.fused else self._within_positions(most, real.shape[1])
        rows = rows_of(prompt, self.choice, most)
        for row in rows:
            row.long = is_long
        keeps_all = layout.window is not None and self._seen and not any(windows_of(cache))
        apart = plan.runs_apart(path)
        runner = PagedRunner(engine, key, layout, prompt, rows, UNLIMITED if keeps_all else layout.window, apart)
        guessing = self._guessing(engine, rows[0]) if self._most_guesses and is_safe and not apart else None
        is_safe &= not (self._seen and layout.is_recurrent)  # a step can't be taken back out of a state
        runs_ahead = is_safe and engine.graphs is not None and self._replay is None
        records = self._state.channel.scope.records
        drops = not (self._seen or self._replay or any(record.has_ended_rows for record in records))
        leg = Leg(runner, self._picker, prompt, rows, runs_ahead, runner.builder, guessing, drops)
        runner.load(cache)
        return leg

    def _dense(self, ops: ModuleType, inputs: dict[str, Any]) -> Leg | None:
        cache = inputs[generation.CACHE]
        shapes = tuple((one.keys.shape[:2], one.keys.dtype, one.is_sliding) for one in cache.layers)
        subject = (ops, self._strategy_key, self._width, len(self.choice.stacked), shapes, repr(self._compile_options))
        subject += (inputs.get("position_ids") is None,)  # type: ignore[assignment]
        if (executor := self._state.kept.take(key := (self.plan.key, subject), DenseExecutor)) is None:
            with lasting_tensors():
                executor = DenseExecutor(key, self._new_linears(ops), self._new_routes(), inputs, self._compile_options)
        most, is_safe = self._within_positions(self._steps_left, int(cache.get_seq_length()) + 1)
        executor.load(inputs, self.choice, most)
        if not self.plan.passes(subject, "captured", functools.partial(executor.check, inputs, self.choice)):
            return None
        return self._unpaged_leg(executor, most, is_safe and self._replay is None)

    def _unpaged_leg(self, executor: DenseExecutor | EagerExecutor, most: int, runs_ahead: bool) -> Leg:
        self.plan.allows("guesses need a paged cache" * bool(self._most_guesses))
        prompt = Prompt.ending(self._picker.input_ids)
        return Leg(executor, self._picker, prompt, rows_of(prompt, self.choice, most), runs_ahead)

    @property
    def _steps_left(self) -> int:
        return max(1, self._config.max_length - self._picker.input_ids.shape[1])

    def _within_positions(self, most: int, columns: int) -> tuple[int, bool]:
        """A leg ends where learned positions would. Also whether it is before that, so that a spare step is safe."""
        limit = getattr(self._text_config, "max_position_embeddings", None) or UNLIMITED
        return (min(most, limit - columns + 1), True) if columns <= limit else (most, False)

    def _guessing(self, engine: Engine, row: Sequence) -> GuessRules:
        """Gives `row` its guesser."""
        kept, origin = self._state.kept, self._call.choice if self._call.speculates else None
        if not isinstance(kept.successors, Successors) or kept.successors.device != self.plan.device:
            kept.successors = Successors(self.plan.device)
        rules = guess_rules(engine, kept.successors)
        text = [token for token in self._picker.input_ids[0].tolist() if 0 <= token < rules.vocabulary]
        row.guesser = Guesser(text, origin, self._most_guesses)
        return rules._replace(longest_match=min(self._config.max_matching_ngram_size or LONGEST_MATCH, 16))

    def _count_guesses(self) -> int:
        config, most = self._config, self._config.prompt_lookup_num_tokens
        for name in ("prompt_lookup_num_tokens", "max_matching_ngram_size") if most is not None else ():
            if (value := getattr(config, name)) is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(f"`{name}` must be a positive integer; got {value!r}.")
        most = min(most or MOST_GUESSES * self._call.speculates, SMALL_STEP - 1)
        objection = "it replays a route" if self._replay else "its rows advance together" if self._rows > 1 else None
        return most if most and self.plan.allows(objection and f"{objection}, so nothing is guessed") else 0

    def _new_linears(self, ops: ModuleType) -> Linears:
        if not self._merges:
            return self.plan.new_linears(ops)
        kind = Merge if self._call.strategy == "merge" else MergeInPlace
        return kind(self._state, self._call.adapter, ops, self._width)

    def _new_routes(self) -> Routes:
        dtype: torch.dtype = self._state.model.dtype
        return Routes.empty(self._rows, self._width, len(self.choice.stacked), self.plan.device, dtype)
