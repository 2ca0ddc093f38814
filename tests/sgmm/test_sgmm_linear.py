import dataclasses
import functools
from unittest import mock

import pytest
import torch
from packed_cases import FORMATS
from sgmm_cases import (
    BF16,
    FP16,
    FP32,
    TOLERANCE,
    base_output,
    expected_output,
    quantized_layer,
    randn,
    random_layer,
    random_route,
    rms_norm,
    with_vectors,
)
from tiny import distance
from torch.nn import functional

from peft_adafuse.ops import reference


@dataclasses.dataclass
class Case:
    tokens: int
    inputs: int
    outputs: tuple
    ranks: tuple = (16, 16, 16)
    experts: int = 8
    width: int = 2
    dtype: torch.dtype = BF16
    bank: torch.dtype = FP32
    options: str = ""
    bits: int = 0
    packed: str = ""

    def __str__(self):
        return f"{self.tokens}x{self.inputs}x{self.outputs}-{self.options}-{self.bits}{self.packed}".replace(" ", "")

    def run(self, sgmm, device):
        """The kernel's output, a function that computes it again, and the float64 answer."""
        flags = self.options.split()
        layers = [
            random_layer(
                self.inputs, out, self.experts, rank, self.dtype, self.bank, device, "bias" in flags, "ragged" in flags
            )
            for out, rank in zip(self.outputs, self.ranks, strict=False)
        ]
        if "narrow" in flags:  # as in a pool, no expert fills its slot
            layers = [layer._replace(ranks=layer.ranks // 3) if layer.a is not None else layer for layer in layers]
        if "vectors" in flags:
            layers = [with_vectors(layer, gains=index != 1, biases=index != 2) for index, layer in enumerate(layers)]
        stored = layers
        if self.bits:
            stored, layers = zip(*(quantized_layer(layer, self.bits) for layer in layers), strict=True)
        if self.packed:
            weights = [FORMATS[self.packed](out, self.inputs, device) for out in self.outputs]
            stored = [layer._replace(weight=pair[0]) for layer, pair in zip(stored, weights, strict=True)]
            layers = [layer._replace(weight=pair[1].to(device)) for layer, pair in zip(layers, weights, strict=True)]
        x = randn(self.tokens, self.inputs, dtype=self.dtype, device=device, std=3 if "norm" in flags else 1)
        route = random_route(self.tokens, self.width, self.experts, device, "holes" in flags)
        if "same" in flags:
            route = tuple(part[:1].repeat(self.tokens, 1) for part in route)
        options = {"glu": "gelu_tanh" if "tanh" in flags else "silu" if "glu" in flags else None}
        normed, offset = x, int("offset" in flags)
        if "norm" in flags:
            options["norm"] = (1 - offset + randn(self.inputs, dtype=self.dtype, device=device, std=0.3), 0.5, offset)
            normed = rms_norm(x, options["norm"][0].double() + offset, 0.5)
        parts = [expected_output(layer, normed, route) for layer in layers]
        if "joined" in flags:
            (layer,), half, parts = stored, self.outputs[0] // 2, parts[0].chunk(2, -1)
            halves = zip((layer.weight[:half], layer.weight[half:]), layer.bias.chunk(2), (0, half), strict=True)
            stored = [layer._replace(weight=weight, bias=bias, b_first=first) for weight, bias, first in halves]
        gate = functools.partial(functional.gelu, approximate="tanh") if "tanh" in flags else functional.silu
        expected = gate(parts[0]) * parts[1] if "glu" in flags else torch.cat(parts, -1)
        if "residual" in flags:
            options |= {"residual": randn(*expected.shape, dtype=self.dtype, device=device), "factor": 0.7}
            expected = 0.7 * expected + options["residual"]
        counters = sgmm.new_counters(device)

        def launch():
            if "grouped" in flags:
                return launch_grouped(sgmm, x, stored, route, self.experts, **options)
            y = sgmm.sgmm_linear(x, stored, route, counters, **options)
            assert not counters.any()
            return y

        return launch(), launch, expected


def launch_grouped(sgmm, x, layers, route, experts, gelu=False, **options):
    bases, shrunk = [base_output(layer, x).to(x.dtype) for layer in layers], None
    bases = torch.cat(bases, 1).split([base.shape[1] for base in bases], 1)
    if any(layer.a is not None for layer in layers):
        groups = sgmm.group_tokens(route, experts)
        shrunk = sgmm.sgmm_shrink(x, layers, groups, gelu)
    return sgmm.sgmm_expand(bases, layers, shrunk, **options)


SMALL = [
    Case(1, 2560, (48,)),
    Case(1, 1, (1,), ranks=(1,), experts=1, width=1),
    Case(1, 67, (37,), ranks=(5,), dtype=FP16, bank=FP16, options="bias residual"),
    Case(2, 136, (40, 24, 19), ranks=(4, 0, 33), bank=BF16, options="norm bias ragged"),
    Case(3, 1100, (21, 21), ranks=(3, 8), experts=3, options="norm glu bias"),
    Case(7, 264, (40,), experts=40, width=5, options="holes ragged residual"),
    Case(13, 1032, (40, 40), ranks=(4, 4), dtype=FP16, options="norm glu holes"),
    Case(30, 328, (70, 40, 40), ranks=(3, 3, 3), options="norm same"),
    Case(70, 776, (33,), ranks=(2,), experts=4, options="residual holes"),
    Case(5, 72, (50,), ranks=(0,), options="norm"),
    Case(2, 520, (400,), ranks=(100,), experts=3, options="ragged"),
    Case(1, 264, (136, 72), ranks=(9, 4), options="norm ragged", bits=8),
    Case(3, 67, (37,), ranks=(5,), dtype=FP16, options="residual", bits=8),
    Case(20, 200, (136, 136), ranks=(40, 3), options="norm glu holes", bits=4),
    Case(2, 131, (69,), ranks=(5,), options="ragged bias", bits=4),
    Case(3, 600, (72, 40), ranks=(64, 40), bank=BF16, options="norm ragged narrow"),
    Case(40, 200, (50,), ranks=(64,), experts=12, options="ragged narrow holes", bits=8),
    Case(
        29, 520, (72, 40, 24), ranks=(64, 0, 20), experts=32, width=1, bank=BF16, options="norm ragged narrow by_token"
    ),
    Case(16, 264, (53, 53), ranks=(37, 5), experts=20, dtype=FP16, options="norm glu ragged holes by_token"),
    Case(70, 67, (37,), ranks=(9,), experts=64, dtype=FP16, bank=FP16, options="residual bias same by_token"),
    Case(2, 136, (40, 24, 8, 5), ranks=(4, 4, 9, 3), options="norm offset bias vectors holes"),
    Case(3, 72, (80,), ranks=(5,), options="norm offset joined glu tanh bias vectors"),
    Case(3, 72, (144,), ranks=(5,), options="joined glu bias", bits=4),
    Case(16, 72, (80,), ranks=(5,), experts=20, options="joined glu bias by_token"),
]
PACKED = [
    Case(1, 4672, (70, 40, 19), ranks=(4, 0, 9), options="norm bias", packed="nested"),
    Case(2, 576, (208,), ranks=(5,), dtype=FP16, options="norm offset joined glu bias vectors", packed="nested256"),
    Case(13, 1344, (101,), ranks=(0,), options="residual", packed="table"),
    Case(70, 320, (50, 50), ranks=(4, 4), options="norm glu holes", bits=4, packed="nested"),
    Case(1, 2624, (300,), options="residual", packed="fp8"),
    Case(5, 192, (80,), ranks=(5,), options="norm joined glu bias", packed="fp8_small_blocks"),
    Case(16, 704, (53, 9), ranks=(9, 5), experts=20, dtype=FP16, options="norm by_token", packed="fp8_rows"),
    Case(1, 4416, (77, 24), options="norm offset", packed="int4"),
    Case(20, 1088, (144,), ranks=(5,), options="norm joined glu bias", packed="int4_32"),
]
GROUPED = [
    Case(19, 72, (40, 24, 8, 5), ranks=(4, 4, 9, 3), options="grouped bias vectors holes"),
    Case(19, 72, (144,), ranks=(5,), options="grouped joined glu tanh bias vectors"),
    Case(1, 8, (8,), ranks=(1,), experts=1, width=1, options="grouped"),
    Case(37, 1096, (72, 40, 136), ranks=(4, 0, 33), options="grouped bias ragged holes"),
    Case(70, 67, (37,), ranks=(9,), experts=64, width=5, dtype=FP16, bank=FP16, options="grouped residual holes"),
    Case(40, 136, (72, 72), ranks=(37, 5), experts=3, options="grouped glu same ragged"),
    Case(20, 64, (72, 72), ranks=(0, 0), options="grouped glu"),
    Case(390, 72, (24,), ranks=(64,), experts=40, bank=BF16, options="grouped residual ragged narrow"),
    Case(1030, 40, (24,), experts=3, options="grouped"),
    Case(19, 200, (136, 136), ranks=(20, 3), options="grouped glu ragged", bits=4),
    Case(19, 67, (37,), ranks=(5,), options="grouped", bits=8),
]
LARGE = [
    *(Case(tokens, 4096, (4096, 1024, 1024), options="norm") for tokens in (1, 4, 16, 64)),
    *(Case(tokens, 4096, (11008, 11008), bank=BF16, options="norm glu") for tokens in (1, 8, 32)),
    *(Case(tokens, 11008, (4096,), dtype=FP16, options="residual") for tokens in (1, 50)),
    *(Case(tokens, 4096, (11008, 11008), options="norm glu", bits=bits) for tokens in (1, 32) for bits in (8, 4)),
    Case(32, 4096, (11008, 11008), ranks=(64, 64), experts=32, bank=BF16, options="norm glu ragged narrow holes"),
    Case(128, 4096, (4096, 1024, 1024), options="grouped"),
    Case(700, 4096, (11008, 11008), options="grouped glu holes"),
    Case(200, 11008, (4096,), ranks=(64,), experts=32, width=1, bank=BF16, options="grouped residual ragged narrow"),
    *(Case(1, 4096, (4096, 1024, 1024), options="norm", packed=name) for name in ("nested", "fp8", "int4")),
    *(Case(16, 4096, (2752, 2752), options="norm glu", packed=name) for name in ("nested", "fp8_rows", "int4_256")),
    *(Case(40, 11008, (1024,), options="residual", packed=name) for name in ("table", "fp8", "int4")),
    Case(1, 4099, (4097,), ranks=(300,), options="bias ragged"),
    Case(33, 2048, (8200,), ranks=(64,), experts=256, width=1, bank=BF16, options="ragged"),
]


@pytest.mark.parametrize("case", SMALL + PACKED, ids=str)
def test_matches_float64_on_odd_shapes(sgmm, device, case):
    with mock.patch.object(sgmm.driver, "launch", wraps=sgmm.driver.launch) as launch:
        y, again, expected = case.run(sgmm, device)
    assert dict(launch.call_args.args[0].macros)["BY_TOKEN"] == ("by_token" in case.options)
    assert distance(y, expected) < TOLERANCE[case.dtype]
    assert torch.equal(again(), y)


@pytest.mark.parametrize("case", GROUPED, ids=str)
def test_the_kernels_of_large_steps_match_float64(sgmm, device, case):
    y, again, expected = case.run(sgmm, device)
    assert distance(y, expected) < TOLERANCE[case.dtype]
    assert torch.equal(again(), y)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("nested", BF16), ("table", FP16), ("fp8", BF16), ("fp8_tensor", FP16), ("int4_32", BF16)],
    ids=str,
)
def test_unpacking_rounds_each_value_once(sgmm, device, name, dtype):
    packed, values = FORMATS[name](45, 1088, device)
    unpacked = sgmm.unpack(packed[8:], torch.empty(1, 1088, dtype=dtype, device=device))
    torch.testing.assert_close(unpacked.cpu().float(), values[8:], rtol=0.501 * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weight: [dataclasses.replace(weight, scales=weight.scales[1:])],
        lambda weight: [dataclasses.replace(weight, nested=None)],
        lambda weight: [dataclasses.replace(weight, first_row=8)],
        lambda weight: [dataclasses.replace(weight, group=(1, 32))],
        lambda weight: [dataclasses.replace(weight, shape=(8, 128))],
        lambda weight: [weight, dataclasses.replace(weight, format="fp4")],
        lambda weight: [weight, torch.ones(16, 64, dtype=BF16)],
    ],
)
def test_packed_weights_that_would_be_misread_are_refused(sgmm, monkeypatch, spoil):
    monkeypatch.setattr(sgmm.driver, "launch", None)
    layers = [reference.Operand(weight, None) for weight in spoil(FORMATS["nested"](16, 64, "cpu")[0])]
    with pytest.raises(ValueError, match=r"Expected|quantized alike"):
        sgmm.sgmm_linear(torch.ones(1, 64, dtype=BF16), layers, None, sgmm.new_counters("cpu"))


def test_a_token_that_overflows_spoils_no_other_in_a_large_step(sgmm, device):
    layer, route = random_layer(72, 40, 8, 4, BF16, FP32, device), random_route(20, 2, 8, device)
    x = randn(20, 72, dtype=BF16, device=device)
    x[3], route[1][3] = torch.nan, torch.nan
    assert launch_grouped(sgmm, x, [layer], route, 8).isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_matches_float64_on_real_shapes_with_the_same_bits_every_time(sgmm, case):
    y, again, expected = case.run(sgmm, torch.device("cuda", 0))
    assert distance(y, expected) < TOLERANCE[case.dtype]
    assert all(torch.equal(again(), y) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE[:4] + LARGE[-2:] + PACKED[::4], ids=str)
def test_the_code_and_the_tiles_for_older_cards(sgmm, monkeypatch, case):
    """As for an A10: 99 KB of shared memory, and none of sm_90's instructions."""
    sources = {name: text.replace(b">= 900", b">= 9000") for name, text in sgmm.compiler._sources().items()}
    limits = sgmm.driver.Limits(torch.cuda.get_device_capability(), 72, 101376)
    monkeypatch.setattr(sgmm.compiler, "_sources", lambda: sources)
    monkeypatch.setattr(sgmm.driver, "limits", lambda device: limits)
    monkeypatch.setattr(sgmm.driver, "_function", sgmm.driver._function.__wrapped__)
    y, again, expected = case.run(sgmm, torch.device("cuda", 0))
    assert distance(y, expected) < TOLERANCE[case.dtype] and torch.equal(again(), y)


@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_only_form_adds_to_an_existing_output(sgmm, device, tokens):
    layer = random_layer(200, 75, 4, 6, BF16, FP32, device)
    x, route = randn(tokens, 200, dtype=BF16, device=device), random_route(tokens, 2, 4, device)
    base = base_output(layer, x).to(x.dtype)
    y = sgmm.sgmm_linear(x, [layer._replace(weight=None)], route, sgmm.new_counters(device), residual=base)
    assert distance(y, expected_output(layer, x, route)) < TOLERANCE[BF16]


@pytest.mark.parametrize(("tokens", "experts", "size"), [(1, 4, 1100), (9, 4, 1100), (9, 16, 264)])
def test_gelu_between_the_factors(sgmm, device, tokens, experts, size):
    layer = random_layer(size, size, experts, 13, BF16, FP32, device, ragged=True)
    x, route = (
        randn(tokens, size, dtype=BF16, device=device),
        random_route(tokens, 2, experts, device, holes=tokens > 1),
    )
    y = sgmm.sgmm_linear(x, [layer._replace(weight=None)], route, sgmm.new_counters(device), gelu=True, residual=x)
    identity = layer._replace(weight=torch.eye(size, device=device))
    expected = expected_output(identity, x, route, functional.gelu)
    grouped = launch_grouped(sgmm, x, [identity._replace(weight=identity.weight.to(BF16))], route, experts, gelu=True)
    assert distance(y, expected) < TOLERANCE[BF16] and distance(grouped, expected) < TOLERANCE[BF16]


@pytest.mark.gpu
def test_a_block_that_stops_waiting_computes_the_same_bits(sgmm, monkeypatch):
    y, again, _ = Case(4, 1024, (512, 256), options="norm").run(sgmm, torch.device("cuda", 0))
    choose = sgmm.tiling.choose_tiling
    monkeypatch.setattr(sgmm.tiling, "choose_tiling", lambda *args: dataclasses.replace(choose(*args), patience=0))
    monkeypatch.setattr(sgmm.linear, "_specialise", sgmm.linear._specialise.__wrapped__)
    assert torch.equal(again(), y)


@pytest.mark.parametrize("tokens", [1, 5])
def test_reference_matches_float64(tokens):
    layer = with_vectors(random_layer(33, 21, 6, 5, FP32, FP32, "cpu", bias=True))
    x, route = torch.randn(tokens, 33), random_route(tokens, 4, 6, "cpu", holes=True)
    expected = expected_output(layer, x, route)
    assert distance(reference.sgmm_linear(x, [layer], route), expected) < 1e-6
    base = x @ layer.weight.T + layer.bias
    assert distance(reference.sgmm_linear(x, [layer._replace(weight=None)], route, residual=base), expected) < 1e-6


@pytest.mark.parametrize(
    "spoil",
    [
        lambda layer: layer._replace(weight=layer.weight.T.contiguous().T),
        lambda layer: layer._replace(weight=layer.weight.half()),
        lambda layer: layer._replace(b=layer.b[..., :8].contiguous()),
        lambda layer: layer._replace(b=None),
    ],
)
def test_operands_that_would_be_misread_are_refused(sgmm, spoil):
    layer = spoil(random_layer(16, 16, 2, 2, BF16, FP32, "cpu"))
    with pytest.raises(ValueError, match=r"Expected a contiguous|both banks"):
        sgmm.sgmm_linear(torch.ones(1, 16, dtype=BF16), [layer], random_route(1, 1, 2, "cpu"), sgmm.new_counters("cpu"))
