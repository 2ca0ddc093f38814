"""Trees of guesses on the device: growing them into a step, and keeping what proved right."""

import functools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.cache import PagedCache
from ..engine.step import StepTensors
from ..ops import loader, trees
from .sampler import send

LONGEST_MATCH = 8
LEAST_GROWN = 4
"""A smaller tree is grown to this size too, so that the host can tell how its first guesses would have fared."""


class Successors:
    """What the model has found likely after contexts of one to four tokens. An entry's next context replaces it.

    The constants are those of `sgmm.trees.Table`. They were tuned on the answers that docs/performance.md describes.
    """

    trust, copying, staying = (0.9, 0.5, 0.5, 0.6), (0.05, 0.15, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8), 0.75

    def __init__(self, device: torch.device, entries: int = 1 << 16) -> None:
        """By default it takes 19 MB. Without kernels for `device` it lies on the CPU."""
        found = loader.kernels_for(device) if loader.may_have_kernels(device) else ""
        self.ops: ModuleType = trees if isinstance(found, str) else found
        self.device, shape = device, (trees.CONTEXTS, entries, trees.KEPT)
        with torch.inference_mode(False):
            self.keys = torch.zeros(shape[:2], dtype=torch.long, device="cpu" if self.ops is trees else device)
            self.successors = self.keys.new_zeros(shape, dtype=torch.int32)
            self.chances = self.keys.new_zeros(shape, dtype=torch.float32)


class GuessRules(NamedTuple):
    """What all guessing sequences of a scheduler have in common.

    Attributes:
        vocabulary: The tokens that the model can read.
        branches: Whether a tree may be more than a chain.
        longest_match: Of a text's ending in the text itself.
    """

    table: Successors
    cache: PagedCache
    vocabulary: int
    branches: bool = True
    longest_match: int = LONGEST_MATCH


@dataclass
class GuessedText:
    """A sequence as `sgmm.trees.Text` describes it. The device adds to `tokens`, ahead of the host."""

    tokens: Tensor
    origin: int
    longest: int = 0
    assumed: int = 0
    guesses: int = 0

    @classmethod
    def of(cls, text: array, origin: int, table: Successors) -> "GuessedText":
        tokens = table.keys.new_empty(2 * len(text) + 256, dtype=torch.int32)
        tokens[: 1 + len(text)] = send(array("i", [len(text)]) + text, tokens, torch.int32)
        return cls(tokens, origin % (1 << 64))

    def make_room(self) -> None:
        """For two steps beyond `assumed`."""
        if len(self.tokens) < self.assumed + 130:
            self.tokens = self.tokens.repeat(2)


class Tree(NamedTuple):
    """The nodes that a step ran. Node 0 is the last token that was picked.

    Attributes:
        children: Each guess's node, by its parent and its token. A parent comes before its children.
        first_guesses: The likeliest tokens after the root, whether the step ran them or not.
        tensor: As the kernels take it.
    """

    children: dict[tuple[int, int], int]
    first_guesses: list[int]
    tensor: Tensor

    @property
    def depth(self) -> int:
        depths = {0: 0}
        for (parent, _), node in self.children.items():
            depths[node] = depths[parent] + 1
        return max(depths.values())


class Forest:
    """The trees of one step. Its methods are called in order, and only `trees` waits: for the step before.

    Args:
        size: The nodes of each tree.
    """

    def __init__(self, rules: GuessRules, texts: Sequence[GuessedText], size: int) -> None:
        self._rules, self._table, self._texts, self.size = rules, rules.table, texts, size
        self._options = max(size, LEAST_GROWN), rules.longest_match, rules.branches

    def grow(self, step: StepTensors) -> None:
        self._step, paging, count = step, step.paging, len(self._texts) * self.size
        parts = (step.tokens, paging.positions, paging.indices, paging.hidden)
        written = [None if part is None else part[:count] for part in parts]
        self._grown = trees, _ = self._table.ops.grow_trees(self._table, self._texts, written, *self._options)
        self._on_host, self._copied = trees.to("cpu", non_blocking=trees.is_cuda), None
        if trees.is_cuda:
            self._copied = torch.cuda.current_stream(trees.device).record_event()

    def note(self, logits: Tensor) -> None:
        """Before a sampler changes them."""
        self._likeliest = self._table.ops.find_likeliest(logits.contiguous(), self._rules.vocabulary)

    @functools.cached_property
    def trees(self) -> list[Tree]:
        if self._copied is not None:
            self._copied.synchronize()
        found = []
        for (tokens, parents), tensor in zip(self._on_host.tolist(), self._grown[0], strict=True):
            children = {(parents[node], tokens[node]): node for node in range(1, self.size) if parents[node] >= 0}
            found.append(Tree(children, [tokens[node] for node in range(LEAST_GROWN) if not parents[node]], tensor))
        return found

    def settle(self, picks: Tensor) -> None:
        """`picks` has a token for each node, of which only those on the accepted paths are read."""
        ops, cache = self._table.ops, self._rules.cache
        paths = ops.settle_trees(self._table, self._texts, self._grown, picks, self._likeliest)
        if self.size > 1:
            ops.keep_paths(cache.layers, cache.places, [self._step.paging_for(None), self._step.paging_for(1)], paths)
