import pytest
import torch
from sgmm_cases import BF16, FP16, FP32, TOLERANCE, expected_weight, random_layer, random_route
from tiny import distance

from peft_adafuse.ops import reference

ALIGNED = [(64, 48, 16), (520, 536, 16), (8, 16, 3)]
ODD = [(1, 1, 1), (67, 531, 5), (515, 19, 9)]


def one_route(width, device):
    return tuple(part[0] for part in random_route(1, width, 5, device, holes=width > 2))


def check_both_forms(ops, device, shapes, dtype, bank, width, tolerance, ragged):
    layers = [random_layer(i, o, 5, rank, dtype, bank, device, ragged=ragged) for i, o, rank in shapes]
    originals = [layer.weight.clone() for layer in layers]
    first, second = one_route(width, device), one_route(width, device)

    copies = [torch.full_like(weight, torch.nan) for weight in originals]
    table = ops.SegmentTable(layers, copies, width, False)
    ops.sgmm_merge(table, first)
    bits = [copy.clone() for copy in copies]
    ops.sgmm_merge(table, first)
    for layer, copy, original, before in zip(layers, copies, originals, bits, strict=True):
        assert distance(copy, expected_weight(layer, first)) < tolerance
        assert torch.equal(layer.weight, original) and torch.equal(copy, before)

    in_place = [layer._replace(weight=copy) for layer, copy in zip(layers, copies, strict=True)]
    ops.sgmm_merge(ops.SegmentTable(in_place, copies, width, True), second, old=first)
    for layer, copy in zip(layers, copies, strict=True):
        assert distance(copy, expected_weight(layer, second)) < 1.5 * tolerance


@pytest.mark.parametrize(
    ("shapes", "dtype", "bank", "width"),
    [(ALIGNED, BF16, FP32, 2), (ODD, FP16, FP16, 4), ([(72, 40, 100)], BF16, BF16, 2)],
)
def test_kernel_matches_float64(sgmm, device, shapes, dtype, bank, width):
    check_both_forms(sgmm, device, shapes, dtype, bank, width, TOLERANCE[dtype], ragged=True)


@pytest.mark.gpu
def test_kernel_matches_float64_on_real_shapes(sgmm):
    shapes = [(4096, 4096, 16), (4096, 11008, 16), (11008, 4096, 16)]
    check_both_forms(sgmm, torch.device("cuda", 0), shapes, BF16, FP32, 2, TOLERANCE[BF16], ragged=False)


def test_reference_matches_float64():
    check_both_forms(reference, "cpu", ODD, FP32, FP32, 4, 1e-6, ragged=False)


def test_all_layers_take_one_launch(sgmm, device, monkeypatch):
    launches = []
    monkeypatch.setattr(sgmm.driver, "launch", lambda kernel, *args: launches.append(kernel.function))
    layers = [random_layer(i, o, 5, rank, BF16, FP32, device) for i, o, rank in ALIGNED + ODD]
    sgmm.sgmm_merge(sgmm.SegmentTable(layers, [layer.weight for layer in layers], 2, False), one_route(2, device))
    assert launches == ["sgmm_merge"]


def test_more_ranks_than_shared_memory_holds_are_refused(sgmm, device):
    layer = random_layer(8, 8, 5, 1024, BF16, BF16, device)
    with pytest.raises(ValueError, match="this one needs 10240"):
        sgmm.SegmentTable([layer], [layer.weight], 5, True)
