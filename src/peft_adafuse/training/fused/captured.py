"""Replays the blocks behind the router from CUDA graphs, for passes whose pace the host would set."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from ...engine import graphs
from ...engine.engine import failure
from ...tuner.kept import Kept
from .blocks import Blocks, PackedRoute, Shared, Treatment
from .packing import WIDEST_FLASH_HEAD, Sequences
from .report import Notes
from .stack import BlockStack, layers_of

MOST_WORK, MOST_TOKENS = 6e11, 16384
"""Tokens times a block's weights. Past that an H100 takes 5 ms for a block, which hides the host's launches."""
MEMORY_SHARE = 1 / 6
"""Of the GPU, for the activations and gradients that the graphs hold on to."""
MULTIPLE = 256
MOST_BORROWED = 16
"""Passes of one size that may use the graphs of one up to twice as large. A capture takes as long as their padding."""


class Tail(NamedTuple):
    """What the blocks behind the router read. `ids` and `weights` are the route, `[tokens, width]`, if there is one."""

    x: Tensor
    for_blocks: Tensor | None
    ids: Tensor | None
    weights: Tensor | None
    sequences: Sequences
    experts: int

    def run(self, stack: BlockStack, settings: Treatment, shared: Shared) -> Tensor:
        """Up to and with the last norm."""
        route = None
        if self.ids is not None and self.weights is not None:
            route = PackedRoute.of(stack.ops, self.ids, self.weights, self.experts)
        blocks = Blocks(stack, settings, self.sequences, lambda layers, x: route, self.for_blocks)
        return blocks.normalised(blocks.run(stack.behind, self.x, shared), stack.architecture.norm).to(self.x.dtype)


class _Pair(NamedTuple):
    """The graphs of one shape, and the tensors that they read."""

    tail: Tail
    forward: Callable[[], None]
    backward: Callable[[], None]


class TailGraphs:
    """From the second pass on, each takes graphs for its tokens, padded to a multiple of 256, or for a few more.

    All shapes share their memory, so that holds one pass's activations. The backward pass of an earlier one first runs
    its forward pass again.

    Attributes:
        holder: Stands for the pass whose activations are there.
    """

    def __init__(self, stack: BlockStack, kept: Kept) -> None:
        self.stack, self._kept, self.lock = stack, kept, threading.Lock()
        behind = {layer for stretch in stack.behind for part in stretch.parts for layer in layers_of(part)}
        self._adapted = {layer: one for layer, one in stack.operands.items() if layer in behind and one.a is not None}
        self.banks: list[Any] = [bank for one in self._adapted.values() for bank in (one.a, one.b)]
        weights = sum(len(one.weight) * one.weight.shape[1] for one in stack.operands.values())  # type: ignore
        fits = all(getattr(layer, "dim", 0) <= WIDEST_FLASH_HEAD for layer in stack.layout.layers)
        fits &= len({bank.dtype for bank in self.banks}) == 1
        self._most_tokens = fits * min(MOST_TOKENS, int(MOST_WORK * len(stack.architecture.blocks) / weights))
        self._seen: Counter[Hashable] = Counter()
        self._pairs: dict[Hashable, _Pair] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._token_bytes, self._last, self.holder = 0.0, None, None

    def run(self, tail: Tail, settings: Treatment, notes: Notes) -> Tensor:
        if (pair := self._pair_for(tail, settings, notes)) is not None:
            notes.graph = True
            return _Replay.apply(
                self, pair, tail._replace(x=pair.tail.x, for_blocks=None, weights=None), *_with_grads(tail), *self.banks
            )
        before = _allocated(tail.x)
        hidden = tail.run(self.stack, settings, {})
        self._token_bytes = (_allocated(tail.x) - before) / len(tail.x)
        return hidden

    def result(self, tail: Tail) -> Tensor:
        """Where a forward graph leaves its output, and a backward graph reads that output's gradient."""
        return self._buffer("result", tail.x, len(tail.x))

    @functools.cached_property
    def grads(self) -> Tensor:
        """Where a backward graph leaves the gradients of `banks`, one after another."""
        return self.banks[0].new_empty(sum(bank.numel() for bank in self.banks))

    def like_banks(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([bank.numel() for bank in self.banks])
        return [piece.view(bank.shape) for piece, bank in zip(pieces, self.banks, strict=True)]

    def _pair_for(self, tail: Tail, settings: Treatment, notes: Notes) -> _Pair | None:
        sequences, tokens, device = tail.sequences, -(-len(tail.x) // MULTIPLE) * MULTIPLE, tail.x.device
        assert sequences.lengths is not None and tail.ids is not None
        if tokens > self._most_tokens or sum(sequences.lengths) < len(tail.x) or not graphs.available(device):
            return None
        if len(trains := {bank.requires_grad for bank in self.banks}) > 1:
            return None
        even, is_long = sequences.even_length, sequences.last_position >= (self.stack.layout.rotary_limit or 0)
        count = len(sequences.lengths) if even else max(16, 1 << len(sequences.lengths).bit_length())
        kind = count, even, is_long, tail.ids.shape[1], tail.x.dtype, settings.checkpointed, *trains
        self._seen.update([key := (tokens, kind), kind])
        larger = ((size, kind) for size in range(tokens, 2 * tokens + 1, MULTIPLE))
        near = None if even else next(filter(None, map(self._pairs.get, larger)), None)
        wanted = self._seen[kind] > 1 if near is None else self._seen[key] > MOST_BORROWED
        if key not in self._pairs and wanted and self._has_room(tokens, device):
            starts = sequences.starts.clone() if even else sequences.starts.new_empty(count + 1)
            own = Sequences(
                self._buffer("positions", sequences.positions, tokens),
                starts,
                sequences.lengths if even else None,
                sequences.last_position,
            )
            parts = (
                None if part is None else self._buffer(name, part, tokens)
                for name, part in zip(Tail._fields, tail[:4], strict=False)
            )
            try:
                with self.lock:
                    self._pairs[key] = self._capture(tail, Tail(*parts, own, tail.experts), settings, trains.pop())  # type: ignore
            except Exception as error:
                self._most_tokens, self._pairs, self._last = 0, {}, None
                notes.allows(reason := failure("captured", error))
                self._kept.warn_once(reason, "trains")
                return None
        return self._pairs.get(key, near)

    def _has_room(self, tokens: int, device: torch.device) -> bool:
        needed = tokens * self._token_bytes + sum(bank.nbytes for bank in self.banks)
        return device.type != "cuda" or needed < MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory

    def _buffer(self, name: str, like: Tensor, tokens: int) -> Tensor:
        if (key := (name, like.shape[1:], like.dtype)) not in self._buffers:
            self._buffers[key] = like.new_empty(self._most_tokens, *like.shape[1:])
        return self._buffers[key][:tokens]

    def _capture(self, first: Tail, tail: Tail, settings: Treatment, trains: bool) -> _Pair:
        """The backward graph leaves the gradients of `tail`'s tensors in their place."""
        detached = {layer: one._replace(a=one.a.detach(), b=one.b.detach()) for layer, one in self._adapted.items()}  # type: ignore
        stack, views = (
            self.stack._replace(operands=self.stack.operands | detached),
            self.like_banks(self.grads) if trains else [],
        )
        settings = settings._replace(targets={layer: views[2 * at : 2 * at + 2] for at, layer in enumerate(detached)})
        result, device = self.result(tail), tail.x.device
        passed: list[Tensor] = []

        def forward() -> None:
            x, for_blocks, weights = (
                None if part is None else part.detach().requires_grad_() for part in _with_grads(tail)
            )
            with torch.enable_grad(), torch.autocast(device.type, enabled=False):
                hidden = tail._replace(x=x, for_blocks=for_blocks, weights=weights).run(stack, settings, {})  # type: ignore
            result.copy_(hidden.detach())
            passed[:] = [hidden, *(part for part in (x, for_blocks, weights) if part is not None)]

        def backward() -> None:
            with torch.autograd.set_multithreading_enabled(
                False
            ):  # only this thread's allocations go to the graph's pool
                grads = torch.autograd.grad(passed[0], passed[1:], result, materialize_grads=True)
            for part, grad in zip(passed[1:], grads, strict=True):
                part.detach().copy_(grad)
            passed.clear()

        self.holder = None
        _load(tail, first)
        with graphs.capture_stream(device):
            forward()  # compiling, and a library's setting up for this stream, can't be captured
            backward()
            ahead = graphs.capture(forward, device, self._last)
            self._last = back = graphs.capture(backward, device, ahead)  # type: ignore[assignment]
        return _Pair(tail, ahead.replay, back.replay)


class _Replay(Function):
    @staticmethod
    def forward(ctx: Any, owner: TailGraphs, pair: _Pair, tail: Tail, *tensors: Any) -> Tensor:
        ctx.owner, ctx.pair, ctx.tail, ctx.token = owner, pair, tail, object()
        ctx.save_for_backward(*tensors)
        with owner.lock:
            _run_forward(ctx, tensors)
            return owner.result(pair.tail)[: len(tensors[0])].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        owner, pair, tensors, needed = ctx.owner, ctx.pair, ctx.saved_tensors, ctx.needs_input_grad[3:]
        with owner.lock:
            if owner.holder is not ctx.token:
                _run_forward(ctx, tensors)
            _fill(owner.result(pair.tail), grad, 0)
            owner.holder = None
            pair.backward()
            own = [
                part[: len(grad)].clone() if wanted and part is not None else None
                for part, wanted in zip(_with_grads(pair.tail), needed, strict=False)
            ]
            return (
                None,
                None,
                None,
                *own,
                *(owner.like_banks(owner.grads.clone()) if needed[-1] else [None] * len(owner.banks)),
            )


def _run_forward(ctx: Any, tensors: tuple[Any, ...]) -> None:
    ctx.owner.holder = None
    _load(ctx.pair.tail, ctx.tail._replace(x=tensors[0], for_blocks=tensors[1], weights=tensors[2]))
    ctx.pair.forward()
    ctx.owner.holder = ctx.token


@torch.no_grad()
def _load(own: Tail, given: Tail) -> None:
    """The padding is one more sequence, of zeros and with no experts."""
    for target, source, rest in zip(own[:4], given[:4], (0, 0, -1, 0), strict=True):
        if source is not None:
            _fill(target, source, rest)  # type: ignore[arg-type]
    _fill(own.sequences.positions, given.sequences.positions, 0)
    _fill(own.sequences.starts, given.sequences.starts, len(own.x))


def _fill(target: Tensor, source: Tensor, rest: int) -> None:
    target[: len(source)] = source
    if len(source) < len(target):
        target[len(source) :].fill_(rest)


def _with_grads(tail: Tail) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return tail.x, tail.for_blocks, tail.weights


def _allocated(like: Tensor) -> int:
    return torch.cuda.memory_allocated(like.device) if like.is_cuda else 0
