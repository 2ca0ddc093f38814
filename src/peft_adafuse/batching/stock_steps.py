"""Routes one step of Transformers' batching engine, in which the tokens of many requests form one row."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..engine.inspection import inspect_model
from ..engine.linears import Linears
from ..engine.plan import Plan
from ..engine.routes import Routes, weight_dtype
from ..routing.choice import BASE, Choice
from ..tuner.forward_pass import ForwardPass
from ..tuner.report import DecodeReport, joined
from ..tuner.state import State

MIN_WIDTH = 2
"""Graphs are captured once for each size, so their routes have one width. This one also holds a mix of two."""
MOST_CAPTURED = 256


class PackedSteps:
    """Short steps that Transformers captures go through `Linears`. All others are ordinary passes."""

    def __init__(self, state: State, reason: str) -> None:
        self._state, self.adapter = state, state.active_adapter()
        self._width = MIN_WIDTH if self.adapter is None else max(MIN_WIDTH, state.config(self.adapter).top_k)
        self._routes: dict[int, Routes] = {}
        self._choices: dict[int, Choice] = {}
        self._revision = state.revision
        self._on_head = any(layer.is_head and layer.acts(self.adapter) for layer in state.layers)
        self._reasons = {f"Transformers' batching engine ran, because {reason}": None}

    @property
    def report(self) -> DecodeReport:
        kernels = bool(self._routes) and self._linears.launched
        return DecodeReport("gather", kernels, bool(self._routes), reason=joined(self._reasons))

    @contextmanager
    def idle(self) -> Iterator[None]:
        """For the passes with which the engine measures the model."""
        with self._state.channel.driving(ForwardPass(None, BASE, torch.zeros(1, 1), None, torch.float32)):
            yield

    @contextmanager
    def step(self, choices: list[Choice], lengths: list[int], input_ids: Tensor, static: bool) -> Iterator[bool]:
        """Yields whether the step may be captured or replayed."""
        tokens = input_ids.shape[1]
        choice = Choice.pack([*choices, BASE], [*lengths, tokens - sum(lengths)])
        if not static:
            self._reasons["Transformers' engine runs without CUDA graphs (`use_cuda_graph`)"] = None
        elif objection := self._why_not_linears():
            self._reasons[f"steps ran without a graph, because {objection}"] = None
        elif choice.width > self._width or choice.stacked:
            self._reasons[f"steps with a `Stack`, or over {self._width} experts in a mix, ran without a graph"] = None
        elif tokens <= MOST_CAPTURED:
            with self._linears.applying(self._routes_for(choice.unpacked(), input_ids.device)):
                yield True
            return
        dtype = weight_dtype(self._state.model.dtype)
        with self._state.channel.driving(ForwardPass(self.adapter, choice, input_ids, None, dtype)):
            yield False

    def _why_not_linears(self) -> str | None:
        if self._revision != self._state.revision:
            return "the pool grew for a new kind of LoRA while they ran"
        if self._on_head:
            return "there are experts on the head"
        return self._state.why_ordinary_passes()

    @functools.cached_property
    def _linears(self) -> Linears:
        with torch.inference_mode(False):
            return Linears(self._state, self.adapter, Plan(self._state, inspect_model(self._state)).ops)

    def _routes_for(self, choice: Choice, device: torch.device) -> Routes:
        if (rows := len(choice.mixes)) not in self._routes:
            self._routes[rows] = Routes.empty(rows, self._width, 0, device, self._state.model.dtype)
        if self._choices.get(rows) != choice:
            self._routes[rows].follow(choice)
            self._choices[rows] = choice
        return self._routes[rows]
