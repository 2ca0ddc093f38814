"""Each row's settings against Transformers' processors and OpenAI's formula."""

import collections

import numpy
import pytest
import torch
import transformers as hf

from peft_adafuse.sampling import sampler
from peft_adafuse.sampling.sampler import Draws, Picks, Row
from peft_adafuse.sampling.settings import Sampling
from peft_adafuse.schedule.request import Request

VOCABULARY, PROMPT, ANSWER = 300, [3, 9, 9, 250], [9, 17, 17, 17, 40]
SETTINGS = [
    Sampling(temperature=0.7),
    Sampling(temperature=1.3, top_k=5),
    Sampling(temperature=1.0, top_p=0.6),
    Sampling(temperature=0.8, top_k=280, top_p=0.9),
    Sampling(temperature=0.9, top_k=20, top_p=0.8, min_p=0.3),
    Sampling(temperature=1.0, min_p=0.1, repetition_penalty=1.8, logit_bias={40: 2.0, 5: -torch.inf}),
    Sampling(temperature=1.0, top_k=9, frequency_penalty=-0.7, presence_penalty=0.4, logit_bias={17: 0.5}),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def logits(request):
    logits = 2 * torch.randn(VOCABULARY)
    logits[[3, 9, 17, 40, 5, 250]] = torch.tensor([4.0, 5.0, 2.5, 3.0, 6.0, -1.0])
    return logits.to(request.param)


def draws_for(sampling, **changes):
    draws = Draws(Request(PROMPT, 9, sampling=Sampling(**vars(sampling) | changes)))
    for token in ANSWER:
        draws.accept(token)
    return draws


def pick(logits, rows):
    picks = Picks(logits.repeat(len(rows), 1) if logits.ndim == 1 else logits.clone(), rows)
    picks.tokens.cpu()  # waits for the device
    return [picks.at(row)[:2] for row in range(len(picks.tokens))]


def expected_probabilities(logits, own):
    ids, scores = torch.tensor([PROMPT + ANSWER]), logits.double().cpu()[None]
    scores = hf.RepetitionPenaltyLogitsProcessor(own.repetition_penalty)(ids, scores)
    for token, count in collections.Counter(ANSWER).items():
        scores[0, token] -= count * own.frequency_penalty + own.presence_penalty
    for token, bias in own.logit_bias.items():
        scores[0, token] += bias
    warpers = [
        hf.TopKLogitsWarper(own.top_k or VOCABULARY),
        hf.TopPLogitsWarper(own.top_p),
        hf.MinPLogitsWarper(own.min_p),
    ]
    return hf.LogitsProcessorList(warpers)(ids, scores / (own.temperature or 1)).softmax(-1)[0]


@pytest.mark.parametrize("sampling", SETTINGS, ids=range(len(SETTINGS)))
def test_draws_follow_the_distribution_of_their_settings(logits, sampling):
    expected, count = expected_probabilities(logits, sampling), 4000
    picked = pick(logits, [Row(draws_for(sampling, seed=seed), logprobs=0) for seed in range(count)])
    tokens = torch.tensor([token for token, _ in picked])
    shares = tokens.bincount(minlength=VOCABULARY) / count
    assert ((shares - expected).abs() <= 4.5 * (expected * (1 - expected) / count).sqrt() + 2 / count).all()
    torch.testing.assert_close(torch.tensor([report.sampled for _, report in picked]), expected[tokens].log().float())


@pytest.mark.parametrize("places", [range(0, 20_000, 997), range(19_990, 20_011)], ids=["spread", "at the end"])
def test_top_k_finds_its_tokens_in_a_large_vocabulary(logits, places):
    logits = torch.randn(20_011, device=logits.device)
    logits[list(places)] = 6 + torch.rand(len(places), device=logits.device)
    rows = [Row(draws_for(Sampling(temperature=9.0, top_k=(12, 4)[seed % 2]), seed=seed)) for seed in range(400)]
    tokens, best = [token for token, _ in pick(logits, rows)], logits.argsort(descending=True).tolist()
    assert set(tokens[::2]) == set(best[:12]) and set(tokens[1::2]) == set(best[:4])


def test_a_requests_draws_do_not_depend_on_its_neighbours(logits):
    def step(rows):
        picked = [token for token, _ in pick(logits, rows)]
        for row, token in zip(rows, picked, strict=True):
            if row.draws is not None:
                row.draws.accept(token)
        return picked

    def tokens(indices):
        rows = [Row(draws_for(SETTINGS[index], seed=index)) if index >= 0 else Row() for index in indices]
        return list(zip(*(step(rows) for _ in range(25)), strict=True))

    together = tokens([-1, *range(len(SETTINGS))])[1:]
    assert together == [tokens([index])[0] for index in range(len(SETTINGS))]
    assert all(len(set(own)) > 1 for own in together)


def test_greedy_rows_take_the_first_best_token_and_draw_nothing(logits):
    logits[[100, 200]] = 50.0
    greedy, penalised = draws_for(Sampling()), draws_for(SETTINGS[5], temperature=0, logit_bias={100: -1.0})
    before = greedy._random.getstate()
    picked = pick(logits, [Row(greedy), Row(draws_for(SETTINGS[0])), Row(penalised)])
    assert (picked[0][0], picked[2][0]) == (100, 200) and greedy._random.getstate() == before


def test_a_mask_allows_only_its_tokens(logits):
    allowed = numpy.array([1 << 3, -(1 << 31)], numpy.int32)
    rows = [Row(draws_for(Sampling(temperature=9.0), seed=seed), allowed) for seed in range(40)]
    rows.append(Row(draws_for(Sampling())))
    *masked, free = (token for token, _ in pick(logits, rows))
    assert set(masked) == {3, 63} and free == logits.argmax()


def test_logprobs_are_the_models_own(logits):
    rows = [Row(draws_for(SETTINGS[5], seed=0), logprobs=3), Row(), Row(logprobs=1, given=77)]
    (token, report), (_, none), (_, given) = pick(logits, rows)
    own = logits.double().log_softmax(-1)
    assert none is None and report.own == pytest.approx(own[token].item(), abs=1e-5)
    assert [token for token, _ in report.top] == own.topk(3).indices.tolist() and len(given.top) == 1
    assert (given.own, given.top[0][1]) == pytest.approx((own[77].item(), own.max().item()), abs=1e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_gives_no_token_and_spoils_no_other(logits, bad):
    batch = logits.repeat(2 * len(SETTINGS), 1)
    batch[::2, 123] = bad
    rows = [Row(draws_for(sampling, seed=0)) for sampling in SETTINGS for _ in range(2)]
    picks = sampler.Picks(batch, rows)
    assert 0 <= picks.tokens.min() <= picks.tokens.max() < VOCABULARY
    assert [picks.at(row).token is None for row in range(len(picks.tokens))] == [True, False] * len(SETTINGS)
