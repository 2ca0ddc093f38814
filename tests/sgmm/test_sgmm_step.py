"""The two other kernels of a fused step: the router and attention."""

import pytest
import torch
from sgmm_cases import BF16, FP16, FP32, TOLERANCE, randn, rms_norm
from tiny import distance


@pytest.mark.parametrize(("inputs", "experts", "top_k"), [(1280, 8, 2), (67, 70, 5), (64, 3, 1)])
def test_route_matches_float64_and_leaves_pinned_rows(sgmm, device, inputs, experts, top_k):
    x = randn(4, inputs, dtype=BF16, device=device, std=0.002)
    weight = randn(experts, inputs, dtype=FP32, device=device, std=inputs**-0.5)
    bias = randn(experts, dtype=FP32, device=device)
    routed = torch.tensor([True, False, True, True], device=device)
    ids, weights = torch.full((4, 6), -1, dtype=torch.int32, device=device), torch.zeros(4, 6, device=device)
    sgmm.route(x, weight, bias, top_k, 1e-6, routed, (ids, weights))

    logits = (rms_norm(x, torch.ones(1, device=device), 1e-6) @ weight.double().T + bias)[routed]
    best, expected_ids = logits.topk(top_k)
    expected = best.softmax(-1) if top_k > 1 else logits.softmax(-1).amax(-1, keepdim=True)
    assert torch.equal(ids[routed, :top_k].long(), expected_ids)
    assert distance(weights[routed, :top_k], expected) < 1e-5
    assert (ids[1] == -1).all() and (ids[:, top_k:] == -1).all()


def test_route_gives_valid_ids_for_nan_input(sgmm, device):
    x = torch.full((1, 1280), torch.nan, dtype=BF16, device=device)
    route = torch.full((1, 2), -1, dtype=torch.int32, device=device), torch.zeros(1, 2, device=device)
    routed = torch.ones(1, dtype=torch.bool, device=device)
    sgmm.route(x, torch.ones(8, 1280, device=device), torch.ones(8, device=device), 2, 1e-6, routed, route)
    assert route[0].tolist() == [[0, 1]]


def check_attention(sgmm, device, rows, query_heads, key_heads, dim, length, window, normed, dtype):
    qkv = randn(rows, (query_heads + 2 * key_heads) * dim, dtype=dtype, device=device)
    cache = tuple(randn(rows, key_heads, length + 9, dim, dtype=dtype, device=device) for _ in range(2))
    for part in cache:
        part[:, :, length:] = torch.nan
    mask = torch.rand(rows, length + 9, device=device) > 0.2
    mask[0, : length * 2 // 3], mask[:, length] = False, True
    positions = torch.arange(rows, device=device) * 1000 + length
    frequency = 1e4 ** -torch.linspace(0, 1, dim // 2, device=device)
    gains = [1 + randn(dim, dtype=dtype, device=device, std=0.2) for _ in range(2)]

    q, k, v = qkv.double().view(rows, -1, dim).split([query_heads, key_heads, key_heads], 1)
    if normed:
        q, k = rms_norm(q, gains[0], 0.1), rms_norm(k, gains[1], 0.1)
    turn = 1.1 * torch.exp(1j * (positions[:, None, None].float() * frequency).double())
    q, k = (torch.complex(*part.chunk(2, -1)) * turn for part in (q, k))
    q, k = (torch.cat([part.real, part.imag], -1) for part in (q, k))
    keys, values = (
        torch.cat([old[:, :, :length].double(), new[:, :, None]], 2).repeat_interleave(query_heads // key_heads, 1)
        for old, new in zip(cache, (k, v), strict=True)
    )
    visible = mask[:, : length + 1] & (torch.arange(length + 1, device=device) > length - (window or length + 1))
    scores = torch.einsum("rhd,rhsd->rhs", q, keys).mul(dim**-0.5).masked_fill(~visible[:, None], -torch.inf)
    expected = torch.einsum("rhs,rhsd->rhd", scores.softmax(-1), values).flatten(1)

    counters = sgmm.new_counters(device)
    arguments = (qkv, cache, mask, torch.tensor(length, device=device), positions, counters)
    options = {"rotary": (frequency, 1.1), "scale": dim**-0.5, "window": window}
    out, again = (sgmm.attend(*arguments, **options, head_norm=(*gains, 0.1) if normed else None) for _ in range(2))
    assert distance(out, expected) < TOLERANCE[dtype]
    assert distance(cache[0][:, :, length], k) < TOLERANCE[dtype] and torch.equal(cache[1][:, :, length].double(), v)
    assert torch.equal(out, again) and not counters.any() and cache[0][:, :, length + 1 :].isnan().all()


@pytest.mark.parametrize(
    "case",
    [
        (1, 1, 1, 128, 1300, None, False, BF16),
        (3, 1, 1, 24, 2200, None, False, BF16),
        (2, 4, 2, 16, 0, None, False, FP16),
        (3, 14, 2, 80, 150, 40, True, BF16),
        (1, 12, 1, 256, 600, None, True, FP16),
    ],
    ids=str,
)
def test_attend_matches_float64(sgmm, device, case):
    check_attention(sgmm, device, *case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [(1, 32, 32, 128, 8192, None), (1, 32, 8, 128, 5000, 4096), (64, 32, 8, 64, 300, None)]
)
def test_attend_matches_float64_on_real_shapes(sgmm, case):
    check_attention(sgmm, torch.device("cuda", 0), *case, False, BF16)
