"""What holds for any route."""

import math

import pytest
import torch

from peft_adafuse.ops.masked import add_masked_experts
from peft_adafuse.routing.choice import Choice
from peft_adafuse.routing.record import RoutingRecord
from peft_adafuse.routing.route import Route, choose_by_row
from peft_adafuse.routing.router import Router

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
quick = hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)

CPU = torch.device("cpu")
NAMES = list("abcdef")
sizes, seeds = st.integers(1, 7), st.integers(0, 2**16)
mixes = st.dictionaries(st.sampled_from(NAMES), st.integers(-8, 8).map(lambda n: n / 4))
entries = st.lists(st.none() | st.sampled_from(NAMES) | mixes, min_size=1, max_size=5)


def as_dict(ids, weights):
    return {
        index: weight for index, weight in zip(ids.tolist(), weights.tolist(), strict=True) if index != -1 or weight
    }


def meaning(entry):
    return {NAMES.index(name): w for name, w in ({entry: 1} if isinstance(entry, str) else entry or {}).items() if w}


@quick
@given(sizes, sizes, st.integers(2, 7), st.sampled_from([1, 30, 1000]), seeds)
def test_the_router_picks_the_best_whatever_the_input_s_size(experts, top_k, features, size, seed):
    torch.manual_seed(seed)
    top_k = min(top_k, experts)
    router, x = Router(features, experts, top_k).double(), torch.randn(features).double()
    x = x / x.square().mean().sqrt()
    scores = [math.exp(row @ x) for row in router.weight.detach()]
    best = sorted(range(experts), key=lambda expert: -scores[expert])[:top_k]
    total = sum(scores) if top_k == 1 else sum(scores[expert] for expert in best)
    assert as_dict(*router.pick(router(size * x))) == pytest.approx({e: scores[e] / total for e in best}, rel=1e-5)


@quick
@given(entries, sizes, sizes, sizes, sizes, seeds)
def test_a_pinned_route_adds_each_row_s_own_mix(rows, tokens, rank, inputs, outputs, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(len(rows), tokens, inputs).double(), torch.randn(len(rows), tokens, outputs).double()
    a, b = torch.randn(len(NAMES), rank, inputs).double(), torch.randn(len(NAMES), rank, outputs).double()
    route = Choice.parse(rows, NAMES).pinned_route(CPU, torch.float64)
    used = {expert for entry in rows for expert in meaning(entry)}
    assert (route is None) == (not used)
    if route is not None:
        chosen = (stack.unflatten(0, (len(used), rank)) for stack in (route.select(a, rank), route.select(b, None)))
        actual = add_masked_experts(y, x, *chosen, route.gates, 0.5)
        for row, entry in enumerate(rows):
            assert as_dict(route.ids[row, 0], route.weights[row, 0]) == meaning(entry)
            added = sum(0.5 * weight * x[row] @ a[expert].T @ b[expert] for expert, weight in meaning(entry).items())
            torch.testing.assert_close(actual[row], y[row] + added)


@quick
@given(entries, sizes, st.integers(1, len(NAMES)), seeds)
def test_routed_and_pinned_rows_keep_their_own_routes(rows, tokens, top_k, seed):
    torch.manual_seed(seed)
    choice = Choice.parse(rows, NAMES)
    hypothesis.assume(pinned := choice.pinned_route(CPU))
    learned = Router(1, len(NAMES), top_k).pick(torch.randn(len(rows), tokens, len(NAMES)))
    route = Route.over_all(*choose_by_row(choice.routed_rows(CPU), learned, (pinned.ids, pinned.weights)), len(NAMES))
    for row, entry in enumerate(rows):
        for token in range(tokens):
            expected = as_dict(learned[0][row, token], learned[1][row, token]) if entry is None else meaning(entry)
            assert as_dict(route.ids[row, token], route.weights[row, token]) == expected
            assert route.gates[row, token].tolist() == [expected.get(expert, 0) for expert in range(len(NAMES))]


@quick
@given(entries, sizes)
def test_spreading_over_beams_repeats_each_row_in_place(rows, beams):
    spread = Choice.parse(rows, NAMES).spread_over(len(rows) * beams)
    assert spread == Choice.parse([entry for entry in rows for _ in range(beams)], NAMES)


@quick
@given(st.lists(st.tuples(sizes, sizes, sizes), min_size=1, max_size=4), seeds)
def test_a_record_joins_passes_of_any_shape(shapes, seed):
    torch.manual_seed(seed)
    record, pieces = RoutingRecord(NAMES), [(torch.randint(6, shape), torch.rand(shape) + 1) for shape in shapes]
    for ids, weights in pieces:
        record._add(ids, weights, None)
    start = 0
    for ids, weights in pieces:
        rows, tokens, width = ids.shape
        assert torch.equal(record.ids[:rows, start : start + tokens, :width], ids)
        assert torch.equal(record.weights[:rows, start : start + tokens, :width], weights)
        start += tokens
    assert (record.ids != -1).sum() == (record.weights != 0).sum() == sum(ids.numel() for ids, _ in pieces)
