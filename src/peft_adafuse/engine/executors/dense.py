"""Decoding steps in a CUDA graph with the model's own attention, for models that can't be paged and for Inductor."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..._compat import generation
from ...routing.choice import Choice
from ...routing.record import RoutingRecord
from ...tuner.passes.recording import replay_routing
from ...tuner.report import DecodeReport, joined
from ..cache import HEADROOM
from ..checking.rounding import Yardstick
from ..engine import Result, failure
from ..graphs import CaptureError, DeviceConstants, Graphs, lasting_tensors, uncached_autocast
from ..routes import Routes
from ..step import Step
from .dense_cache import DenseCache, UnchangedCache, capacity_for
from .linears import Linears

COMPILED_HEADROOM = 2048
"""Growing under Inductor means compiling again."""
_MODES_WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class DenseExecutor:
    """A captured step for a fixed number of rows, with the memory that it reads and writes. It lasts between calls.

    Args:
        inputs: What the stock loop would give the model for a step; only its keys and its cache's shapes matter.
        compile_options: Those of a `CompileConfig`, to have Inductor fuse the model's small kernels.
    """

    def __init__(
        self, key: Hashable, linears: Linears, routes: Routes, inputs: dict[str, Any], compile_options: Any
    ) -> None:
        self._key, self.linears, self.routes, self._model = key, linears, routes, linears.state.model
        self._cache = DenseCache(inputs[generation.CACHE])
        self._tokens = torch.zeros(len(routes.routed), 1, dtype=torch.long, device=linears.device)
        self._positions = torch.zeros_like(self._tokens)
        self._inputs: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in inputs else {}
        self._inputs |= {} if inputs.get("position_ids") is None else {"position_ids": self._positions}
        self._graphs = Graphs(linears.device, linears.state.kept.take_retired())
        self._logits: Tensor | None = None
        self._uncapturable: list[str] = []
        self._length = 0
        self._forward, self._headroom = self._model.__call__, HEADROOM
        self._mode: contextlib.AbstractContextManager = DeviceConstants()
        if compile_options is not None:
            mode = _MODES_WITHOUT_GRAPHS.get(compile_options["mode"], compile_options["mode"])  # the graph is ours
            options = compile_options | {"mode": None if mode == "default" else mode}
            self._forward, self._headroom = torch.compile(self._model.__call__, **options), COMPILED_HEADROOM
            self._mode = contextlib.nullcontext()

    def load(self, inputs: dict[str, Any], choice: Choice, most_steps: int) -> None:
        """Take over the call whose first step has these inputs."""
        source, positions = inputs[generation.CACHE], inputs.get("position_ids")
        self._length = self._loaded = source.get_seq_length()
        self._choice = choice
        self._reserve(self._length + min(self._headroom, most_steps))
        self._cache.load(source, inputs.get("attention_mask"))
        self._tokens.copy_(inputs["input_ids"])
        self._positions.copy_(self._cache.length if positions is None else positions)
        self.routes.follow(choice)

    def check(self, inputs: dict[str, Any], choice: Choice) -> None:
        """Compare the first step with the stock model's, on the same route. It leaves no trace in either cache."""
        state, record = self.linears.state, RoutingRecord([])

        def stock_step() -> Any:
            return self._model(
                **inputs | {generation.CACHE: UnchangedCache(inputs[generation.CACHE])}, return_dict=True
            )

        def on_the_same_route() -> Any:
            route = record.ids[..., :width], record.weights[..., :width]
            with state.channel.scoped(records=()), replay_routing(state.model, *route):
                return stock_step()

        with state.channel.scoped(records=(record,), replay=None):
            stock = Yardstick(state, stock_step(), on_the_same_route)
        width = record.ids.shape[-1] - len(choice.stacked)
        self.routes.force((record.ids[:, -1, :width], record.weights[:, -1, :width]))
        self.linears.begin(choice)
        try:
            self.linears.before_step([choice])
            with lasting_tensors():
                logits = self._run()
        finally:
            self.linears.finish()
        stock.compare("logits", logits, lambda output: output.logits[:, -1])
        self.routes.follow(choice)

    def make_room(self) -> None:
        self._reserve(self._length + 1)

    def run(self, step: Step) -> Result:
        """It has one new token for each row."""
        known = [run.tokens[0] for run in step.runs]
        self._tokens[:, 0].copy_(torch.tensor(known, device="cpu") if step.leading is None else step.leading)
        self.linears.replayed(self.routes)
        self.linears.before_step([self._choice])
        try:
            self._advance() if self._uncapturable else self._graphs.run(self.linears.edited, self._advance)
        except CaptureError as error:
            self._uncapturable.append(reason := failure("captured", error.__cause__))
            self.linears.state.kept.warn_once(reason)
        self._length += 1
        assert self._logits is not None
        return Result(self._logits, self.routes)

    def hand_back(self, cache: Any, picks: int, free: bool) -> None:
        self._cache.append_to(cache, self._loaded + picks, free)

    def report(self, reasons: list[str]) -> DecodeReport:
        reason = joined([*reasons, *self._uncapturable])
        return DecodeReport(self.linears.strategy, self.linears.launched, not self._uncapturable, reason=reason)

    def vacate(self) -> bool:
        """Its graph wouldn't outlast its cache."""
        return False

    def keep(self) -> None:
        nbytes = self._cache.nbytes + self.linears.held_bytes
        self.linears.state.kept.keep(self._key, self, nbytes, self._graphs.last, self.linears.device)

    def _reserve(self, columns: int) -> None:
        if columns > self._cache.capacity:
            self._graphs.clear()
            with lasting_tensors():
                self._cache.grow(capacity_for(columns))

    def _advance(self) -> None:
        logits = self._run()
        self._logits = torch.empty_like(logits) if self._logits is None else self._logits
        self._logits.copy_(logits)
        self._cache.length.add_(1)
        self._positions.add_(1)

    def _run(self) -> Tensor:
        for layer in self._cache.layers:
            layer.written = False
        inputs = {"input_ids": self._tokens, "attention_mask": self._cache.mask, generation.CACHE: self._cache}
        with uncached_autocast(self.linears.device), self.linears.applying(self.routes), self._mode:
            return self._forward(**inputs, **self._inputs, use_cache=True, return_dict=True).logits[:, -1]
