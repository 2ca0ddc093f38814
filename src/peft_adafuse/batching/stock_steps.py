"""Routes one step of continuous batching, in which the tokens of many requests form one row."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..generate.call import DecodeReport
from ..generate.gather import Gather
from ..generate.kept import warn_of_slow_path
from ..generate.plan import MAX_KERNEL_ROWS, choose_ops
from ..routing.choice import BASE, Choice
from ..tuner.forward_pass import ForwardPass
from ..tuner.state import State

MIN_WIDTH = 2
"""Graphs are captured once for each size, so their routes have one width. This one also holds a mix of two."""


class PackedSteps:
    """Short steps that the engine captures go through `Gather`. All others are ordinary passes."""

    def __init__(self, state: State) -> None:
        self._state, self.adapter = state, state.active_adapter()
        self._width = MIN_WIDTH if self.adapter is None else max(MIN_WIDTH, state.config(self.adapter).top_k)
        self._engines: dict[int, Gather] = {}
        self._choices: dict[int, Choice] = {}
        self._reasons: dict[str, None] = {}

    @property
    def report(self) -> DecodeReport:
        kernels = any(engine.launched for engine in self._engines.values())
        return DecodeReport("gather", kernels, bool(self._engines), reason="; ".join(self._reasons) or None)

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
        elif choice.width > self._width or choice.stacked:
            self._reasons[f"steps with a `Stack`, or over {self._width} experts in a mix, ran without a graph"] = None
        elif tokens <= MAX_KERNEL_ROWS:
            with self._engine(choice.unpacked(), input_ids.device).stepping():
                yield True
            return
        dtype = torch.promote_types(self._state.model.dtype, torch.float32)
        with self._state.channel.driving(ForwardPass(self.adapter, choice, input_ids, None, dtype)):
            yield False

    def _engine(self, choice: Choice, device: torch.device) -> Gather:
        if (rows := len(choice.mixes)) not in self._engines:
            ops, objection = choose_ops(device, self._state.model.dtype, rows, warn_of_slow_path)
            self._reasons |= {objection: None} if objection else {}
            with torch.inference_mode(False):
                self._engines[rows] = Gather(self._state, self.adapter, ops, rows, self._width, device)
        if self._choices.get(rows) != choice:
            self._engines[rows].begin(choice)
            self._choices[rows] = choice
        return self._engines[rows]
