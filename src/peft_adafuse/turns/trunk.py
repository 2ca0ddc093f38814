"""Runs the first blocks of the bare base, from a CUDA graph where there can be one."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._compat.torch import all_modules, own_tensors
from ..engine import graphs
from ..routing.channel import Channel
from ..routing.choice import BASE
from ..tuner.kept import Kept
from ..tuner.modes import evaluating
from ..tuner.passes.forward_pass import ForwardPass

DEPTH = 6
"""Blocks that are read. Saved routers depend on it. Four chose worse among 150 experts, and eight no better."""
MOST_FEATURES = 1024
"""Of each of a token's two states. A wider one is folded, since a router keeps the square of their number."""
TOKENS_AT_ONCE, MOST_ROWS, WIDTH_STEP = 2048, 32, 48
"""In graphs a batch has a power of two of rows, and a multiple of `WIDTH_STEP` tokens in each."""


class _Reading(ForwardPass):
    """A pass without experts, which ends after the last block that is read."""


class _DeepEnough(Exception):
    """Carries that block's output."""


class _Stop:
    """A forward hook."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __call__(self, block: nn.Module, args: tuple, output: Any) -> None:
        if isinstance(self._channel.current, _Reading):
            raise _DeepEnough(output if isinstance(output, Tensor) else output[0])


class _Captured:
    """The graphs for one state of the model, with each shape's input, and their output. A failure ends `graphs`.

    Attributes:
        done: Follows the last use of the inputs and the output, which may have been on another stream.
    """

    def __init__(self, parts: list[nn.Module], device: torch.device) -> None:
        self._tensors = [tensor for part in parts for module in all_modules(part) for tensor in own_tensors(module)]
        self._places = self._locate()
        self.graphs: graphs.Graphs | None = graphs.Graphs(device, None)
        self.done = torch.cuda.Event() if device.type == "cuda" else None
        self.constants = graphs.DeviceConstants()
        self.ids: dict[tuple[int, int], Tensor] = {}
        self.states: Tensor | None = None

    def is_in_place(self) -> bool:
        """A tensor or module that was replaced is noticed by the engine's inspection, which then drops this."""
        return self._locate() == self._places

    def _locate(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors)]


class Trunk:
    """A model's embeddings and first blocks. Any thread may use it, beside any other call of the model.

    Args:
        objection: Says why the model's passes can't be captured right now, if that is so.
    """

    def __init__(
        self,
        model: Any,
        decoder: nn.Module,
        blocks: nn.ModuleList,
        channel: Channel,
        kept: Kept,
        objection: Callable[[], str | None],
    ) -> None:
        self.model, self._decoder, self._blocks, self._channel, self._kept = model, decoder, blocks, channel, kept
        self._objection = objection
        self._hook = blocks[min(DEPTH, len(blocks)) - 1].register_forward_hook(_Stop(channel))

    def remove(self) -> None:
        self._hook.remove()

    def states(self, ids: Tensor, replays: bool) -> Tensor:
        """fp32 `[rows, tokens, 2, features]`: each token's embedding and last state, both normalised.

        Args:
            ids: On the CPU. Rows are padded on the right, where no real token sees it.
            replays: Whether such a batch will come again, and is worth a graph.
        """
        device = self.model.device
        with graphs.lasting_tensors(), torch.autocast(device.type, enabled=False):
            if replays and graphs.available(device):
                with _replaying:
                    if (states := self._replay(ids, device)) is not None:
                        return states
            return self._run(ids.to(device))

    def warm_up(self, longest: int) -> None:
        """Capture every shape, the largest first so that the others fit into its memory."""
        if graphs.available(self.model.device):
            widths = range(WIDTH_STEP, longest + WIDTH_STEP, WIDTH_STEP)
            shapes = [(1 << n, min(width, longest)) for width in widths for n in range(most_rows(width).bit_length())]
            for shape in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
                self.states(torch.zeros(shape, dtype=torch.long), replays=True)

    def _run(self, ids: Tensor) -> Tensor:
        with evaluating(self._decoder), self._channel.driving(_Reading(None, BASE, ids, None, torch.float32)):
            embedded = self.model.get_input_embeddings()(ids)
            try:
                self._decoder(input_ids=ids, use_cache=False)
            except _DeepEnough as reached:
                deep = reached.args[0]
            else:
                raise RuntimeError(f"The turn router can't read {type(self.model).__name__}: it skips its blocks.")
        if deep.ndim == 4:  # several streams: Gemma 3n has them first, and others after the tokens
            deep = deep.mean(2 if deep.shape[:2] == ids.shape else 0)
        width = min(MOST_FEATURES, deep.shape[-1], embedded.shape[-1])
        return torch.stack([_folded(state.to(ids.device), width) for state in (embedded, deep)], 2)

    def _replay(self, ids: Tensor, device: torch.device) -> Tensor | None:
        if not isinstance(kept := self._kept.trunk, _Captured) or not kept.is_in_place():
            if self._objection():
                return None
            kept = self._kept.trunk = _Captured([self.model.get_input_embeddings(), *self._blocks[:DEPTH]], device)
        rows, tokens = ids.shape
        shape = 1 << (rows - 1).bit_length(), padded_width(tokens)
        if kept.graphs is None or shape[1] > context_of(self.model):
            return None
        if shape not in kept.ids:
            kept.ids[shape] = torch.zeros(shape, dtype=torch.long, device=device)
        if kept.done is not None:
            torch.cuda.current_stream(device).wait_event(kept.done)
        kept.ids[shape].copy_(functional.pad(ids, (0, shape[1] - tokens, 0, shape[0] - rows)), non_blocking=True)
        try:
            kept.graphs.run(shape, functools.partial(self._run_in_place, kept, kept.ids[shape]))
        except graphs.CaptureError as error:
            kept.graphs = None
            warnings.warn(f"The turn router reads without CUDA graphs, and so slower: {error.__cause__}", stacklevel=1)
        assert kept.states is not None
        states = kept.states[: shape[0] * shape[1]].unflatten(0, shape)[:rows, :tokens].clone()
        if kept.done is not None:
            kept.done.record(torch.cuda.current_stream(device))
        return states

    def _run_in_place(self, kept: _Captured, ids: Tensor) -> None:
        with kept.constants:
            states = self._run(ids).flatten(0, 1)
        if kept.states is None:
            kept.states = states.new_empty(TOKENS_AT_ONCE, *states.shape[1:])
        kept.states[: len(states)].copy_(states)


_replaying = threading.Lock()


def context_of(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def padded_width(tokens: int) -> int:
    return -(-tokens // WIDTH_STEP) * WIDTH_STEP


def most_rows(tokens: int) -> int:
    """Of a batch with rows of so many tokens."""
    return min(MOST_ROWS, 1 << (TOKENS_AT_ONCE // padded_width(tokens)).bit_length() - 1)


def _folded(state: Tensor, width: int) -> Tensor:
    """Normalised, and cut into parts of `width` features that are added up."""
    state = functional.rms_norm(state.float(), state.shape[-1:], eps=1e-12)
    if state.shape[-1] == width:
        return state
    return functional.pad(state, (0, -state.shape[-1] % width)).unflatten(-1, (-1, width)).sum(-2)
