"""Guessed tokens in a batch: each request gets what it gets without them."""

import collections
import dataclasses

import numpy
import pytest
import torch
from families import LONGROPE, model_of
from test_batcher import Client
from test_scheduler import Driver, overlaps  # noqa: F401
from tiny import VOCAB, adapt, base_model, text

from peft_adafuse.sampling.settings import Sampling
from peft_adafuse.schedule.flight import Flight
from peft_adafuse.schedule.request import Request

KEPT = [7, 8, 9]
FEW = {token: -torch.inf for token in range(VOCAB) if token not in KEPT}


def words(tokens):
    return numpy.packbits(numpy.isin(numpy.arange(VOCAB), tokens), bitorder="little").view(numpy.int32)


@dataclasses.dataclass
class NoRepeats:
    """A grammar in which no token follows itself, and that fails at a length."""

    heard: tuple = ()
    fails_at: int = -1

    def allowed(self):
        if len(self.heard) == self.fails_at:
            raise ValueError("too long")
        return words([token for token in KEPT if (token,) != self.heard[-1:]])

    def accept(self, token):
        self.heard += (token,)

    def fork(self):
        return dataclasses.replace(self)


def test_each_guess_is_held_to_the_grammar(graph_device):
    model, results = adapt(base_model(device=graph_device)), []
    for speculates in (False, True):
        client = Client(model, speculates=speculates)
        requests = [
            Request(text(9), 30, sampling=Sampling(temperature=1, seed=n), mask=NoRepeats((), n)) for n in (-1, 17)
        ]
        results.append(client.run(*requests))
        assert str(client.outputs[requests[1]][-1].error) == "too long"
    assert results[0] == results[1] and [*map(len, results[1])] == [30, 17]
    assert client.batcher.stats().guessed_tokens > 8


def test_a_tree_is_launched_before_the_last_has_landed(overlaps, monkeypatch, steps):  # noqa: F811
    driver, ahead, land = Driver(adapt(base_model()), speculates=True), [], Flight.land
    monkeypatch.setattr(
        Flight, "land", lambda flight: ahead.append(steps[-1].runs[0] is not flight._parts[0].run) or land(flight)
    )
    for length in (5, 9):
        driver.add(text(length), 40, sampling=Sampling(logit_bias=FEW))
    driver.finish()
    assert driver.scheduler.stats().guessed_tokens > 20 and {step.tree for step in steps if len(step.runs) == 2} == {
        1,
        8,
    }
    assert len(ahead) > 5 and set(ahead[1:-1]) == {overlaps}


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
    plain, guessing = Client(model), Client(model, speculates=True, pages=13, running=4)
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
    answers, guessed = zip(
        *(answer_and_guessed(dataclasses.replace(usual, cache_salt=salt)) for salt in (None, None, "a")), strict=True
    )
    assert 7 not in expected and answers == (expected,) * 3 and guessed[1] >= 4 and guessed[2] == 0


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
    if always_accepts:
        rows_of = Flight._rows_of

        def first_guess_is_taken(flight, part, tree):
            root, *rest = rows_of(flight, part, tree)
            return [root._replace(allowed=words(tree.first_guesses[:1])) if tree and tree.children else root, *rest]

        monkeypatch.setattr(Flight, "_rows_of", first_guess_is_taken)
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


@torch.no_grad()
def test_guesses_stop_where_the_rotary_frequencies_change(device):
    model = model_of("phi3", device, original_max_position_embeddings=40, rope_parameters=dict(LONGROPE))
    drivers = [Driver(model, speculates=speculates, repeatable=True) for speculates in (False, True)]
    request = Request(text(3), 42, sampling=Sampling(logit_bias={7: 99}), logprobs=0)
    scores = [[], []]
    for driver, own in zip(drivers, scores, strict=True):
        driver.scheduler.add(request, driver.scheduler.check(request))
        while driver.scheduler.has_work:
            own += [output.logprobs.own for output in driver.scheduler.step()]
    assert scores[0] == scores[1] and len(scores[0]) == 42
    assert driver.scheduler.stats().guessed_tokens > 20 and driver.scheduler.stats().set_aside == 1
