"""The kernels of a training pass, against autograd in float64."""

import pytest
import torch
from sgmm_cases import BF16, FP16, FP32, TOLERANCE, randn, random_layer, random_route, rms_norm
from tiny import distance
from torch.nn import functional


def exact(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def check_experts(sgmm, device, tokens, inputs, outputs, ranks, experts, width, dtype, bank):
    layers = [
        random_layer(inputs, *pair, dtype, bank, device) for pair in zip(outputs, [experts] * 4, ranks, strict=False)
    ]
    x, (ids, weights) = (
        randn(tokens, inputs, dtype=dtype, device=device),
        random_route(tokens, width, experts, device, True),
    )
    grads = randn(tokens, sum(outputs), dtype=dtype, device=device).split(outputs, 1)
    wide_x, wide_weights, *banks = exact(x, weights, *(one.a for one in layers), *(one.b for one in layers))
    gates = wide_x.new_zeros(tokens, experts + 1).scatter(1, ids.long() % (experts + 1), wide_weights)[:, :-1]
    for a, b, grad in zip(banks, banks[len(layers) :], grads, strict=False):
        hidden = (wide_x @ a.flatten(0, 1).T).view(tokens, experts, -1) * gates[..., None]
        (1.5 * hidden.flatten(1) @ b.flatten(0, 1) * grad).sum().backward(retain_graph=True)

    def run():
        groups = sgmm.group_tokens((ids, weights), experts)
        plain = x.new_full(sgmm.hidden_shape([one.a for one in layers], groups), torch.nan)
        kept = sgmm.sgmm_shrink(x, layers, groups, plain=plain).hidden, plain
        out = [torch.full_like(bank, torch.nan) for one in layers for bank in (one.a, one.b)]
        return [*sgmm.expert_grads(x, grads, layers, groups, kept, out=out), *out[::2], *out[1::2]]

    for ours, again, theirs in zip(run(), run(), (wide_x, wide_weights, *banks), strict=True):
        assert distance(ours, theirs.grad) < TOLERANCE[dtype] and torch.equal(ours, again)


@pytest.mark.parametrize(
    "case",
    [
        (37, 1096, (72, 40, 136), (4, 16, 33), 8, 2, BF16, FP32),
        (70, 67, (37,), (9,), 64, 5, FP16, FP16),
        (300, 40, (72, 72), (8, 8), 3, 1, BF16, BF16),
        (1030, 24, (600,), (16,), 2, 2, BF16, FP32),
    ],
    ids=str,
)
def test_the_experts_gradients(sgmm, device, case):
    check_experts(sgmm, device, *case)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [8, 64])
@pytest.mark.parametrize(("inputs", "outputs"), [(4096, (4096, 1024, 1024)), (1024, (3072, 3072)), (12288, (4096,))])
def test_the_experts_gradients_on_real_shapes(sgmm, experts, inputs, outputs):
    check_experts(sgmm, torch.device("cuda", 0), 4099, inputs, outputs, (16,) * 3, experts, 2, BF16, FP32)


@pytest.mark.parametrize(("features", "stream", "dtype"), [(4104, BF16, BF16), (67, FP32, FP16), (264, FP32, BF16)])
def test_the_norm_and_its_gradient(sgmm, device, features, stream, dtype):
    x, other = (randn(5, 2 * features, dtype=stream, device=device)[:, :features] for _ in range(2))
    gain, grad = randn(features, dtype=stream, device=device), randn(5, features, dtype=dtype, device=device)
    expected = rms_norm(wide := exact(x)[0], gain.double() + 1, 0.1)
    expected.backward(grad.double())
    assert distance(sgmm.rms_norm(x, gain, 0.1, 1, dtype=dtype), expected) < TOLERANCE[dtype]
    found = sgmm.rms_norm_grad(x, gain, 0.1, 1, grad, other.contiguous())
    assert distance(found, wide.grad + other) < TOLERANCE.get(stream, 1e-5) and found.dtype == stream


@pytest.mark.parametrize(("size", "activation", "dtype"), [(1096, "silu", BF16), (37, "gelu_tanh", FP16)])
def test_the_gates_gradients(sgmm, device, size, activation, dtype):
    a, b, grad = randn(3, 3 * size, dtype=dtype, device=device, std=2).chunk(3, 1)
    wide_a, wide_b = exact(a, b)
    gate = functional.silu(wide_a) if activation == "silu" else functional.gelu(wide_a, approximate="tanh")
    (gate * wide_b).backward(grad.double())
    found = sgmm.glu_grad(a, b, grad.contiguous(), activation)
    assert distance(found, torch.cat([wide_a.grad, wide_b.grad], 1)) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("dim", "pairs", "gain", "parts"), [(128, 64, BF16, 2), (128, 48, None, 2), (24, 5, FP32, 2), (512, 0, BF16, 1)]
)
def test_heads_are_normed_and_rotated_and_back(sgmm, device, dim, pairs, gain, parts):
    heads = randn(7, 4 * dim, dtype=BF16, device=device).split([3 * dim, dim], 1)[:parts]
    turns = 1e4 * torch.rand(7, 1, pairs, dtype=torch.float64, device=device)
    gains = [randn(dim, dtype=gain or BF16, device=device) for _ in range(2)]
    options = (dim, torch.cat([turns.cos(), turns.sin()], 1).float() if pairs else None, gain and (*gains, 0.1, 1))
    found = sgmm.rotate_heads(heads, *options)
    grads = [torch.randn_like(y.transpose(0, 1).contiguous()).transpose(0, 1) for y in found]
    back = sgmm.rotate_heads(heads, *options, grads)
    for index, x in enumerate(exact(*heads)):
        y = x.view(7, -1, dim) if gain is None else rms_norm(x.view(7, -1, dim), gains[index].double() + 1, 0.1)
        turned = torch.complex(y[..., :pairs], y[..., pairs : 2 * pairs]) * torch.exp(1j * turns)
        (y := torch.cat([turned.real, turned.imag, y[..., 2 * pairs :]], -1)).backward(grads[index].double())
        assert (
            distance(found[index], y) < TOLERANCE[BF16] and distance(back[index].flatten(1), x.grad) < TOLERANCE[BF16]
        )


@pytest.mark.parametrize(("size", "factor", "cap", "dtype"), [(9000, 1, None, BF16), (37, 0.25, 2.0, FP16)])
def test_the_loss_and_its_gradient(sgmm, device, size, factor, cap, dtype):
    logits, labels = randn(4, size, dtype=dtype, device=device, std=8), torch.tensor([0, size - 1, 5, 9], device=device)
    scores = factor * (wide := exact(logits)[0])
    expected = functional.cross_entropy(cap * (scores / cap).tanh() if cap else scores, labels, reduction="none")
    expected.sum().backward()
    assert distance(sgmm.cross_entropy(logits, labels, factor, cap), expected) < 1e-5
    assert distance(logits, wide.grad) < TOLERANCE[dtype]
