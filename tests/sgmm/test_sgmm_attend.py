"""Attention over the paged cache, on the kernels and in PyTorch, against a float64 loop over the sequences."""

import dataclasses
from unittest import mock

import pytest
import torch
from sgmm_cases import BF16, FP16, FP32, TOLERANCE, randn, rms_norm
from tiny import distance

from peft_adafuse.engine.step import Run, Shape, Step, StepBuffer
from peft_adafuse.ops.paged import PagedAttention, Paging
from peft_adafuse.routing.choice import BASE


@dataclasses.dataclass
class Case:
    runs: tuple  # for each sequence: its cached tokens, and its new ones
    query_heads: int
    key_heads: int
    dim: int
    window: int | None = None
    rotary: int | None = None
    normed: bool = False
    cap: float | None = None
    page: int = 16
    dtype: torch.dtype = BF16
    parts: int = 2
    odd: bool = False  # gates, a norm on the values, boosted queries, and two rows of frequencies

    def __str__(self):
        return f"{self.runs[:3]}-{self.query_heads}x{self.key_heads}x{self.dim}-{self.window}".replace(" ", "")

    def prepare(self, device):
        """Pages are dealt out at random. What no token may see is NaN."""
        counts = [-(-(cached + new) // self.page) for cached, new in self.runs]
        pages = torch.randperm(sum(counts) + 3)[: sum(counts)]
        cache = torch.full((2, self.key_heads, (len(pages) + 3) * self.page, self.dim), torch.nan, dtype=self.dtype)
        firsts, indices, tiles, untiled, self.locations = [], [], [], [], []
        for number, (cached, new) in enumerate(self.runs):
            own = pages[sum(counts[:number]) :][: counts[number]]
            self.locations.append((own[:, None] * self.page + torch.arange(self.page)).flatten()[: cached + new])
            seen = self.locations[-1][max(0, cached + 1 - (self.window or cached + 1)) : cached if self.parts else None]
            cache[:, :, seen] = torch.randn(2, self.key_heads, len(seen), self.dim).to(self.dtype)
            if new == 1:
                untiled.append(len(indices))
            else:
                tiles += [part for at in range(0, new, 128) for part in (len(indices) + at, min(128, new - at))]
            firsts += [sum(counts[:number])] * new
            indices += range(cached, cached + new)
        pages, firsts, indices, tiles, untiled = (
            torch.as_tensor(part, dtype=torch.int32).to(device)
            for part in (pages, firsts, indices, [len(tiles) // 2, *tiles, 7, 7], [len(untiled), *untiled, 7])
        )
        chunked, longest = len(indices) > len(self.runs), max(map(sum, self.runs))
        paging = Paging(self.page, pages, firsts, indices, indices.long() + 1000, None, longest)
        paging = paging._replace(tiles=tiles, untiled=untiled) if chunked else paging
        qkv = randn(
            len(indices),
            ((1 + self.odd) * self.query_heads + self.parts * self.key_heads) * self.dim,
            dtype=self.dtype,
            device=device,
        )
        options = {"scale": self.dim**-0.5, "window": self.window, "cap": self.cap}
        if turning := (self.dim if self.rotary is None else self.rotary) // 2:
            options["rotary"] = (1e4 ** -torch.linspace(0, 1, turning, device=device), 1.1)
        if self.normed:
            gains = [1 + randn(self.dim, dtype=self.dtype, device=device, std=0.2) for _ in range(2)]
            options["head_norm"] = (*gains, 0.1, int(self.odd))
        if self.odd:
            options["rotary"] = (torch.stack([options["rotary"][0], options["rotary"][0] / 3]), 1.1)
            options |= {"gated": True, "value_norm": True, "boost": (0.2, 510), "second_row": indices % 2 == 1}
        options |= {} if self.parts == 2 else {"cached_parts": self.parts}
        return qkv, cache.to(device), paging, options

    def split(self, qkv):
        queries, others = qkv.view(len(qkv), -1, self.dim).tensor_split([(1 + self.odd) * self.query_heads], 1)
        self.gates = queries[:, 1::2].sigmoid().flatten(1) if self.odd else 1
        return queries[:, :: 1 + self.odd], others[:, : self.key_heads].clone(), others[:, -self.key_heads :]

    def expect(self, qkv, cache, paging, options):
        """The output, and the cache afterwards."""
        (q, k, v), cache, outputs, done = self.split(qkv.double()), cache.double(), [], 0
        if self.normed:
            q, k = (
                rms_norm(part, gain.double() + self.odd, 0.1)
                for part, gain in zip((q, k), options["head_norm"], strict=False)
            )
        if self.odd:
            q, v = q * (1 + 0.2 * (1 + paging.positions // 510).log())[:, None, None], rms_norm(v, v.new_ones(()), 0.1)
        if "rotary" in options:
            frequency = options["rotary"][0][options["second_row"].long(), None] if self.odd else options["rotary"][0]
            turn = 1.1 * torch.exp(1j * (paging.positions[:, None, None].float() * frequency).double())
            for part in (q, k):
                turned = torch.complex(*part[..., : 2 * turn.shape[-1]].chunk(2, -1)) * turn
                part[..., : 2 * turn.shape[-1]] = torch.cat([turned.real, turned.imag], -1)
        for (cached, new), locations in zip(self.runs, self.locations, strict=True):
            own, done = slice(done, done + new), done + new
            if self.parts:
                cache[:, :, locations[cached:]] = torch.stack([k[own], v[own]]).transpose(1, 2)
            keys, values = cache[:, :, locations].nan_to_num().repeat_interleave(self.query_heads // self.key_heads, 1)
            scores = torch.einsum("thd,hsd->hts", q[own], keys) * self.dim**-0.5
            scores = self.cap * (scores / self.cap).tanh() if self.cap else scores
            age = paging.indices[own, None] - torch.arange(cached + new, device=qkv.device)
            scores = scores.masked_fill((age < 0) | (age >= (self.window or 1 << 30)), -torch.inf)
            outputs.append(torch.einsum("hts,hsd->thd", scores.softmax(-1), values).flatten(1))
        return torch.cat(outputs) * self.gates, cache

    def check(self, sgmm, device):
        qkv, cache, paging, options = self.prepare(device)
        expected, counters = self.expect(qkv, cache, paging, options), sgmm.new_counters(device)
        out, again = (sgmm.attend(qkv.clone(), cache, paging, counters, **options) for _ in range(2))
        assert_matches(out, cache, *expected, TOLERANCE[self.dtype])
        assert torch.equal(out, again) and not counters.any()


def assert_matches(out, cache, expected, expected_cache, tolerance):
    assert distance(out, expected) < tolerance
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert distance(cache.nan_to_num(), expected_cache.nan_to_num()) < tolerance


SMALL = [
    Case(((1300, 1),), 1, 1, 128),
    Case(((2200, 1), (15, 1), (16, 1)), 1, 1, 24, page=48),
    Case(((0, 1), (3, 1)), 4, 2, 16, rotary=0, cap=1.5, dtype=FP16),
    Case(((150, 1), (39, 1), (40, 1)), 14, 2, 80, window=40, rotary=48, normed=True),
    Case(((600, 1),), 12, 1, 256, normed=True, page=32, dtype=FP16),
    Case(((0, 70), (130, 1), (5, 3)), 2, 2, 128),
    Case(((100, 67), (9, 1), (0, 2)), 6, 2, 24, window=37, rotary=16, normed=True, page=48),
    Case(((33, 40), (0, 1)), 2, 1, 256, rotary=0, cap=1.5, dtype=FP16),
]
ODD = [
    Case(runs, *sizes, **options)
    for runs in (((600, 1), (3, 1)), ((30, 35), (3, 1)))
    for sizes, options in [
        ((4, 2, 32), {"normed": True, "odd": True, "rotary": 16}),
        ((4, 1, 512), {"normed": True, "parts": 0}),
        ((2, 2, 24), {"normed": True, "odd": True, "parts": 1, "window": 20}),
    ]
]
WIDE = [
    Case(((0, 150), (5, 3), (1100, 1)), 1, 1, 128),
    Case(((300, 50), (9, 1)), 6, 2, 64, window=150, cap=1.5, page=48, dtype=FP16),
    Case(((130, 20),), 4, 1, 256, normed=True, odd=True, rotary=64),
]
LONG_PROMPTS = [
    Case(((30000, 300), (20000, 1), (7, 1)), 8, 2, 128),
    Case(((3000, 700),), 16, 4, 256, window=1024),
    Case(((1000, 1500), *((40 * row, 1) for row in range(40))), 32, 8, 128, window=2000, normed=True),
]
LONG_CONTEXTS = [
    Case(((8192, 1),), 32, 32, 128),
    Case(((5000, 1),), 32, 8, 128, window=4096),
    Case(tuple((200 + 3 * row, 1) for row in range(64)), 32, 8, 64),
]


@pytest.mark.parametrize("case", SMALL + ODD, ids=str)
def test_matches_float64(sgmm, device, case):
    case.check(sgmm, device)


@pytest.fixture(params=["attend_wide", "attend_chunks"])
def for_prompts(request, sgmm, monkeypatch):
    """Checks a case on this kernel for prompts."""

    def check(case, device):
        if request.param == "attend_chunks":
            monkeypatch.setitem(sgmm.attend.__globals__, "WIDE_DIMS", ())
        elif sgmm.driver.limits(device).capability != (9, 0):
            pytest.skip("it needs a Hopper GPU")
        with mock.patch.object(sgmm.driver, "launch", wraps=sgmm.driver.launch) as launch:
            case.check(sgmm, device)
        assert request.param in {call.args[0].function for call in launch.call_args_list}

    return check


@pytest.mark.parametrize("case", WIDE, ids=str)
def test_each_kernel_for_prompts_matches_float64(for_prompts, device, case):
    for_prompts(case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LONG_PROMPTS, ids=str)
def test_prompts_match_float64_on_real_shapes(for_prompts, case):
    for_prompts(case, torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.parametrize("case", LONG_CONTEXTS, ids=str)
def test_answers_match_float64_on_real_shapes(sgmm, case):
    case.check(sgmm, torch.device("cuda", 0))


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_the_reference_matches_float64(case):
    case = dataclasses.replace(case, rotary=0, normed=False, dtype=FP32)
    qkv, cache, paging, options = case.prepare("cpu")
    expected = case.expect(qkv, cache, paging, options)
    assert_matches(PagedAttention(paging)(*case.split(qkv), cache, **options).flatten(1), cache, *expected, 1e-5)


@pytest.mark.parametrize("heads", [(2, 2), (8, 2)], ids=str)
@pytest.mark.parametrize("window", [None, 3])
def test_a_node_of_a_tree_attends_as_it_would_after_its_ancestors(sgmm, device, heads, window):
    parents, case = [-1, 0, 0, 1, 2, 3, 1, 5], Case(((1100, 8), (13, 8)), *heads, 32, window=window, rotary=0)
    qkv, cache, paging, options = case.prepare(device)
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if node else []), node])
    hidden = [sum(1 << node - 1 - other for other in range(node) if other not in paths[node]) for node in range(8)]
    paging = paging._replace(tiles=None, untiled=None, hidden=torch.tensor(hidden * 2, device=device), tree=8)

    expected = torch.empty(16, heads[0] * 32, dtype=torch.float64, device=device)
    for path in paths:
        order = [first + node for first in (0, 8) for node in [*path, *[0] * (8 - len(path))]]
        expected[path[-1] :: 8] = case.expect(qkv[order], cache, paging, options)[0][len(path) - 1 :: 8]
    out = sgmm.attend(qkv.clone(), cache.clone(), paging, sgmm.new_counters(device), **options)
    assert distance(out, expected) < TOLERANCE[BF16]
    out = PagedAttention(paging)(*case.split(qkv.float()), cache.float(), **options)
    assert distance(out.flatten(1), expected) < 1e-5


@pytest.mark.parametrize("window", [None, 70])
def test_repeatable_bits_do_not_depend_on_the_step(sgmm, device, window):
    """A prompt's tokens in any chunks; and an answer's one by one, as a chain of guesses, or beside a prompt."""
    case = Case(((1090, 24), (0, 40)), 4, 2, 64, window=window, normed=True)
    qkv, cache, paging, options = case.prepare(device)
    expected, counters = case.expect(qkv, cache, paging, options)[0], sgmm.new_counters(device)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def run(tokens, tiles=None, untiled=None, **tree):
        own = {name: getattr(paging, name)[tokens] for name in ("first_pages", "indices", "positions")}
        lists = {"tiles": tiles and ints([len(tiles) // 2, *tiles]), "untiled": untiled and ints(untiled)}
        step = paging._replace(**own, **lists, **tree)
        return sgmm.attend(qkv[tokens], cache, step, counters, repeatable=True, **options)

    answer, together = [*range(16, 24)], run([*range(64)], [0, 16, 24, 40], [8, *range(16, 24), 0])
    assert distance(together, expected) < TOLERANCE[BF16] and not counters.any()
    for chunk in ([*range(5)], [*range(5, 15)], [15], [*range(24, 57)], [*range(57, 64)]):
        assert torch.equal(run(chunk, [0, len(chunk)]), together[chunk])
    assert torch.equal(run(answer, hidden=ints([0] * 8).long(), tree=8), together[answer])
    assert all(torch.equal(run([token]), together[[token]]) for token in answer[::3])


@pytest.mark.parametrize("case", [SMALL[3], SMALL[6]], ids=str)
def test_a_cache_that_has_moved_is_found_at_its_home(sgmm, device, case):
    qkv, cache, paging, options = case.prepare(device)
    expected, home = case.expect(qkv, cache, paging, options), torch.tensor([cache.data_ptr()], device=device)
    out = sgmm.attend(qkv, old := torch.zeros_like(cache), paging, sgmm.new_counters(device), home=home, **options)
    assert_matches(out, cache, *expected, TOLERANCE[case.dtype])
    assert not old.any()


def test_a_steps_padding_shares_tiles_and_reads_only_what_it_wrote(sgmm, device):
    buffer = StepBuffer(device, 16, FP32, repeatable=False)
    shape = Shape(64, 1, 2, 0, chunked=True, tree=1, untiled=0, longest=0)
    buffer.write(Step([Run(range(21), 0, [2, 1], BASE)]), shape)
    paging, qkv = buffer.tensors(shape).paging, randn(22, 3, 64, dtype=BF16, device=device)
    qkv, cache = qkv[[*range(21), *[21] * 43]], torch.full((2, 1, 48, 64), torch.nan, dtype=BF16, device=device)
    out = sgmm.attend(qkv.flatten(1).clone(), cache, paging, sgmm.new_counters(device), scale=0.125)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *qkv[:21, :, None].double().permute(1, 2, 0, 3), is_causal=True
    )
    assert paging.tiles[0] == 1 + 3
    assert distance(out, torch.cat([expected[0], qkv[21:, 2]])) < TOLERANCE[BF16]


@pytest.mark.parametrize(
    ("lengths", "tiles", "untiled"), [((1, 30, 1), 1, [0, 31]), ((1,) * 4, 0, [0, 1, 2, 3])], ids=["mixed", "no tile"]
)
def test_a_run_of_one_token_attends_outside_the_tiles(sgmm, device, lengths, tiles, untiled):
    shape = Shape(sum(lengths), len(lengths), 2, 0, chunked=True, tree=1, untiled=4, longest=0)
    buffer = StepBuffer(device, 32, FP32, repeatable=False)
    buffer.write(Step([Run(range(length), 2, [1 + row], BASE) for row, length in enumerate(lengths)]), shape)
    paging, qkv = buffer.tensors(shape).paging, randn(sum(lengths), 3, 64, dtype=BF16, device=device)
    cache = randn(2, 1, 5 * 32, 64, dtype=BF16, device=device)
    expected = []
    for row, own in enumerate(qkv.double().split(lengths)):
        keys, values = torch.cat([cache[:, 0, 32 * (1 + row) :][:, :2].double(), own[:, 1:].transpose(0, 1)], 1)
        seen = torch.ones(len(own), len(keys), dtype=torch.bool, device=device).tril(2)
        expected.append((own[:, 0] @ keys.T / 8).where(seen, -torch.inf).softmax(-1) @ values)

    out = sgmm.attend(qkv.flatten(1).clone(), cache, paging, sgmm.new_counters(device), scale=0.125)

    assert paging.tiles[0] == tiles and paging.untiled[: 1 + len(untiled)].tolist() == [len(untiled), *untiled]
    assert distance(out, torch.cat(expected)) < TOLERANCE[BF16]
