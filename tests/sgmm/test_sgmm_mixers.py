"""The kernels for Gated DeltaNet and for a base model's own mixture of experts, against float64 loops."""

import pytest
import torch
from sgmm_cases import BF16, FP16, FP32, TOLERANCE, randn, rms_norm
from tiny import distance
from torch.nn import functional


def expected_delta(x, key_heads, key_dim, heads, taps, decay, gain):
    """For one whole sequence."""
    values = heads * len(gain)
    mixed, gates, strength, pace = x.double().split([len(taps), values, heads, heads], 1)
    mixed = functional.conv1d(functional.pad(mixed.T, (taps.shape[2] - 1, 0)), taps.double(), groups=len(taps))
    q, k, v = functional.silu(mixed).T.split([key_heads * key_dim] * 2 + [values], 1)
    q, k = (part.view(len(x), key_heads, -1).repeat_interleave(heads // key_heads, 1) for part in (q, k))
    q, k = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
    state, outputs = q.new_zeros(heads, key_dim, len(gain)), []
    for token in range(len(x)):
        state = state * (-decay[0].exp() * functional.softplus(pace[token] + decay[1])).exp()[:, None, None]
        error = v[token].view(heads, -1) - torch.einsum("hk,hkv->hv", k[token], state)
        state = state + torch.einsum("h,hk,hv->hkv", strength[token].sigmoid(), k[token], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[token], state) * key_dim**-0.5)
    return rms_norm(torch.stack(outputs), gain, 1e-4).flatten(1) * functional.silu(gates)


@pytest.mark.parametrize(
    ("key_heads", "key_dim", "heads", "dim", "dtype"), [(2, 32, 4, 8, FP16), (1, 128, 2, 128, BF16)]
)
def test_gated_delta_in_chunks_and_token_by_token(sgmm, device, key_heads, key_dim, heads, dim, dtype):
    channels = 2 * key_heads * key_dim + heads * dim
    texts = randn(2, 70, channels + heads * (dim + 2), dtype=dtype, device=device)
    taps, gain = randn(channels, 1, 4, dtype=dtype, device=device, std=0.5), 1 + randn(dim, dtype=dtype, device=device)
    decay = tuple(randn(heads, dtype=FP32, device=device) - 1 for _ in range(2))
    memory = (
        torch.full((3, heads, 2 * key_dim + dim, 4), torch.nan, dtype=dtype, device=device),
        torch.full((3, heads, dim, key_dim), torch.nan, device=device),
    )

    def step(spans, runs):
        x = torch.cat([text[span.start : span.stop] for text, span in zip(texts, spans, strict=True)])
        lists = ([2] * len(spans[0]) + [0] * len(spans[1]), [*spans[0], *spans[1]], runs or [])
        states, indices, listed = (torch.tensor(part, dtype=torch.int32, device=device) for part in lists)
        options = {"taps": taps, "decay": decay, "norm": (gain, 1e-4)}
        return sgmm.gated_delta(x, memory, states, indices, listed if runs else None, **options).split(
            list(map(len, spans))
        )

    steps = [
        step((range(37), range(2)), [2, 0, 37, 37, 2]),
        step((range(37, 38), range(2, 3)), None),
        step((range(38, 70), range(3, 70)), [2, 32, 67, 0, 32]),
    ]
    for text, parts in zip(texts, zip(*steps, strict=True), strict=True):
        expected = expected_delta(text, key_heads, key_dim, heads, taps, decay, gain)
        assert distance(torch.cat(parts), expected) < TOLERANCE[dtype]
    assert memory[1][1].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden", "inner", "normalised", "shared", "dtype"),
    [
        (2, 70, 8, 1160, 24, True, True, BF16),
        (2, 3, 2, 16, 4200, False, False, FP16),
        (9, 70, 8, 200, 24, True, True, BF16),
        (21, 3, 2, 16, 136, False, False, FP16),
        (50, 4, 2, 72, 40, True, False, BF16),
        (210, 3, 2, 136, 72, True, False, BF16),
    ],
)
def test_mixture_reads_only_the_chosen_experts(
    sgmm, device, tokens, experts, top_k, hidden, inner, normalised, shared, dtype
):
    x, extra = randn(2, tokens, hidden, dtype=dtype, device=device, std=0.3)
    logits, gain = (
        randn(tokens, experts + shared, dtype=dtype, device=device),
        randn(hidden, dtype=dtype, device=device),
    )
    logits[0, :3] = 2.5  # a tie, which the lower index wins
    gate_up = randn(experts, 2 * inner, hidden, dtype=dtype, device=device, std=hidden**-0.5)
    down = randn(experts, hidden, inner, dtype=dtype, device=device, std=inner**-0.5)
    weights, ids = (
        part[:, :top_k] for part in logits[:, :experts].double().softmax(-1).sort(descending=True, stable=True)
    )
    weights = weights / weights.sum(-1, keepdim=True) if normalised else weights
    unused = [expert for expert in range(experts) if expert not in ids]
    gate_up[unused] = down[unused] = torch.nan

    gates, ups = torch.einsum("tkoh,th->tko", gate_up[ids].double(), rms_norm(x, gain.double() + 1, 0.1)).chunk(2, -1)
    expected = x + torch.einsum("tk,tkhi,tki->th", weights, down[ids].double(), functional.silu(gates) * ups)
    expected += logits[:, -1:].double().sigmoid() * extra if shared else 0
    options = {"norm": (gain, 0.1, 1), "top_k": top_k, "normalised": normalised, "shared": extra if shared else None}
    counters = sgmm.new_counters(device)
    y, again, _ = (
        sgmm.mixture(x, own, gate_up, down, counters, **options) for own in (logits, logits, logits * torch.nan)
    )
    assert distance(y, expected) < TOLERANCE[dtype] and torch.equal(y, again) and not counters.any()
