"""The kernels that guess, for devices that have none. They run on the host. `sgmm/trees.py` describes each."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from .paged import Paging

CONTEXTS, KEPT, _CLASSES = 4, 8, 4096


class TreeTable(Protocol):
    keys: Tensor
    successors: Tensor
    chances: Tensor
    trust: Sequence[float]
    copying: Sequence[float]
    staying: float


class TreeText(Protocol):
    tokens: Tensor
    origin: int
    longest: int
    assumed: int
    guesses: int


class _Node(NamedTuple):
    """Nodes sort with the likeliest first. `last` is a node's token, and those before it."""

    rank: tuple[float, int, int]
    last: tuple[int, ...]
    depth: int
    matched: int
    source: int
    ancestors: int


def grow_trees(
    table: TreeTable, texts: Sequence[TreeText], step: Sequence[Any], nodes: int, longest_match: int, branches: bool
) -> tuple[Tensor, Tensor]:
    trees, hashes = numpy.zeros((len(texts), 2, nodes), numpy.int32), numpy.zeros((len(texts), nodes, CONTEXTS), "u8")
    trees[:, 1], size, written = -1, len(step[0]) // len(texts), []
    for text, tree, own in zip(texts, trees, hashes, strict=True):
        tokens = text.tokens.numpy()[1 : 1 + int(text.tokens[0])]
        last = (*tokens[::-1][:CONTEXTS].tolist(), *[-1] * CONTEXTS)[:CONTEXTS]
        waiting = [_Node((-1.0, -1, 0), last, 0, *_find_match(tokens, longest_match), 0)]
        grown: list[_Node] = []
        while waiting and (index := len(grown)) <= min(text.guesses, nodes - 1):
            grown.append(node := heapq.heappop(waiting))
            tree[:, index], own[index] = (node.last[0], node.rank[1]), [*_hashes(text.origin, node.last)]
            waiting = waiting if branches else []
            if len(tokens) + node.depth + 2 <= text.longest:
                for child in _children(table, tokens, own[index].tolist(), node, index):
                    heapq.heappush(waiting, child)
        for index in range(size):
            node = grown[index] if index < len(grown) else grown[0]._replace(ancestors=1)
            hidden = sum((~node.ancestors >> (index - 1 - k) & 1) << k for k in range(index))
            position = min(len(tokens), text.longest - 1) - text.assumed + node.depth
            written.append((node.last[0], position, len(tokens) - text.assumed, hidden))
    ids, positions, advances, masks = torch.tensor(written).to(step[0].device).T
    step[0].copy_(ids)
    step[1].copy_(positions + step[1][::size].repeat_interleave(size))
    step[2].add_(advances)
    if step[3] is not None:
        step[3].copy_(masks)
    return torch.from_numpy(trees), torch.from_numpy(hashes.view(numpy.int64))


def find_likeliest(logits: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    logits = logits[:, :vocabulary].nan_to_num(-1e30)
    best, rows = (
        functional.pad(logits, (0, -logits.shape[1] % _CLASSES), value=-1e30).unflatten(1, (-1, _CLASSES)).max(1)
    )
    chances, classes = best.softmax(1).masked_fill(best <= -1e30, 0).topk(KEPT)
    return (rows.gather(1, classes) * _CLASSES + classes).masked_fill(chances == 0, -1).int(), chances


def settle_trees(
    table: TreeTable, texts: Sequence[TreeText], grown: Sequence[Tensor], picks: Tensor, likeliest: Sequence[Tensor]
) -> Tensor:
    size, lessons = len(picks) // len(texts), []
    paths, picked = torch.zeros(len(texts), size, dtype=torch.int32, device="cpu"), picks.view(-1, size).tolist()
    for row, (text, (tokens, parents)) in enumerate(zip(texts, grown[0][:, :, :size].tolist(), strict=True)):
        children, path = (
            {(parent, token): at for at, (token, parent) in enumerate(zip(tokens, parents, strict=True))},
            [0],
        )
        while child := children.get((path[-1], picked[row][path[-1]])):
            path.append(child)
        own = text.tokens.numpy()
        own[1 + own[0] :][: len(path)], paths.numpy()[row, : len(path)] = [picked[row][node] for node in path], path
        own[0] += len(path)
        lessons += [(node in path, row, node) for node in range(size) if not node or parents[node] >= 0]
    found, hashes = [part.view(len(texts), size, KEPT).tolist() for part in likeliest], grown[1].numpy().view("u8")
    for accepted, row, node in sorted(lessons):
        if accepted and picked[row][node] not in found[0][row][node]:
            found[0][row][node][-1], found[1][row][node][-1] = picked[row][node], 0.25
        for context, key in enumerate(hashes[row, node].tolist()):
            _learn(table, context, key, dict(zip(found[0][row][node], found[1][row][node], strict=True)))
    return paths


def keep_paths(caches: Sequence[Tensor], layers: Tensor, pagings: Sequence[Paging], paths: Tensor) -> None:
    rows, depths = (paths > torch.arange(paths.shape[1])).nonzero().T
    if not len(rows):
        return
    roots, nodes = (
        part.to(layers.device) for part in (rows * paths.shape[1], torch.stack([paths[rows, depths], depths]))
    )
    places = [paging.locate(paging.first_pages[roots], paging.indices[roots] + nodes) for paging in pagings]
    for cache, window in zip(caches, layers[3].tolist(), strict=True):
        cache[:, :, places[window > 0][1]] = cache[:, :, places[window > 0][0]]


def _find_match(tokens: numpy.ndarray, longest: int) -> tuple[int, int]:
    ends = numpy.arange(1, len(tokens))
    for matched in range(longest):
        if not len(longer := ends[(ends > matched) & (tokens[ends - 1 - matched] == tokens[-1 - matched])]):
            return matched, int(ends[-1]) if matched else 0
        ends = longer
    return longest, int(ends[-1])


def _hashes(key: int, last: Sequence[int]) -> Iterator[int]:
    for token in last:
        key = (key ^ key >> 29 ^ token % (1 << 32)) * 0x9E3779B97F4A7C15 % (1 << 64)
        yield key | 1


def _entry(table: TreeTable, context: int, key: int) -> tuple[tuple[int, int], bool]:
    """Where a context's successors go, and whether they are there."""
    place = context, (key >> 32) % table.keys.shape[1]
    return place, int(table.keys.numpy().view("u8")[place]) == key


def _children(table: TreeTable, tokens: numpy.ndarray, keys: list[int], node: _Node, index: int) -> Iterator[_Node]:
    chances: dict[int, float] = {}
    left, copy = 1.0, int(tokens[node.source]) if node.matched and node.source < len(tokens) else None
    for context in reversed(range(CONTEXTS)):
        place, known = _entry(table, context, keys[context])
        if known:
            pairs = zip(table.successors.numpy()[place].tolist(), table.chances.numpy()[place].tolist(), strict=True)
            for token, chance in [*pairs][: KEPT - (context == CONTEXTS - 1)]:
                chances[token] = chances.get(token, 0) + chance * left * table.trust[context]
            left *= 1 - table.trust[context]
    if copy is not None:
        chances[copy] = 1 - (1 - chances.get(copy, 0)) * (1 - table.copying[min(node.matched, 8) - 1])
    for token, chance in chances.items():
        if token >= 0 and chance > 0:
            rank, matched = (node.rank[0] * chance, index, token), node.matched + 1 if token == copy else 0
            last = (token, *node.last[:-1])
            yield _Node(rank, last, node.depth + 1, matched, node.source + 1, node.ancestors | 1 << index)


def _learn(table: TreeTable, context: int, key: int, found: dict[int, float]) -> None:
    (place, known), successors, chances = _entry(table, context, key), table.successors.numpy(), table.chances.numpy()
    merged = (
        dict(zip(successors[place].tolist(), (chances[place] * table.staying).tolist(), strict=True)) if known else {}
    )
    for token, chance in found.items():
        merged[token] = merged.get(token, 0) + chance * (1 - table.staying * known)
    best = sorted(merged.items(), key=lambda pair: -pair[1]) + [(-1, 0.0)] * KEPT
    successors[place], chances[place] = zip(*best[:KEPT], strict=True)
    table.keys.numpy().view("u8")[place] = key
