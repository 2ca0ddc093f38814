"""Requests that share the engine get what each gets alone from Transformers' own loop, in fp32."""

import collections
import functools
import random
import threading

import numpy
import pytest
import torch
from loras import save_varied, stock_mix
from tiny import adapt, base_model, distance, text

from peft_adafuse import ExpertPool, record_routing
from peft_adafuse.engine import graphs
from peft_adafuse.sampling.settings import Sampling
from peft_adafuse.schedule.batcher import Batcher
from peft_adafuse.schedule.request import Limits, Request
from peft_adafuse.tuner.state import find_state

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


class Client:
    """Collects each request's outputs. `on_step` runs on the batcher's thread, between two steps."""

    def __init__(self, model, on_step=lambda: None, **limits):
        self.outputs, self.ended, self.on_step = collections.defaultdict(list), threading.Condition(), on_step
        self.batcher = Batcher(find_state(model).model, Limits(**{"pages": 64} | limits), self.take)

    def take(self, outputs):
        with self.ended:
            for output in outputs:
                self.outputs[output.request].append(output)
            self.on_step()
            self.ended.notify_all()

    def has_ended(self, request):
        return any(output.finish for output in self.outputs[request])

    def run(self, *requests):
        self.batcher.start()
        for request in requests:
            self.batcher.submit(request)
        self.batcher.stop(drain=True)
        self.batcher.join(120)
        assert self.batcher.failure is None and all(map(self.has_ended, requests)), self.batcher.failure
        return [self.tokens(request) for request in requests]

    def tokens(self, request):
        return [output.token for output in self.outputs[request] if output.token is not None]


def alone(model, request, **options):
    prompt = torch.tensor([request.prompt], device=model.device)
    options |= {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(request.end_tokens) or None}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.shape[1] :].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma2", "pool"])
def test_random_arrivals_and_cancellations_in_a_small_cache(graph_device, tmp_path, kind):
    draw, device = random.Random(0), graph_device
    if kind == "pool":
        sources = save_varied(tmp_path)
        model = ExpertPool(base_model(device=device), sources, max_resident=2)
        choices = [{}, *({name: 1} for name in sources), {"sql": 0.5, "upper": -1}]
        reference = functools.cache(lambda index: stock_mix(sources, choices[index]).to(device))
    else:
        model, choices = adapt(base_model(kind, device=device)), [None, None, "1", {}, {"0": 0.5, "2": 1, "3": -1}]
    prefixes = [text(draw.randint(17, 40), number) for number in range(2)]
    requests = [
        Request(
            draw.choice(prefixes) + text(draw.randint(0, 9), draw.randint(0, 2)),
            draw.choice([1, 4, 20, 70, 90]),
            draw.choice(choices),
            end_tokens=frozenset(text(1, draw.random())),
        )
        for _ in range(14)
    ]
    arriving, cancelled = collections.deque(requests), set()

    def on_step():
        while arriving and (draw.random() < 0.4 or not any(map(is_open, requests))):
            client.batcher.submit(arriving.popleft())
        if draw.random() < 0.04 and (open_ones := list(filter(is_open, requests))[1:]):
            cancelled.add(request := draw.choice(open_ones))
            client.batcher.cancel(request)

    def is_open(request):
        return request not in arriving and request not in cancelled and not client.has_ended(request)

    client = Client(model, on_step, pages=9, step_tokens=draw.randint(8, 30), running=6)
    client.batcher.submit(arriving.popleft())
    client.batcher.start()
    with client.ended:
        assert client.ended.wait_for(lambda: not arriving and not any(map(is_open, requests)), 120)
    client.run()

    for request in requests:
        if kind == "pool":
            expected = alone(reference(choices.index(request.experts)), request)
        else:
            expected = alone(model, request, experts=request.experts, adafuse_strategy="off")
        tokens = client.tokens(request)
        assert tokens == (expected[: len(tokens)] if request in cancelled else expected)
    stats = client.batcher.stats()
    assert (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0) and client.batcher.report.graph
    assert stats.cached_tokens and (stats.set_aside or kind == "pool")
    assert kind != "pool" or (not find_state(model).residency._users and model.stats["evictions"])


@pytest.mark.slow
def test_a_request_that_overflows_fails_alone_and_its_pages_spoil_no_other(device):
    model = adapt(base_model(dtype=torch.bfloat16, device=device))
    model.get_input_embeddings().weight.data[2] = torch.inf  # `text` never draws this token
    good = [Request(text(length), 3, "1", Sampling(logit_bias={2: -torch.inf})) for length in (20, 5, 20, 5)]
    expected = Client(model, reuses_prefixes=False).run(*good[:2])
    client, bad = Client(model, pages=8), Request([*good[0].prompt[:18], 2, *text(40)], 3, "1")
    assert client.run(bad, good[1]) == [[], expected[1]] and client.run(*good[2:]) == expected
    (output,) = client.outputs[bad]
    assert isinstance(output.error, FloatingPointError) and client.batcher.stats().cached_tokens == 0
    assert client.batcher.report.fused


@pytest.mark.slow
def test_a_seed_gives_the_same_draws_alone_and_in_a_crowd_that_sets_it_aside(graph_device):
    def seeded(seed):
        return Request(text(5), 40, sampling=Sampling(temperature=1.0, top_p=0.9, frequency_penalty=0.3, seed=seed))

    model = adapt(base_model(device=graph_device))
    crowd = Client(model, pages=7)
    together = crowd.run(*map(seeded, range(4)))
    assert crowd.batcher.stats().set_aside and len({*map(tuple, together)}) == 4
    assert together == [Client(model).run(seeded(seed))[0] for seed in range(4)]


@pytest.mark.parametrize("family", ["llama", "falcon"])
@pytest.mark.parametrize("new", [0, 3])
def test_logprobs_of_the_prompt_and_the_answer_and_the_experts(graph_device, family, new):
    model = adapt(base_model(family, device=graph_device))
    client = Client(model, step_tokens=16)
    request = Request(text(37), new, logprobs=2, prompt_logprobs=True, counts_experts=True)
    client.run(Request(text(37), 1))
    (tokens, _), (first, *later) = client.run(request, Request(text(4), 9)), client.outputs[request]
    ids = torch.tensor([request.prompt + tokens], device=graph_device)
    with torch.no_grad(), record_routing(model) as record:
        scores = model(input_ids=ids).logits[0, :-1].log_softmax(-1)
    reports = first.prompt_logprobs + [output.logprobs for output in (first, *later) if output.token is not None]
    assert (
        len(tokens) == new
        and distance(torch.tensor([r.own for r in reports]), scores.gather(1, ids.T[1:])[:, 0]) < 1e-4
    )
    assert [[token for token, _ in report.top] for report in reports] == scores.topk(2).indices.tolist()
    routes = [[expert for expert, _ in output.experts] for output in (first, *later) if output.token is not None]
    assert routes == record.ids[0, 36:-1].tolist()


def test_a_mask_follows_the_answer_and_its_exception_fails_it_alone(graph_device):
    class Counting:
        def __init__(self, breaks_at):
            self.last, self.breaks_at = 3, breaks_at

        def allowed(self):
            if self.last == self.breaks_at:
                raise KeyError("stuck")
            return numpy.array([1 << self.last + 1], numpy.int32)

        def accept(self, token):
            self.last = token

    client = Client(adapt(base_model(device=graph_device)))
    requests = [Request(text(4), 5, mask=Counting(breaks_at)) for breaks_at in (None, 5)]
    assert client.run(*requests) == [[4, 5, 6, 7, 8], [4, 5]]
    assert isinstance(client.outputs[requests[1]][-1].error, KeyError)


def test_a_salt_keeps_prefixes_apart():
    client, cached = Client(adapt(base_model())), []
    for salt in ("a", "b", "a", None):
        client.run(request := Request(text(20), 1, cache_salt=salt))
        cached.append(client.outputs[request][0].cached_tokens)
    assert cached == [0, 0, 16, 0]


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("jamba", {}, "its cache has a"),
        ("falcon", {}, "an attention of its own"),
        ("llama", {"sliding_window": 4}, "a sliding window that its attention doesn't"),
        (
            "phi3",
            {"original_max_position_embeddings": 12, "max_position_embeddings": 48, "rope_parameters": LONGROPE},
            "rotary",
        ),
    ],
    ids=lambda value: value if value in ("jamba", "falcon", "llama", "phi3") else "",
)
def test_models_that_cannot_be_paged_are_served_too_and_say_so(graph_device, family, overrides, reason):
    model = adapt(base_model(family, device=graph_device, **overrides))
    client, requests = Client(model), [Request(text(n), 9, experts) for n, experts in ((7, None), (1, "1"), (3, {}))]
    expected = [alone(model, request, experts=request.experts, adafuse_strategy="off") for request in requests]
    assert client.run(*requests) == expected and reason in client.batcher.report.reason


@pytest.mark.parametrize("running", [1, 2])
def test_warming_up_captures_every_graph_and_changes_no_answer(device, monkeypatch, running):
    """With two requests at once, the first one's answer shares a step with the second one's prompt."""
    model = adapt(base_model(dtype=torch.bfloat16, device=device))
    cold, warm = (Client(model, step_tokens=32, running=running) for _ in range(2))
    expected = cold.run(Request(text(5), 3), Request(text(40), 3))
    warm.batcher.warm_up()
    monkeypatch.setattr(graphs, "capture", None)
    assert warm.run(Request(text(5), 3), Request(text(40), 3)) == expected and warm.batcher.report.reason is None


def test_a_failing_step_ends_every_request_and_frees_the_slots(tmp_path, monkeypatch):
    pool = ExpertPool(base_model(), save_varied(tmp_path), max_resident=1)
    client, requests = Client(pool), [Request(text(4), 5, name) for name in ("sql", "upper")]
    monkeypatch.setattr(client.batcher._scheduler._setup.runner, "run", lambda step: 1 / 0)
    for request in requests:
        client.batcher.submit(request)
    client.batcher.start()
    client.batcher.join(60)
    assert [type(client.outputs[request][-1].error) for request in requests] == [ZeroDivisionError] * 2
    assert not find_state(pool).residency._users
    with pytest.raises(RuntimeError, match="has stopped"):
        client.batcher.submit(requests[0])
