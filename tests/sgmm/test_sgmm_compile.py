"""NVRTC needs no GPU, so every kernel is compiled here for every supported architecture."""

import concurrent.futures
import random

import pytest
import torch
from packed_cases import FORMATS
from sgmm_cases import BF16, FP16, FP32

from peft_adafuse.ops.paged import Paging
from peft_adafuse.ops.quantized import Quantized
from peft_adafuse.ops.reference import Operand
from peft_adafuse.sampling.trees import GuessedText, Successors

# Multiprocessors, and the most shared memory of a block: A100, A10, L4, H100 and RTX 5090.
CARDS = {
    (8, 0): (108, 166912),
    (8, 6): (72, 101376),
    (8, 9): (58, 101376),
    (9, 0): (132, 232448),
    (12, 0): (170, 101376),
}


@pytest.fixture
def nvrtc(sgmm, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAFUSE_KERNEL_CACHE", str(tmp_path / "cache"))
    try:
        sgmm.compiler.nvrtc_version()
    except sgmm.KernelError as error:
        pytest.skip(str(error))


def kernels_of_a_model(sgmm, monkeypatch, capability, tokens, dtype, hidden=4096, inner=11008):
    """What a fused step, an experts-only layer, a quantized bottleneck and both merges would launch."""
    kernels = []
    monkeypatch.setattr(sgmm.driver, "limits", lambda device: sgmm.driver.Limits(capability, *CARDS[capability]))
    monkeypatch.setattr(sgmm.driver, "launch", lambda kernel, *args, **options: kernels.append(kernel))

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def layer(inputs, outputs):
        return Operand(
            empty(outputs, inputs), None, empty(8, 16, inputs, dtype=FP32), empty(8, 16, outputs, dtype=FP32)
        )

    x, counters = empty(tokens, hidden), sgmm.new_counters("cpu")
    route, rows = (empty(tokens, 2, dtype=torch.int32), empty(tokens, 2, dtype=FP32)), empty(tokens, dtype=torch.bool)
    square, wide = layer(hidden, hidden), layer(hidden, inner)
    sgmm.sgmm_linear(x, [wide, wide], route, counters, norm=(empty(hidden), 1e-6, 0), glu="silu")
    sgmm.sgmm_linear(x, [square], route, counters, residual=x)
    products = [x] if tokens > 1 else None
    sgmm.sgmm_linear(x, [square], route, counters, residual=x, repeatable=True, products=products)
    for name in {(1, BF16): ("nested", "int4"), (1, FP16): ("fp8",)}.get((tokens, dtype), ("table",)):
        packed = layer(1024, 256)._replace(weight=FORMATS[name](256, 1024, "cpu")[0])
        sgmm.sgmm_linear(empty(tokens, 1024), [packed], route, counters, norm=(empty(1024), 1e-6, 0))
        sgmm.unpack(packed.weight, empty(tokens, 1024))
    if tokens == 1:
        sgmm.sgmm_linear(x, [square._replace(weight=None)], route, counters, residual=x)
        codes = Quantized.zeros(8, 16, hidden, 8 if dtype == BF16 else 4)
        sgmm.sgmm_linear(x, [Operand(None, None, codes, codes)], route, counters, gelu=True, residual=x)
        sgmm.route(x, empty(8, hidden, dtype=FP32), empty(8, dtype=FP32), 2, 1e-6, rows, route)
        one = (route[0][0], route[1][0])
        sgmm.sgmm_merge(
            sgmm.SegmentTable([square], [square.weight], 2, dtype == BF16), one, one if dtype == BF16 else None
        )
        index = empty(1, dtype=torch.int32)
        for tiles in (None, empty(3, dtype=torch.int32)):
            dim = 128 if dtype == BF16 else 256
            paging, rotary = Paging(16, index, index, index, index.long(), tiles, 1), (empty(48, dtype=FP32), 1.0)
            sgmm.attend(empty(1, 48 * dim), empty(2, 8, 64, dim), paging, counters, rotary=rotary, scale=1.0)
    if tokens == 1 and dtype == BF16:
        sgmm.attend(empty(1, 12 * 512), empty(2, 2, 64, 512), paging._replace(tiles=None), counters, scale=1.0)
        for dim in (128, 256, 512):
            sgmm.attend(empty(1, 12 * dim), empty(2, 2, 64, dim), paging, counters, scale=1.0)
        memory, rates = (empty(1, 32, 384, 4), empty(1, 32, 128, 128, dtype=FP32)), (empty(32, dtype=FP32),) * 2
        options = {"taps": empty(8192, 1, 4), "decay": rates, "norm": (empty(128), 1e-6)}
        for runs in (None, index):
            sgmm.gated_delta(empty(1, 12352), memory, index, index, runs, **options)
        options = {"norm": (empty(hidden), 1e-6, 0), "top_k": 8, "normalised": True}
        for count in (1, 9, 300):
            experts = empty(16, 128, hidden), empty(16, hidden, 64)
            sgmm.mixture(empty(count, hidden), empty(count, 16), *experts, counters, **options)
        sgmm.pick_tokens(empty(1, 5000, dtype=FP32), rows, empty(1, 2, dtype=torch.int32))
        table = Successors(torch.device("cpu"), 8)
        texts, step = [GuessedText(index, 0)], [index.long(), index.long(), index, None]
        grown, likeliest = sgmm.grow_trees(table, texts, step, 4, 8, True), sgmm.find_likeliest(x.float(), 5000)
        paths = sgmm.settle_trees(table, texts, grown, step[0], likeliest)
        sgmm.keep_paths([empty(2, 1, 16, 8)], empty(5, 1, dtype=torch.long), [paging] * 2, paths)
        four = empty(4, dtype=torch.int32)
        tree = Paging(16, index, four, four, four.long(), None, 1, None, four.long(), 4)
        for repeatable in (False, True):
            sgmm.attend(empty(4, 6 * 256), empty(2, 2, 64, 256), tree, counters, scale=1.0, repeatable=repeatable)
    sgmm.rms_norm(x, empty(hidden), 1e-6)
    groups = sgmm.group_tokens((torch.zeros(8 * tokens, 1, dtype=torch.int32), torch.ones(8 * tokens, 1)), 8)
    shrunk = sgmm.sgmm_shrink(empty(8 * tokens, hidden), [wide, wide], groups)
    sgmm.sgmm_expand([empty(8 * tokens, inner)] * 2, [wide, wide], shrunk, glu="gelu_tanh")
    x, gated, gain = empty(8 * tokens, hidden), empty(8 * tokens, inner), empty(hidden, dtype=FP32)
    sgmm.expert_grads(x, [gated] * 2, [wide, wide], groups, [shrunk.hidden] * 2, out=[wide.a, wide.b] * 2)
    if tokens == 1:
        sgmm.glu_grad(gated, gated, gated, "silu")
        sgmm.rms_norm_grad(x.float(), gain, 1e-6, 0, x, None)
        sgmm.cross_entropy(gated, torch.zeros(8, dtype=torch.long), cap=30)
        heads, norm = [empty(8, 512), empty(8, 128)], (gain.new_empty(128), gain.new_empty(128), 1e-6, 0)
        sgmm.rotate_heads(heads, 128, gain.new_empty(8, 2, 48), norm, sgmm.rotate_heads(heads, 128, None))
    return kernels


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("capability", CARDS, ids="sm_{0[0]}{0[1]}".format)
def test_every_kernel_compiles_and_fits(sgmm, nvrtc, monkeypatch, capability):
    kernels = kernels_of_a_model(sgmm, monkeypatch, capability, 1, BF16)
    kernels += kernels_of_a_model(sgmm, monkeypatch, capability, 1, FP16, hidden=67, inner=37)
    kernels += kernels_of_a_model(sgmm, monkeypatch, capability, 64, BF16)
    sources = {path.stem for path in sgmm.compiler.SOURCES.glob("*.cu")}
    assert {kernel.source for kernel in kernels} == sources - (set() if capability == (9, 0) else {"chunks_hopper"})
    for kernel in kernels:
        assert kernel.shared_bytes <= CARDS[capability][1]
        assert sgmm.compiler.compile_kernel(kernel.source, kernel.macros, capability).startswith(b"\x7fELF")


def random_problem(sgmm, draw):
    glu, tokens = draw.random() < 0.3, draw.choice([1, 2, 4, 8, 16, 32, 64])
    sizes = [1, 37, 64, 576, 1536, 4096, 14336, 28672, 151936]
    outputs = (draw.choice(sizes),) * 2 if glu else tuple(draw.choices(sizes, k=draw.randint(1, 3)))
    inputs, experts = draw.choice(sizes[:-1]), draw.choice([1, 3, 8, 64, 1024])
    width = draw.choice([0, 1, 2, 16, 1024 // tokens])
    base = not width or glu or draw.random() < 0.8
    alignment = (inputs % 8 == 0, all(size % 8 == 0 for size in outputs))
    options = (base, base and draw.random() < 0.5, glu, not glu and draw.random() < 0.5, draw.choice(["float", "Bf16"]))
    bits = draw.choice([0, 0, 4, 8]) if options[-1] == "float" else 0
    banks = (experts, draw.choice([8, 24, 1024]), width, bits)
    return sgmm.tiling.Problem(True, tokens, inputs, outputs, *alignment, *options, *banks, ragged=draw.random() < 0.5)


def with_packed_weights(sgmm, problem, draw):
    inputs, kind = -(-problem.inputs // 64) * 64, draw.choice(["nf4", "fp8", "int4"])
    group = {"nf4": (1, 64), "fp8": (128, 128), "int4": (1, draw.choice([32, 128]))}[kind]
    packing = sgmm.packed.Packing(
        kind, group, -(-inputs // 128) * 128 if kind == "int4" else inputs, nested=kind == "nf4"
    )
    return problem._replace(base=True, inputs=inputs, in_aligned=True, packing=packing)


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("packed", [False, True])
def test_any_shape_gets_tiles_that_fit_and_compile(sgmm, nvrtc, packed):
    draw = random.Random(0)
    for index in range(3000):
        capability = draw.choice(list(CARDS))
        problem, limits = random_problem(sgmm, draw), sgmm.driver.Limits(capability, *CARDS[capability])
        problem = with_packed_weights(sgmm, problem, draw) if packed else problem
        if draw.random() < 0.4 and not (packed and problem.tokens > sgmm.linear.MAX_PACKED_TOKENS):
            given = problem.base and not packed and draw.random() < 0.3
            problem = problem._replace(repeatable=True, norm=False, given=given, base=problem.base and not given)
        kernel, *_ = sgmm.linear._specialise.__wrapped__(problem, limits)
        assert kernel.shared_bytes <= limits.shared_bytes, problem
        if problem.repeatable and problem.base:  # or the order of its sums would depend on its tokens
            assert dict(kernel.macros)["COLUMN_WARPS"] == (4 if packed else 1), problem
        if index < 12:  # the source asserts that the tiles suit it
            assert sgmm.compiler.compile_kernel(kernel.source, kernel.macros, capability)


def compile_router(sgmm):
    macros = {"IS_BF16": 1, "IN": 64, "EXPERTS": 2, "TOP_K": 1, "ALIGNED": 1, "THREADS": 64}
    macros |= {"ABSTAINS": 0, "SHARED_EXPERT": 0}
    return sgmm.compiler.compile_kernel("route", tuple(macros.items()), (8, 0))


def test_the_cache_is_used_after_it_has_moved(sgmm, nvrtc, tmp_path, monkeypatch):
    cubin = compile_router(sgmm)
    monkeypatch.setenv("ADAFUSE_KERNEL_CACHE", str((tmp_path / "cache").rename(tmp_path / "moved")))
    monkeypatch.delattr(sgmm.compiler, "_run_nvrtc")
    assert compile_router(sgmm) == cubin


@pytest.mark.parametrize("damage", [lambda entry: entry[:100], lambda entry: b"", lambda entry: entry[:-1] + b"?"])
def test_a_corrupt_entry_is_replaced(sgmm, nvrtc, tmp_path, damage):
    cubin = compile_router(sgmm)
    (path,) = (tmp_path / "cache").iterdir()
    entry = path.read_bytes()
    path.write_bytes(damage(entry))
    assert compile_router(sgmm) == cubin and path.read_bytes() == entry


def test_concurrent_writers_leave_one_whole_entry(sgmm, nvrtc, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        (cubin,) = set(pool.map(compile_router, [sgmm] * 8))
    (path,) = (tmp_path / "cache").iterdir()
    assert path.read_bytes().endswith(cubin)


def test_a_home_that_cannot_be_written_warns_and_works(sgmm, nvrtc, tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, since permissions don't stop root")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("ADAFUSE_KERNEL_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.warns(UserWarning, match="ADAFUSE_KERNEL_CACHE"):
        assert compile_router(sgmm).startswith(b"\x7fELF")
