"""Launches the kernels that guess: csrc/tree_*.cu, csrc/likeliest.cu and csrc/keep_paths.cu.

A tree is int32 `[2, nodes]`: each node's token, and its parent. Node 0 is the text's last token, a parent comes before
its children, and the parent of the root and of an unused node is -1.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from . import driver
from .operands import address, ceil_div, structure

CONTEXTS, KEPT, MOST_NODES, MOST_TEXTS = 4, 8, 64, 8
_Args = structure(
    "keys successors chances trees hashes tokens positions indices hidden picks likeliest likelihoods paths",
    "count entries nodes size longest_match branches",
    first=[("texts", structure("tokens origin", "assumed longest guesses") * MOST_TEXTS)],
    last=[("trust", ctypes.c_float * CONTEXTS), ("copying", ctypes.c_float * 8), ("staying", ctypes.c_float)],
)
_LikeliestArgs = structure("logits tokens chances", "size pitch")
_PathArgs = structure("layers pages first_pages first_sliding_pages indices paths", "size page")


class Table(Protocol):
    """What followed each context of one to four tokens. It has a power of two of entries for each length, 8 or more."""

    keys: Tensor
    """int64 `[4, entries]`, zeros at first: the hash of the context that an entry is for."""
    successors: Tensor
    """int32 `[4, entries, 8]`."""
    chances: Tensor
    """fp32, of the same shape."""
    trust: Sequence[float]
    """For each length, the share that such a context takes of what longer ones have left."""
    copying: Sequence[float]
    """For a match of one to eight tokens in the text itself, the chance that the text goes on as it did there."""
    staying: float
    """The share of an entry's chances that outlasts an update."""


class Text(Protocol):
    """A sequence that trees grow from."""

    @property
    def tokens(self) -> Tensor:
        """int32: their number, then each, and then room for a tree's."""

    @property
    def origin(self) -> int:
        """Texts with the same one share entries of the table."""

    @property
    def assumed(self) -> int:
        """The length for which the step's indices and positions were written."""

    @property
    def longest(self) -> int:
        """No guess is made that would take the text past this length, together with the pick after it."""

    @property
    def guesses(self) -> int:
        """The most."""


def grow_trees(
    table: Table, texts: Sequence[Text], step: Sequence[Tensor | None], nodes: int, longest_match: int, branches: bool
) -> tuple[Tensor, Tensor]:
    """A tree for each text, the likeliest nodes first; and the hashes of their contexts, for `settle_trees`.

    Args:
        step: Its tokens, positions, indices and `hidden`, which the first nodes of each tree are written to. Each is
            `[texts * size]`, for a size that is a power of two.
        branches: Whether a node may have several children.
    """
    like, count = table.keys, len(texts)
    trees, hashes = like.new_empty(count, 2, nodes, dtype=torch.int32), like.new_empty(count, nodes, CONTEXTS)
    args = _describe(table, texts, (trees, hashes), len(step[0]) // count)  # type: ignore[arg-type]
    args.tokens, args.positions, args.indices, args.hidden = (
        address(part, like, [count * args.size], dtype)
        for part, dtype in zip(step, (torch.long, torch.long, torch.int32, torch.long))
    )
    args.longest_match, args.branches = longest_match, branches
    driver.launch(driver.Kernel.of("tree_grow", "grow_trees", 512, 0, IS_BF16=True), (count, 1, 1), args, like.device)
    return trees, hashes


def find_likeliest(logits: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """For each row of fp32 `logits`, eight likely tokens below `vocabulary`, and their chances."""
    (rows, pitch), size = logits.shape, min(vocabulary, logits.shape[1])
    tokens, chances = logits.new_empty(rows, KEPT, dtype=torch.int32), logits.new_empty(rows, KEPT)
    args = _LikeliestArgs(
        address(logits, logits, logits.shape, torch.float32), tokens.data_ptr(), chances.data_ptr(), size, pitch
    )
    in_quads, threads = size % 4 == pitch % 4 == logits.data_ptr() % 16 == 0, min(1024, 32 * ceil_div(size, 128))
    kernel = driver.Kernel.of("likeliest", "find_likeliest", threads, 0, IS_BF16=True, ALIGNED=in_quads)
    driver.launch(kernel, (rows, 1, 1), args, logits.device)
    return tokens, chances


def settle_trees(
    table: Table, texts: Sequence[Text], grown: Sequence[Tensor], picks: Tensor, likeliest: Sequence[Tensor]
) -> Tensor:
    """Add the picks along each tree's accepted path to its text, and have `table` learn from every node of the step.

    Returns:
        int32 `[texts, size]`: the accepted node of each depth, then zeros.
    """
    like, args = table.keys, _describe(table, texts, grown, len(picks) // len(texts))
    paths, shape = like.new_empty(len(texts), args.size, dtype=torch.int32), (len(texts) * args.size, KEPT)
    args.picks, args.paths = address(picks, like, shape[:1]), paths.data_ptr()
    args.likeliest = address(likeliest[0], like, shape, torch.int32)
    args.likelihoods = address(likeliest[1], like, shape, torch.float32)
    driver.launch(driver.Kernel.of("tree_settle", "settle_trees", 1024, 0, IS_BF16=True), (1, 1, 1), args, like.device)
    return paths


def keep_paths(caches: Sequence[Tensor], layers: Tensor, pagings: Sequence[Any], paths: Tensor) -> None:
    """Move the keys and values of the accepted nodes to the places right after their roots.

    Args:
        caches: Each layer's, as `attend` takes it but of any dtype.
        layers: int64 `[5, layers]`: their addresses, their key heads times two, a head's bytes, their windows or 0, and
            their capacities.
        pagings: The step's, for the layers without a window and for those with one.
    """
    paging, whole = pagings[0], all(cache.shape[3] * cache.element_size() % 16 == 0 for cache in caches)
    lists = (paging.pages, paging.first_pages, pagings[1].first_pages, paging.indices, paths)
    addresses = [address(part, paths, part.shape, torch.int32) for part in lists]
    args = _PathArgs(address(layers, paths, (5, len(caches)), torch.long), *addresses, paths.shape[1], paging.page_size)
    kernel = driver.Kernel.of("keep_paths", "keep_paths", 512, 0, IS_BF16=True, UNIT="uint4" if whole else "u16")
    driver.launch(kernel, (len(caches), len(paths), 1), args, paths.device)


def _describe(table: Table, texts: Sequence[Text], grown: Sequence[Tensor], size: int) -> Any:
    like, count, entries, nodes = table.keys, len(texts), table.keys.shape[1], grown[0].shape[2]
    if count > MOST_TEXTS or max(count * size, nodes) > MOST_NODES or size > nodes or size & size - 1:
        raise ValueError(f"Can't take {size} of {nodes} nodes from each of {count} trees.")
    own = [
        (address(one.tokens, like, one.tokens.shape, torch.int32), one.origin, one.assumed, one.longest, one.guesses)
        for one in texts
    ]
    args = _Args(
        tuple(own),
        address(like, like, (CONTEXTS, entries), torch.long),
        address(table.successors, like, (CONTEXTS, entries, KEPT), torch.int32),
        address(table.chances, like, (CONTEXTS, entries, KEPT), torch.float32),
        *map(Tensor.data_ptr, grown),
    )
    args.count, args.entries, args.nodes, args.size = count, entries, nodes, size
    args.trust, args.copying, args.staying = tuple(table.trust), tuple(table.copying), table.staying
    return args
