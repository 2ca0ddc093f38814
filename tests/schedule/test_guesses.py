"""Guessed tokens in a batch: each request gets what it gets without them."""

import collections
import dataclasses

import pytest
import torch
from test_batcher import Client
from tiny import VOCAB, adapt, base_model, text

from peft_adafuse.sampling.settings import Pick, Sampling
from peft_adafuse.schedule import flight
from peft_adafuse.schedule.guesser import Guesser
from peft_adafuse.schedule.request import Request

KEPT = [7, 8, 9]
FEW = {token: -torch.inf for token in range(VOCAB) if token not in KEPT}


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_answers_do_not_depend_on_guesses(graph_device, family):
    model = adapt(base_model(family, device=graph_device))
    settings = [{}, {"temperature": 1, "seed": 1}, {"frequency_penalty": 0.1, "repetition_penalty": 1.2}, {}]
    requests = [
        Request(text(5 + 9 * n), 50 - 9 * n, experts, Sampling(logit_bias=FEW, **own), logprobs=0, counts_experts=True)
        for n, (own, experts) in enumerate(zip(settings, [None, None, "1", {}], strict=True))
    ]
    requests.append(dataclasses.replace(requests[1], end_tokens=frozenset([9])))
    plain, guessing = Client(model), Client(model, speculates=True, pages=9, running=4)
    assert guessing.run(*requests) == plain.run(*requests)
    for request in requests:
        for ours, theirs in zip(guessing.outputs[request], plain.outputs[request], strict=True):
            assert ours.logprobs.own == pytest.approx(theirs.logprobs.own, abs=1e-3)
            assert dict(ours.experts) == pytest.approx(dict(theirs.experts), abs=1e-3)
    stats = guessing.batcher.stats()
    assert stats.guessed_tokens > 20 and stats.pages_used == plain.batcher.stats().guessed_tokens == 0


def test_an_earlier_answer_is_guessed_within_its_salt_and_appears_in_no_other():
    model = adapt(base_model())
    client, usual = Client(model, speculates=True), Request([20, 7], 8)

    def answer_and_guessed(request):
        before = client.batcher.stats().guessed_tokens
        return client.run(request)[0], client.batcher.stats().guessed_tokens - before

    assert answer_and_guessed(Request([20], 9, sampling=Sampling(logit_bias={7: 100})))[0] == [7] * 9
    (expected,) = Client(model).run(dataclasses.replace(usual))
    assert 7 not in expected and answer_and_guessed(dataclasses.replace(usual)) == (expected, 0)
    assert answer_and_guessed(dataclasses.replace(usual)) == (expected, 6)
    assert answer_and_guessed(dataclasses.replace(usual, cache_salt="mine")) == (expected, 0)


def test_a_large_batch_guesses_nothing():
    client = Client(adapt(base_model()), speculates=True)
    requests = [Request(KEPT * 3, 12, sampling=Sampling(logit_bias=FEW)) for _ in range(9)]
    for request in requests:
        client.batcher.submit(request)
    client.run()
    assert all(len(client.tokens(request)) == 12 for request in requests)
    assert client.batcher.stats().guessed_tokens == 0


@pytest.mark.slow
@pytest.mark.parametrize("always_accepts", [False, True])
def test_sampling_keeps_its_distribution(monkeypatch, always_accepts):
    """The second and third tokens of 400 answers, against the stock model's probabilities."""
    model, prompt, count = adapt(base_model()), KEPT * 3, 400
    monkeypatch.setattr(Guesser, "_successor", lambda guesser, last: 7)
    if always_accepts:
        at = flight.Picks.at
        monkeypatch.setattr(flight.Picks, "at", lambda picks, row: at(picks, row) if row else Pick(7))
    client = Client(model, speculates=True, running=4)
    requests = [Request(prompt, 3, sampling=Sampling(1, 0, 0, FEW, 1, seed=seed)) for seed in range(count)]
    seen = collections.Counter(tuple(tokens[1:]) for tokens in client.run(*requests))

    answers = torch.cartesian_prod(*[torch.arange(3)] * 3)
    with torch.no_grad():
        logits = model(torch.cat([torch.tensor(prompt).repeat(27, 1), answers + 7], 1)).logits[:, -4:-1, KEPT]
    expected = count * logits.softmax(-1).gather(2, answers[..., None]).prod(1).view(3, 9).sum(0)
    actual = torch.tensor([seen[second, third] for second in KEPT for third in KEPT])
    assert client.batcher.stats().guessed_tokens > 20
    assert (((actual - expected) ** 2 / expected).sum() > 26.1) == always_accepts  # chi-square, 8 degrees, p = 0.001
