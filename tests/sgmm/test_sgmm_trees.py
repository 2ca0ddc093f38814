"""The kernels that guess, and their twins on the host, which share no code."""

import random
from array import array

import pytest
import torch

from peft_adafuse.ops import trees
from peft_adafuse.ops.paged import Paging
from peft_adafuse.sampling.trees import GuessedText, Successors


def table_on(device, ops, entries=64):
    table = Successors(torch.device("cpu"), entries)
    table.ops = ops
    table.keys, table.successors, table.chances = (
        part.to(device) for part in (table.keys, table.successors, table.chances)
    )
    return table


def grow(table, texts, size, branches=True):
    count, device = len(texts) * size, table.keys.device
    step = [
        torch.full([count], 100, device=device, dtype=dtype)
        for dtype in (torch.long, torch.long, torch.int32, torch.long)
    ]
    return table.ops.grow_trees(table, texts, step, max(size, 4), 8, branches), step


@pytest.fixture(params=["kernels", "host"])
def table(request, sgmm, device):
    return table_on(device, sgmm) if request.param == "kernels" else table_on("cpu", trees)


def text_of(table, tokens, origin=0, longest=999, guesses=63):
    text = GuessedText.of(array("i", tokens), origin, table)
    text.assumed, text.longest, text.guesses = len(tokens), longest, guesses
    return text


def test_a_copy_follows_the_longest_and_then_the_latest_match(table):
    cases = [[1, 2, 3, 9, 2, 4, 1, 2], [1, 2, 3, 9, 2, 4, 8, 2], [1, 2, 3], [7, 8, 9, 7]]
    texts = [text_of(table, tokens, longest=999 if len(tokens) != 4 else 6) for tokens in cases]
    (grown, _), (tokens, positions, _, hidden) = grow(table, texts, 4)
    assert tokens.view(4, 4).tolist() == [[2, 3, 9, 2], [2, 4, 8, 2], [3, 3, 3, 3], [7, 8, 7, 7]]
    assert grown[:, 1].tolist() == [[-1, 0, 1, 2], [-1, 0, 1, 2], [-1] * 4, [-1, 0, -1, -1]]
    assert positions[12:].tolist() == [100, 101, 100, 100] and hidden[12:].tolist() == [0, 0, 1, 3]


def test_what_was_likely_is_guessed_within_its_origin(table):
    logits = torch.full((1, 50), -30.0, device=table.keys.device)
    logits[0, [20, 21, 49]] = logits.new_tensor([2.0, 1.0, 9.0])
    grown, _ = grow(table, texts := [text_of(table, [5, 6])], 1)
    table.ops.settle_trees(table, texts, grown, logits.new_tensor([21]).long(), table.ops.find_likeliest(logits, 49))
    assert texts[0].tokens[:4].tolist() == [3, 5, 6, 21]
    (grown, _), _ = grow(table, [text_of(table, [9, 6]), text_of(table, [9, 6], origin=1)], 4)
    assert grown[0, :, :3].tolist() == [[6, 20, 21], [-1, 0, 0]] and grown[1, 1].tolist() == [-1] * 4


@pytest.mark.parametrize(("rows", "size", "branches"), [(1, 16, True), (3, 4, True), (1, 64, True), (2, 8, False)])
def test_the_kernels_and_the_host_agree_step_after_step(sgmm, device, rows, size, branches):
    draw, vocabulary, accepted = random.Random(0), 9001 if device.type == "cuda" else 41, 0
    sides = []
    for table in (table_on(device, sgmm), table_on("cpu", trees)):
        sides.append((table, [text_of(table, [3, 4, 5, 3, row], -1 - row // 2, 30) for row in range(rows)]))
    for _ in range(6):
        logits = torch.randn(rows * size, vocabulary)
        logits[:, :6] += 9
        picks, seen = torch.tensor([draw.randrange(6) for _ in range(rows * size)]), []
        for table, texts in sides:
            grown, step = grow(table, texts, size, branches)
            likeliest = table.ops.find_likeliest(logits.to(step[0].device), vocabulary)
            paths = table.ops.settle_trees(table, texts, grown, picks.to(step[0].device), likeliest)
            known = [text.tokens[: 1 + text.tokens[0]] for text in texts]
            seen.append(
                [part.cpu() for part in (grown[0], *step, *likeliest, paths, *known, table.keys, table.chances)]
            )
        torch.testing.assert_close(*seen)
        accepted += paths.count_nonzero()
    assert accepted


@pytest.mark.parametrize("dim", [8, 3])
def test_accepted_nodes_move_up_behind_their_root(table, dim):
    device = table.keys.device
    caches = [torch.randn(2, heads, 64, dim, device=device).bfloat16() for heads in (1, 3)]
    places = [
        (cache.data_ptr(), 2 * cache.shape[1], 2 * dim, window, 64)
        for cache, window in zip(caches, (0, 9), strict=True)
    ]
    ints = table.successors.new_tensor
    paging = Paging(
        16, ints([3, 1, 0, 2, 3, 1]), ints([0] * 4 + [2] * 4), ints([14, 15, 16, 17, 0, 1, 2, 3]), None, None, 0
    )
    expected = [cache.clone() for cache in caches]
    expected[0][:, :, [63, 16, 1]] = caches[0][:, :, [16, 17, 3]]
    expected[1][:, :, [47, 48, 17]] = caches[1][:, :, [48, 49, 19]]
    pagings = [paging, paging._replace(first_pages=paging.first_pages + 3)]
    paths = ints([[0, 2, 3, 0], [0, 3, 0, 0]])
    table.ops.keep_paths(caches, torch.tensor(places, device=device).T.contiguous(), pagings, paths)
    assert all(map(torch.equal, caches, expected))
