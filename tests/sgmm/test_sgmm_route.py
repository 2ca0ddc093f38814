"""The kernels that take a row at a time: the router and the norm."""

import pytest
import torch
from sgmm_cases import BF16, FP16, FP32, TOLERANCE, randn, rms_norm
from tiny import distance


@pytest.mark.parametrize(
    ("inputs", "experts", "top_k", "abstains"),
    [(1280, 8, 2, False), (67, 70, 5, False), (64, 3, 1, False), (64, 3, 3, True)],
)
def test_route_matches_float64_and_leaves_pinned_rows(sgmm, device, inputs, experts, top_k, abstains):
    x = randn(4, inputs, dtype=BF16, device=device, std=0.002)
    weight = randn(experts, inputs, dtype=FP32, device=device, std=inputs**-0.5)
    bias = randn(experts, dtype=FP32, device=device)
    routed = torch.tensor([True, False, True, True], device=device)
    ids, weights = torch.full((4, 6), -1, dtype=torch.int32, device=device), torch.zeros(4, 6, device=device)
    sgmm.route(x, weight, bias, top_k, 1e-6, routed, (ids, weights), abstains)

    logits = (rms_norm(x, torch.ones(1, device=device), 1e-6) @ weight.double().T + bias)[routed]
    best, expected_ids = logits.topk(top_k)
    expected = best.softmax(-1) if top_k > 1 else logits.softmax(-1).amax(-1, keepdim=True)
    unused = abstains & (expected_ids == experts - 1)
    expected_ids, expected = expected_ids.masked_fill(unused, -1), expected.masked_fill(unused, 0)
    assert torch.equal(ids[routed, :top_k].long(), expected_ids)
    assert distance(weights[routed, :top_k], expected) < 1e-5
    assert (ids[1] == -1).all() and (ids[:, top_k:] == -1).all()


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([3, 1, 2, 0], [0, 2, 1]), ([2, 3, 0, 1], [1, 0, 3]), ([0, 1, 3, 2], [2, 3, 0]), ([1, 1, 1, 1], [0, 1, 2])],
)
def test_route_always_keeps_a_shared_expert(sgmm, device, scores, expected):
    x, bias = torch.ones(1, 64, dtype=BF16, device=device), torch.tensor(scores, dtype=FP32, device=device)
    ids, weights = torch.full((1, 3), -1, dtype=torch.int32, device=device), torch.zeros(1, 3, device=device)
    sgmm.route(x, bias.new_zeros(4, 64), bias, 3, 1e-6, x[:, 0] > 0, (ids, weights), shared=True)
    assert ids.tolist() == [expected] and distance(weights[0], bias[expected].softmax(0)) < 1e-5


def test_route_gives_valid_ids_for_nan_input(sgmm, device):
    x = torch.full((1, 1280), torch.nan, dtype=BF16, device=device)
    route = torch.full((1, 2), -1, dtype=torch.int32, device=device), torch.zeros(1, 2, device=device)
    routed = torch.ones(1, dtype=torch.bool, device=device)
    sgmm.route(x, torch.ones(8, 1280, device=device), torch.ones(8, device=device), 2, 1e-6, routed, route)
    assert route[0].tolist() == [[0, 1]]


@pytest.mark.parametrize(("features", "dtype"), [(4096, BF16), (2312, FP16), (67, BF16)])
def test_rms_norm_matches_float64(sgmm, device, features, dtype):
    wide, residual = (randn(3, size, dtype=dtype, device=device, std=2) for size in (features + 24, features))
    x, gain, rest = wide[:, :features], randn(features, dtype=dtype, device=device), wide[:, features:].clone()
    expected = rms_norm(x, gain.double() + 1, 0.5)
    added = sgmm.rms_norm(x, gain, 0.5, 1.0, factor=0.3, residual=residual, scalar=x.new_full((1,), -2))
    assert distance(added, -2 * (residual + 0.3 * expected)) < TOLERANCE[dtype]
    sgmm.rms_norm(x, gain, 0.5, 1.0, in_place=True)
    assert distance(x, expected) < TOLERANCE[dtype] and torch.equal(wide[:, features:], rest)
