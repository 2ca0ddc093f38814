"""A repeatable `sgmm_linear` gives a token the same bits in any launch."""

import pytest
import torch
from packed_cases import FORMATS
from sgmm_cases import BF16, FP16, FP32, TOLERANCE, expected_output, randn, random_layer, random_route, with_vectors
from tiny import distance
from torch.nn import functional

from peft_adafuse.ops.reference import Operand

KINDS = ["gated", "three with vectors", "pool", "odd", "table", "int4"]


@pytest.mark.parametrize("kind", KINDS)
def test_bits_do_not_depend_on_other_tokens(sgmm, device, kind):
    on_gpu, dtype = device.type == "cuda", FP16 if kind == "odd" else BF16
    inputs, outputs = (67, 37) if kind == "odd" else (4096, 3072) if on_gpu else (640, 48)
    count, pool = {"gated": 2, "three with vectors": 3}.get(kind, 1), kind == "pool"
    layers = [random_layer(inputs, outputs, 12, 16, dtype, FP32, device, count > 2, pool) for _ in range(count)]
    stored = layers = [*map(with_vectors, layers)] if count > 2 else layers
    if kind in FORMATS:
        packed, values = FORMATS[kind](outputs, inputs, device)
        stored, layers = [layers[0]._replace(weight=packed)], [layers[0]._replace(weight=values.to(device))]
    tokens, counters = 150 if on_gpu else 70, sgmm.new_counters(device)
    x, route = randn(tokens, inputs, dtype=dtype, device=device), random_route(tokens, 3, 12, device, holes=True)
    residual = randn(tokens, outputs, dtype=dtype, device=device) if count == 1 else None

    def run(own=slice(None), layers=stored, route=route, **options):
        options |= {"glu": "silu"} if count == 2 else {"residual": residual[own]} if count == 1 else {}
        return sgmm.sgmm_linear(x[own], layers, [part[own] for part in route], counters, repeatable=True, **options)

    whole, exact = run(), [expected_output(layer, x, route) for layer in layers]
    expected = functional.silu(exact[0]) * exact[1] if count == 2 else torch.cat(exact, 1)
    assert distance(whole, expected + (0 if residual is None else residual)) < TOLERANCE[dtype]
    for size in (1, 2, 4, 8, 16, 32, 64) if on_gpu else (1, 16):
        assert torch.equal(run(slice(5, 5 + size)), whole[5 : 5 + size])
    if kind not in FORMATS:
        products = [sgmm.sgmm_linear(x, [Operand(*one[:2])], None, counters, repeatable=True) for one in layers]
        assert torch.equal(run(products=products), whole)
    if pool:
        turned = layers[0]._replace(**{name: getattr(layers[0], name).flip(0) for name in ("a", "b", "ranks")})
        assert torch.equal(run(layers=[turned], route=(torch.where(route[0] < 0, -1, 11 - route[0]), route[1])), whole)
    assert not counters.any()
