"""What the model's process does with a request's jobs before the batcher sees them."""

import contextlib
import io
import types

import pytest

pytest.importorskip("openai")
from scripted import plan

from peft_adafuse.sampling.bias import Bias
from peft_adafuse.server import link
from peft_adafuse.server.worker.main import Worker


def submitted(body, first_number):
    jobs, seen = plan(body).jobs, []
    for number, job in enumerate(jobs, first_number):
        job.number = number
    jobs = link.read(io.BytesIO(link.pack(jobs)))
    batcher, known = types.SimpleNamespace(submit=seen.append), {job.number: job for job in jobs}
    Worker._start(types.SimpleNamespace(_batcher=batcher, _jobs=known, _submitting=contextlib.nullcontext()), jobs)
    return seen


def test_the_choices_of_a_request_are_one_group_with_one_bias():
    body = {"prompt": ["a", "b"], "n": 2, "seed": 1, "logit_bias": {"5": -1}}
    jobs, others = submitted(body, 0), submitted(body, 4)
    assert [job.group for job in jobs + others] == [0] * 4 + [4] * 4
    assert isinstance(bias := jobs[0].sampling.logit_bias, Bias) and bias == {5: -1}
    assert all(job.sampling.logit_bias is bias for job in jobs) and len({job.sampling.seed for job in jobs}) == 4
    assert [job.group for job in submitted({"prompt": "a"}, 8)] == [None]
