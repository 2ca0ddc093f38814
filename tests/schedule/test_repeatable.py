"""A repeatable request's tokens, routes and log-probabilities are the same bits under any schedule."""

import collections
import dataclasses
import itertools
import random

import pytest
import torch
from families import ROWS, model_of
from loras import save_lora
from paths import FUSED, generate, logits_of, ran
from quantizers import quantized
from tiny import adapt, base_model, batch, distance, text
from transformers import ContinuousBatchingConfig, GenerationConfig

from peft_adafuse import ExpertPool, fit_router, last_decode
from peft_adafuse.engine import apart
from peft_adafuse.sampling.settings import Sampling
from peft_adafuse.schedule.request import Limits, Request
from peft_adafuse.schedule.scheduler import Scheduler
from peft_adafuse.tuner.state import find_state
from peft_adafuse.turns import router

BF16 = torch.bfloat16
REAL = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 64, "vocab_size": 32003}
REAL |= {"max_position_embeddings": 4096, "initializer_range": 0.03}
DENSE = [family for family in ROWS if "moe" not in family and family not in ("qwen3_5_text", "mixtral")]
pytestmark = pytest.mark.filterwarnings("ignore:.*cuBLAS doesn't give")  # nor does a CPU


def some_requests(count, longest, new, choices=(None, None, "1", {"0": 0.5, "2": 1, "3": -1}, {})):
    draw, shared = random.Random(0), text(longest // 2)
    settings = [{}, {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}, {"temperature": 1, "top_k": 3}]
    return [
        Request(
            shared * (n % 2) + text(draw.randint(1, longest // 2), n),
            draw.randint(new // 2, new),
            choices[n // 2 % len(choices)],
            Sampling(seed=n, logit_bias={7: 9, 8: 9} if n % 4 == 1 else {}, **settings[n % 3]),
            logprobs=3,
            counts_experts=not isinstance(choices[0], dict),
        )
        for n in range(count)
    ]


@torch.no_grad()
def serve(model, requests, seed=None, repeatable=True, **limits):
    """With a `seed`, they arrive in a random order, at random steps."""
    scheduler = Scheduler(find_state(model), Limits(repeatable=repeatable, **{"pages": 64} | limits))
    requests, outputs, draw = [*map(dataclasses.replace, requests)], collections.defaultdict(list), random.Random(seed)
    waiting = list(requests) if seed is None else draw.sample(requests, len(requests))
    while waiting or scheduler.has_work:
        for _ in range(min(len(waiting), len(waiting) if seed is None else draw.randint(0, len(requests) // 2))):
            scheduler.add(request := waiting.pop(), scheduler.check(request))
        for output in scheduler.step():
            assert output.error is None
            outputs[output.request].append((output.token, output.logprobs, output.experts))
    return [outputs[request] for request in requests], scheduler


@pytest.mark.slow
def test_under_any_schedule(device):
    model, requests = adapt(base_model(dtype=BF16, device=device)), some_requests(4, 40, 36)
    alone, _ = serve(model, requests, running=1, reuses_prefixes=False)
    counts = collections.Counter()
    for seed, limits in ((None, {}), (1, {"step_tokens": 13, "speculates": True}), (None, {"pages": 6})):
        together, scheduler = serve(model, requests, seed, **limits)
        assert together == alone and scheduler.report.fused and scheduler.report.reason is None
        counts.update(scheduler.stats()._asdict())
    assert counts["cached_tokens"] and counts["set_aside"] and counts["guessed_tokens"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*cuBLAS doesn't give")
@pytest.mark.parametrize("kind", ["qwen2", "fp16", "nf4", "pool"])
def test_among_255_others_at_a_real_width(kind, tmp_path, monkeypatch):
    device, requests = torch.device("cuda", 0), some_requests(256, 1200, 40)
    base = base_model("qwen2" if kind == "qwen2" else "llama", torch.float16 if kind == "fp16" else BF16, **REAL)
    if kind == "pool":
        sources = {
            str(n): save_lora(tmp_path / str(n), n, base_model("llama", BF16, **REAL), r=4 + 4 * n) for n in range(6)
        }
        model = ExpertPool(base.to(device), sources, max_resident=4)
        requests = some_requests(256, 1200, 40, [{"0": 1}, {"5": 0.5, "1": 1, "3": -1}, {"4": 1, "2": 0.3}, {}])
    else:
        base = quantized(kind, base, tmp_path / "base", device, monkeypatch) if kind == "nf4" else [base.to(device)]
        model = adapt(base[0], num_experts=8, r=16)
    alone, _ = serve(model, requests[:16], running=1, reuses_prefixes=False, pages=100)
    counts = collections.Counter()
    schedules = [(256, {}), (48, {"step_tokens": 100}), (48, {"pages": 100}), (16, {"speculates": True, "running": 3})]
    for seed, (count, limits) in enumerate(schedules):
        together, scheduler = serve(model, requests[:count], seed, **{"pages": 20000} | limits)
        assert together[:16] == alone and scheduler.report.reason is None, (seed, scheduler.report)
        counts.update(scheduler.stats()._asdict())
    assert counts["cached_tokens"] and counts["guessed_tokens"] and (counts["set_aside"] or kind == "pool")

    if kind == "qwen2":
        usual = [serve(model, requests[:16], None, False, running=most, pages=2000)[0] for most in (1, 16)]
        assert sum(map(list.__eq__, *usual)) < 4


@pytest.mark.gpu
@pytest.mark.parametrize("family", DENSE)
def test_each_dense_family(family):
    model, requests = model_of(family, torch.device("cuda", 0), max_position_embeddings=256), some_requests(6, 80, 20)
    together, scheduler = serve(model, requests, 0)
    assert together == serve(model, requests, running=1, step_tokens=32)[0] and scheduler.report.reason is None


@pytest.mark.slow
def test_a_row_of_generate_is_the_same_among_others(device):
    model, inputs = adapt(base_model(dtype=BF16, device=device)), batch(3, 9, device, padded=True)
    together = generate(model, inputs, 3, adafuse_repeatable=True)
    assert ran(model) == FUSED and last_decode(model).reason is None
    alone = generate(model, {"input_ids": inputs["input_ids"][2:, 2:]}, 3, adafuse_repeatable=True)
    assert torch.equal(logits_of(together)[2:], logits_of(alone))


def test_what_cannot_be_batched_runs_one_at_a_time_and_says_so(monkeypatch, steps):
    monkeypatch.setattr(apart, "CHUNK_TOKENS", 4)
    model, inputs, requests = adapt(base_model()), batch(3, 9, padded=True), some_requests(4, 40, 8)
    with pytest.warns(UserWarning, match="one at a time"):
        together = generate(model, inputs, adafuse_repeatable=True)
    assert "one at a time" in last_decode(model).reason
    assert distance(logits_of(together), logits_of(generate(model, inputs, adafuse_strategy="off"))) < 1e-5
    steps.clear()
    alone = generate(model, {"input_ids": inputs["input_ids"][2:, 2:]}, adafuse_repeatable=True)
    assert torch.equal(logits_of(together)[2:], logits_of(alone))
    first, scheduler = serve(model, requests, 0, step_tokens=7, speculates=True)
    assert first == serve(model, requests, 1)[0] and "one at a time" in scheduler.report.reason
    assert {len(step.runs) for step in steps} == {1}

    usual = serve(model, requests, repeatable=False)[0]
    for (token, logprobs, _), (expected, truth, _) in zip(
        itertools.chain(*first), itertools.chain(*usual), strict=True
    ):
        assert token == expected and [*dict(logprobs.top)] == [*dict(truth.top)]
        assert logprobs[::2] == pytest.approx(truth[::2], abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*one at a time")
def test_the_entry_points(monkeypatch):
    model, prompts = adapt(base_model()), [text(5 + n, n) for n in range(3)]
    config = GenerationConfig(do_sample=True, max_new_tokens=6, eos_token_id=-1)
    options = {"continuous_batching_config": ContinuousBatchingConfig(seed=1, num_blocks=8), "adafuse_repeatable": True}
    fit_router(model, {str(n): batch(4, seed=n) for n in range(4)})
    read, counts = router.read, []
    monkeypatch.setattr(router, "read", lambda *args: counts.append(len(args[2])) or read(*args))

    def answers(prompts):
        return [result.generated_tokens for result in model.generate_batch(prompts, config, **options).values()]

    assert (expected := answers(prompts)) == answers(prompts[::-1])[::-1] and counts == [1] * 3
    (manager := model.init_continuous_batching(config, **options)).start()
    manager.add_request(prompts[1])
    assert manager.get_result().generated_tokens == expected[1] and "one at a time" in manager.report.reason
    manager.stop()

    for own in ({"do_sample": True}, {"num_beams": 2}, {"adafuse_strategy": "off"}, {"adafuse_strategy": "merge"}):
        with pytest.raises(ValueError, match="Pass one at a time"):
            generate(model, batch(), adafuse_repeatable=True, experts="1", **own)
    with pytest.raises(TypeError, match="True or False"):
        generate(model, batch(), adafuse_repeatable="yes")
