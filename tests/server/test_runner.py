"""Which path serves a request, seen from inside the model's process."""

import contextlib
import queue
import threading
import types
from collections import defaultdict

import pytest
import torch
from tiny import VOCAB, adapt

from peft_adafuse import last_decode

pytest.importorskip("openai")
from running import CONTEXT, tiny_base

from peft_adafuse.server.batch import Batch
from peft_adafuse.server.runner import Job, Runner
from peft_adafuse.server.settings import Sampling

GREEDY = Sampling(0.0, VOCAB, 1.0)


class Served:
    def __init__(self, model, batching=True):
        cache = {"page_size": 32, "num_blocks": 256, "max_batch_tokens": 64}
        settings = types.SimpleNamespace(max_requests=8, loading={"attn_implementation": "sdpa"}, batching=cache)
        self.model, self.batch = model, Batch(model, settings, CONTEXT) if batching else None
        self.tokens, self.threads, self.ended = defaultdict(list), defaultdict(list), queue.Queue()
        self.on_token, self.reports = lambda number: None, []
        self.runner = Runner(model, self.batch, self._take)

    def _take(self, numbers, tokens, ended):
        for number, token in zip(numbers, tokens, strict=True):
            self.tokens[number].append(token)
            self.threads[number].append(threading.current_thread().name.partition("_")[0])
            self.on_token(number)
        for end in ended:
            self.reports.append(last_decode(self.model))
            self.ended.put(end)

    def add_after(self, first, count, job):
        self.on_token = lambda n: n == first and len(self.tokens[n]) == count and self.runner.submit(job)

    def ends(self, count):
        return [self.ended.get(timeout=120) for _ in range(count)]

    def close(self):
        self.runner.close()


def expected(model, job):
    prompt = torch.tensor([job.prompt], device=model.device)
    return model.generate(prompt, max_new_tokens=job.max_new_tokens, experts=job.experts)[0, len(job.prompt) :].tolist()


def test_a_lone_request_runs_the_fused_step(device):
    model = adapt(tiny_base(dtype=torch.bfloat16, device=device)).get_base_model()
    with contextlib.closing(Served(model)) as served:
        served.runner.submit(job := Job(0, [7, 8], 3, None, GREEDY))
        assert served.ends(1) == [(0, None)]
    assert served.reports[0].fused and served.tokens[0] == expected(model, job)


@pytest.mark.parametrize("written", [1, 5, 12])
def test_a_lone_request_goes_on_in_the_batch_when_another_arrives(graph_device, written):
    model = adapt(tiny_base(device=graph_device)).get_base_model()
    jobs = [Job(0, [7, 8], 12, None, GREEDY), Job(1, [9], 20, {"2": 1.0}, GREEDY)]
    with contextlib.closing(Served(model)) as served:
        served.add_after(0, written, jobs[1])
        served.runner.submit(jobs[0])
        assert sorted(served.ends(2)) == [(0, None), (1, None)]
    assert served.threads[0] == ["generate"] * written + ["batch-results"] * (12 - written)
    assert set(served.threads[1]) == {"batch-results"}
    assert [served.tokens[job.number] for job in jobs] == [expected(model, job) for job in jobs]


@pytest.mark.parametrize("batching", [True, False])
def test_a_seeded_request_takes_turns_with_the_batch_and_without_one_keeps_its_place(batching):
    seeded = Job(0, [7], 4000 if batching else 40, None, Sampling(1.0, VOCAB, 1.0, seed=0))
    with contextlib.closing(Served(adapt(tiny_base()).get_base_model(), batching)) as served:
        served.add_after(0, 2, Job(1, [9], 8, None, GREEDY))
        served.runner.submit(seeded)
        assert served.ends(1) == [(1 if batching else 0, None)]
    assert set(served.threads[0]) == {"generate"}


def test_a_batch_that_dies_ends_every_request_and_says_so(monkeypatch):
    with contextlib.closing(Served(adapt(tiny_base()).get_base_model())) as served:
        monkeypatch.setattr(served.batch.manager, "_generation_step", lambda: 1 / 0)
        served.add_after(0, 2, Job(1, [9], 8, None, GREEDY))
        served.runner.submit(Job(0, [7], 8, None, GREEDY))
        ends = {}
        while len(ends) < 3:
            ends |= dict(served.ends(1))
    assert type(ends[None]).__name__ == "EngineDeadError" and ends[0] and ends[1]
