"""The `generate` of an adapted model: checks the call, and sends it to our loop or to the stock one."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import generation
from .._compat.patches import FAST_DECODING
from ..engine.inspection import inspect_model
from ..ops import loader
from ..routing.choice import Choice
from ..sampling.stock import LatePicks, StockSampler
from ..sampling.usual import UsualSampler, are_usual
from ..tuner.passes.recording import remembering
from ..tuner.report import DecodeReport
from ..tuner.state import State, find_state
from ..turns.pinning import install_trunk, pinned, unpadded
from .by_turn import can_route_by_turn, empty_if_stale, label_caches
from .call import STRATEGIES, GenerateCall, require_flags
from .decoder import Decoder
from .eligibility import check_mergeable, why_stock_loop

_LOOP_ARGUMENTS = {"generation_config", "streamer", "logits_processor", "stopping_criteria", "synced_gpus", "tokenizer"}
_LOOP_ARGUMENTS |= {"assistant_tokenizer", "assistant_model", "inputs_tensor"}


class Generate:
    """Stands in for `generate` on the base model, the one place that every way of calling it reaches."""

    def __init__(self, state: State, replaced: Callable[..., Any] | None = None) -> None:
        self.state = state
        self.replaced = replaced
        self._lock = threading.Lock()
        self._callers = 0
        self._training: list[nn.Module] = []

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Generate, (self.state, self.replaced)

    def __call__(
        self,
        *args: Any,
        experts: Any = None,
        adafuse_strategy: str = "auto",
        adafuse_speculate: bool = False,
        adafuse_repeatable: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Transformers' `generate`, with four more arguments; see docs/generation.md."""
        state, model, outer = self.state, self.state.model, self.state.channel.scope.default_choice
        try:
            prompts, inherits = _prompts(args, kwargs), outer is not None and experts is None
            if by_turn := not inherits and can_route_by_turn(state, experts, prompts):
                experts = pinned(state, experts, unpadded(prompts, kwargs.get("attention_mask")), adafuse_repeatable)
            selection = outer if outer is not None and inherits else state.select(experts)
            if by_turn:
                empty_if_stale(state, kwargs, prompts, selection)
            exclusive = adafuse_strategy == "merge_inplace" or kwargs.get("cache_implementation") == "paged"
            stock_generate = self.replaced or functools.partial(type(model).generate, model)
            with state.guard.hold(exclusive), state.lease(selection) as choice:
                rows = 1 if prompts is None else len(prompts)
                if choice is not outer:
                    choice.check_rows(rows)
                call = self._check(adafuse_strategy, adafuse_speculate, adafuse_repeatable, choice, rows, kwargs)
                if adafuse_repeatable and kwargs.get("cache_implementation") == "paged":
                    raise ValueError("For repeatable answers on a paged cache, call `generate_batch` itself.")
                with remembering(state, call.adapter, choice):
                    result = self._run(call, functools.partial(stock_generate, *args, **kwargs))
            label_caches(selection, result, kwargs)
            if by_turn and isinstance(sequences := getattr(result, "sequences", result), Tensor):
                state.kept.note_sampled((row, prompts.shape[1]) for row in sequences)
            return result
        except BaseException:
            if (streamer := kwargs.get("streamer")) is not None:
                streamer.end()  # or its reader would wait for ever
            raise

    def _check(
        self, strategy: str, speculates: bool, repeatable: bool, choice: Choice, rows: int, kwargs: dict[str, Any]
    ) -> GenerateCall:
        if strategy not in STRATEGIES:
            raise ValueError(f"`adafuse_strategy` must be one of {', '.join(map(repr, STRATEGIES))}; got {strategy!r}.")
        require_flags(adafuse_speculate=speculates, adafuse_repeatable=repeatable)
        adapter = self.state.active_adapter()
        call = GenerateCall(self.state, inspect_model(self.state), adapter, strategy, choice, speculates, repeatable)
        if call.adapter is not None and choice.needs_router:
            self.state.require_ready_router(call.adapter)
        if call.merges:
            check_mergeable(call)
        if FAST_DECODING.problem is not None:
            if strategy == "auto":
                warnings.warn(f"{FAST_DECODING.problem} `generate` uses the slower stock loop.", stacklevel=1)
            elif strategy != "off":
                FAST_DECODING.require()
            call.use_stock_loop(FAST_DECODING.problem)
            call.require_alone(rows, FAST_DECODING.problem)
            return call
        custom = self.replaced or kwargs.get("custom_generate") or generation.has_own_sampling_loop(self.state.model)
        if custom or kwargs.get("cache_implementation") == "paged":
            call.use_stock_loop("the call has a decoding loop of its own")
            call.require_alone(rows if custom else 1, "the call has a decoding loop of its own")
        return call

    def _run(self, call: GenerateCall, stock_generate: Callable[[], Any]) -> Any:
        try:
            with (
                self._evaluating(call.inspection.modules),
                self.state.channel.scoped(default_choice=call.choice),
                generation.diverted(self.state.model, functools.partial(self._decode, call)),
            ):
                return stock_generate()
        finally:
            self.state.last.report = call.report

    def _decode(self, call: GenerateCall, stock_loop: Callable[..., Any], input_ids: Tensor, **arguments: Any) -> Any:
        """Takes the place of the stock loop, with its arguments."""
        if reason := call.stock_reason or why_stock_loop(call, arguments):
            call.use_stock_loop(reason)
            call.require_alone(len(input_ids), reason)
            return stock_loop(input_ids, **arguments)
        config, streamer = arguments["generation_config"], arguments.get("streamer")
        model_kwargs = {name: value for name, value in arguments.items() if name not in _LOOP_ARGUMENTS}
        if config.do_sample or generation.searches_beams(config):
            call.require_alone(len(input_ids), "they share their random numbers, or their beams' ranking")
        if generation.searches_beams(config):
            with contextlib.closing(Decoder(call, config, late := LatePicks(input_ids), model_kwargs)) as decoder:
                return generation.search_beams(stock_loop, input_ids, arguments, _Beams(decoder, late))
        sampler = self._sampler(
            input_ids, arguments["logits_processor"], arguments["stopping_criteria"], config, streamer
        )
        with contextlib.closing(Decoder(call, config, sampler, model_kwargs)) as decoder:
            while not sampler.done:
                decoder.advance()
        if streamer is not None:
            streamer.end()
        if config.return_dict_in_generate:
            return generation.result(sampler.input_ids, sampler.scores, sampler.logits, decoder.cache)
        return sampler.input_ids

    def _sampler(self, input_ids: Tensor, *settings: Any) -> StockSampler | UsualSampler:
        """`settings` are the processors, the criteria, the configuration and the streamer."""
        device = input_ids.device
        on_gpu = device == self.state.model.device and loader.may_have_kernels(device)
        usual = on_gpu and input_ids.dtype == torch.long and are_usual(*settings[:3])
        if usual and not isinstance(ops := loader.kernels_for(device), str):
            return UsualSampler(ops, input_ids, *settings)
        return StockSampler(input_ids, *settings)

    @contextlib.contextmanager
    def _evaluating(self, modules: list[nn.Module]) -> Iterator[None]:
        """`Trainer` leaves a model in training mode, where dropout is on and checkpointing may drop the cache."""
        with self._lock:
            self._callers += 1
            self._training += [module for module in modules if module.training]
            for module in self._training:
                module.training = False
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                while self._training and not self._callers:
                    self._training.pop().training = True


class _Beams:
    """The model, as Transformers' beam search needs it."""

    def __init__(self, decoder: Decoder, picks: LatePicks) -> None:
        self._decoder, self._picks = decoder, picks

    def logits_after(self, input_ids: Tensor) -> Tensor:
        self._picks.ask(input_ids)
        while self._picks.logits is None:
            self._decoder.advance()
        return self._picks.logits

    def reorder(self, parents: Tensor) -> Any:
        self._decoder.reorder(parents)
        return self._decoder.cache


def _prompts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = (*args[:1], *(kwargs.get(name) for name in ("inputs", "input_ids", "inputs_embeds")))
    return next((prompts for prompts in given if prompts is not None), None)


def install_generate(state: State) -> None:
    state.model.generate = Generate(state, vars(state.model).get("generate"))
    install_trunk(state)


def remove_generate(state: State) -> None:
    generate = vars(state.model).pop("generate")
    state.trunk.remove()
    state.kept.release()
    if isinstance(generate, Generate) and generate.replaced is not None:
        state.model.generate = generate.replaced


def last_decode(model: nn.Module) -> DecodeReport | None:
    """What this thread's last `generate` or `generate_batch` on `model` used, and why; `None` before its first."""
    return find_state(model).last.report


def release_caches(model: nn.Module) -> None:
    """Free the CUDA graphs and buffers that `generate` keeps between calls. The next call builds them again."""
    find_state(model).kept.release()
