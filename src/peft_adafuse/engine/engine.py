"""Runs steps on one executor and one cache, from a CUDA graph where there can be one."""

import functools
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy
import torch
from torch import Tensor

from ..tuner.kept import Kept
from ..tuner.report import DecodeReport, joined
from .cache import Copies, PagedCache, Sizes
from .executors.linears import SMALL_STEP, Linears
from .graphs import CaptureError, Graphs, lasting_tensors, uncached_autocast
from .routes import Routes, weight_dtype, width_for
from .step import Run, Shape, Step, StepBuffer, StepTensors

LEAST_CHUNKED = 32
"""A smaller step with a prompt would take no less time, so it gets no graph of its own."""
EAGER_EDITED, MOST_EDITED = 2, 256
"""A step with LoRAs that edit modules has a graph for just those LoRAs. It is captured after so many such steps, since
in a busy pool most sets never come again. Past so many of them, all graphs start anew."""


class Executor(Protocol):
    """Computes a step's logits, and writes its keys and values to the cache."""

    fused: bool
    attends_on_kernels: bool
    captures_prompts: bool

    def run(self, step: StepTensors) -> Tensor: ...


class Result(NamedTuple):
    """What a step gave. The next step overwrites it.

    Attributes:
        logits: fp32 `[outputs, vocabulary]`, in the order of the tokens.
        routes: Of all tokens, and of the padding after them. `None` after an ordinary pass, which records its own.
    """

    logits: Tensor
    routes: Routes | None


def bucket(tokens: int) -> int:
    """The size that a step is padded to: a power of two up to 64, and from there four sizes for each doubling."""
    if tokens <= SMALL_STEP:
        return 1 << (tokens - 1).bit_length()
    multiple = max(32, 1 << (tokens - 1).bit_length() - 3)
    return -(-tokens // multiple) * multiple


class Engine:
    """One caller uses it at a time.

    Attributes:
        graphs: `None` if steps run eagerly.
        least_outputs: Steps with prompts have room for this many logits and answers, so that they share their graphs.
    """

    def __init__(
        self, executor: Executor, linears: Linears, cache: PagedCache, graphs: Graphs | None, kept: Kept
    ) -> None:
        self.executor, self.linears, self.cache, self.graphs, self._kept = executor, linears, cache, graphs, kept
        self.least_outputs = 1
        dtype = weight_dtype(linears.state.model.dtype)
        self._buffer = StepBuffer(linears.device, cache.page_size, dtype, linears.repeatable)
        self._views: dict[Shape, StepTensors] = {}
        self._logits: dict[int, Tensor] = {}
        self._uncapturable: dict[int, str] = {}  # why, by the bucket of a step without prompts; 0 for those with
        self._decodes_in_graph = True
        self._edited_steps: Counter[Hashable] = Counter()
        self._pairs: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + self.linears.held_bytes + sum(logits.nbytes for logits in self._logits.values())

    def report(self, reasons: list[str]) -> DecodeReport:
        """`reasons` say why this engine was built, rather than a faster one."""
        graph = self.graphs is not None and self._decodes_in_graph
        reason = joined([*reasons, *self._uncapturable.values()])
        return DecodeReport(self.linears.strategy, self.linears.launched, graph, self.executor.fused, reason)

    def reserve(self, sizes: Sizes) -> None:
        """Have at least so many pages and states. If the cache grows, every step is captured again."""
        if (sizes := Sizes(*map(max, sizes, self.cache.sizes))) != self.cache.sizes:
            self._forget_graphs()
        if sizes != self.cache.sizes or self.cache.is_vacant:
            with lasting_tensors():
                self.cache.grow(sizes)

    def vacate(self) -> bool:
        """Free the cache until the next `reserve`. Returns whether the steps' graphs will find it in its new place."""
        if self.graphs is None or not self.executor.attends_on_kernels or self.cache.has_states:
            return False
        self.graphs.forget(self._pairs)
        self.cache.vacate()
        return True

    def run(self, step: Step, least_tokens: int = 0) -> Result:
        """Launch the step, without waiting for the device. It is padded to `least_tokens` if it has fewer."""
        tokens, outputs = sum(len(run.tokens) for run in step.runs), sum(run.outputs for run in step.runs)
        has_prompts = self.linears.repeatable and any(run.tiled(repeatable=True) for run in step.runs)
        chunked = has_prompts or not tokens == outputs == len(step.runs) * step.tree
        kind = 0 if chunked else bucket(max(tokens, least_tokens))
        graphs = None if kind in self._uncapturable else self.graphs
        self._decodes_in_graph = self._decodes_in_graph if chunked else graphs is not None
        graphs = graphs if self.executor.captures_prompts or not chunked else None
        shape = self._shape(step, max(tokens, least_tokens), outputs, chunked, padded=graphs is not None)
        with lasting_tensors():
            if self._buffer.write(step, shape):
                self._forget_graphs()
            self.linears.before_step({id(run.choice): run.choice for run in step.runs}.values())
            tensors = self._views.get(shape) or self._buffer.tensors(shape)
            if step.grow is not None:
                step.grow(tensors)
            if graphs is None or not self._pays(key := (shape, self.linears.edited)):
                return Result(self._execute(shape, tensors)[:outputs].float(), tensors.routes)
            self._views[shape] = tensors
            try:
                graphs.run(key, functools.partial(self._execute_in_place, shape, tensors))
            except CaptureError as error:
                self._decodes_in_graph &= chunked
                self._uncapturable[kind] = reason = failure("captured", error.__cause__)
                self._kept.warn_once(reason)
        return Result(self._logits[shape.outputs][:outputs], tensors.routes)

    def copy(self, copies: Copies) -> None:
        """Launch copies of pages and states. Those that fill the bucket copy the spare one to itself."""
        pairs = numpy.zeros((len(copies), 2, count := bucket(max(map(len, copies)))), numpy.int64)
        for kind, own in enumerate(copies):
            pairs[kind, :, : len(own)] = numpy.transpose(own)
        with lasting_tensors():
            if count not in self._pairs:
                self._pairs[count] = torch.empty(pairs.shape, dtype=torch.long, device=self.linears.device)
            work = functools.partial(
                self.cache.copy, self._pairs[count].copy_(torch.from_numpy(pairs), non_blocking=True)
            )
            work() if self.graphs is None else self.graphs.run(count, work)

    def keep(self, key: Hashable) -> None:
        """Leave the engine for a later call, once the device has done its steps."""
        self._kept.keep(key, self, self.nbytes, None if self.graphs is None else self.graphs.last, self.linears.device)

    def _pays(self, key: tuple[Shape, Hashable]) -> bool:
        """Whether a step is worth a graph."""
        if not key[1]:
            return True
        if len(self._edited_steps) > MOST_EDITED:
            self._forget_graphs()
        self._edited_steps[key] += 1
        return self._edited_steps[key] > EAGER_EDITED

    def _shape(self, step: Step, tokens: int, outputs: int, chunked: bool, padded: bool) -> Shape:
        choices = {id(run.choice): run.choice for run in step.runs}.values()
        forced = (run.route[0].shape[1] for run in step.runs if run.route is not None)
        width = width_for(max([*(choice.width for choice in choices), *forced]), self.linears.top_k)
        longest = 0 if self.executor.attends_on_kernels else max(self._end_of(run, step) for run in step.runs)
        untiled = sum(len(run.tokens) - run.tiled(self.linears.repeatable) for run in step.runs) if chunked else 0
        if padded:
            tokens = bucket(max(tokens, LEAST_CHUNKED if chunked else 1))
            outputs = bucket(max(outputs, self.least_outputs))
            if chunked and (untiled or self.least_outputs > 1):
                untiled = min(tokens, bucket(max(untiled, self.least_outputs)))
            longest = longest and max(256, 1 << (longest - 1).bit_length())
        outputs = min(tokens, max(outputs, 1)) if chunked else tokens
        depth = max(len(choice.stacked) for choice in choices)
        return Shape(tokens, outputs, width, depth, chunked, step.tree, untiled, longest)

    def _end_of(self, run: Run, step: Step) -> int:
        return run.start + len(run.tokens) if step.grow is None else len(run.pages) * self.cache.page_size

    def _execute(self, shape: Shape, step: StepTensors) -> Tensor:
        with self.linears.applying(step.routes, prompts=shape.chunked):
            return self.executor.run(step)

    def _execute_in_place(self, shape: Shape, step: StepTensors) -> None:
        """The logits go to a buffer that graphs share, so that no graph keeps any of its memory pool for itself."""
        with uncached_autocast(self.linears.device):
            logits = self._execute(shape, step)
        if len(logits) not in self._logits:
            self._logits[len(logits)] = torch.empty_like(logits, dtype=torch.float32)
        self._logits[len(logits)].copy_(logits)

    def _forget_graphs(self) -> None:
        self._views.clear()
        self._edited_steps.clear()
        if self.graphs is not None:
            self.graphs.clear()


def failure(kind: str, error: BaseException | None) -> str:
    """A reason for `last_decode`."""
    if isinstance(error, torch.OutOfMemoryError):
        return "the device has no memory left for the engine's cache and graphs"
    return f"the {kind} step failed ({type(error).__name__}: {error})"
