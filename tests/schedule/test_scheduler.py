"""`Scheduler.step` on a real model, with no thread."""

import collections
import functools
import random
import sys
import threading
import types

import numpy
import pytest
import torch
from loras import save_lora, save_trained, save_varied, stock, stock_mix
from test_batcher import alone
from tiny import VOCAB, adapt, base_model, text

from peft_adafuse import ExpertPool
from peft_adafuse.engine.inspection import inspect_model
from peft_adafuse.sampling.bias import Bias
from peft_adafuse.sampling.settings import Sampling
from peft_adafuse.schedule import scheduler as scheduling
from peft_adafuse.schedule.request import Limits, Request
from peft_adafuse.schedule.weights import checksum
from peft_adafuse.tuner.state import find_state


class Driver:
    def __init__(self, model, wake=None, **limits):
        self.scheduler = scheduling.Scheduler(find_state(model), Limits(**{"pages": 64} | limits), wake=wake)
        self.tokens, self.open = collections.defaultdict(list), []

    def add(self, *args, **options):
        self.open.append(request := Request(*args, **options))
        self.scheduler.add(request, self.scheduler.check(request))
        return request

    def cancel(self, request):
        self.open.remove(request)
        self.scheduler.cancel(request)

    @torch.no_grad()
    def step(self, count=1):
        for _ in range(count):
            for output in self.scheduler.step():
                assert output.error is None and output.request in self.open
                self.tokens[output.request].append(output.token)
                if output.finish:
                    self.open.remove(output.request)
            self.scheduler.check_integrity()

    def finish(self):
        while self.scheduler.has_work:
            self.step()
            assert not self.scheduler.stalled or not self.open, "a request starved"
        assert not self.open and self.scheduler.stats()[:2] == (0, 0) and not self.scheduler.stats().pages_used


class Odd:
    """Allows the odd tokens, and notes what it hears, and on which threads."""

    def __init__(self):
        self.heard, self.threads = [], set()

    def allowed(self):
        return numpy.full(VOCAB // 32, 0xAAAAAAAA, numpy.uint32).view(numpy.int32)

    def accept(self, token):
        self.heard.append(token)
        self.threads.add(threading.get_ident())

    def fork(self):
        return Odd()


@pytest.fixture(params=[False, True], ids=["in turn", "overlapping"])
def overlaps(request, monkeypatch):
    """As on a GPU, a step may still be in flight while the next is made."""
    monkeypatch.setattr(scheduling.runner, "graphs", types.SimpleNamespace(available=lambda device: request.param))
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma2", "pool"])
def test_arrivals_cancellations_full_caches_and_swaps(tmp_path, kind, overlaps):
    draw, threads = random.Random(f"{kind}{overlaps}"), set(threading.enumerate())
    if kind == "pool":
        sources = save_varied(tmp_path)
        model = ExpertPool(base_model(), sources, max_resident=2)
        choices = [{}, *({name: 1} for name in sources), {"sql": 0.5, "upper": -1}]
        reference = functools.cache(lambda index: stock_mix(sources, choices[index]))
    else:
        model, choices = adapt(base_model(kind)), [None, None, "1", {}, {"0": 0.5, "2": 1, "3": -1}]
    driver = Driver(model, pages=7, step_tokens=draw.randint(8, 30), running=5, speculates=kind != "pool")
    prefixes, requests, cancelled = [text(draw.randint(17, 30), number) for number in range(2)], [], set()
    counts = driver.scheduler._builder.counts
    while len(requests) < 18 or (
        len(requests) < 90 and kind != "pool" and not counts["set_aside"] * counts["guessed_tokens"]
    ):
        if draw.random() < 0.3:
            prompt = draw.choice(prefixes) + text(draw.randint(0, 9), draw.randint(0, 2))
            options = {"end_tokens": frozenset(text(1, draw.random())), "mask": Odd() if draw.random() < 0.3 else None}
            new, group = draw.choice([1, 4, 20, 40]), draw.choice([None, "a", "b"])
            requests.append(driver.add(prompt, new, draw.choice(choices), group=group, **options))
        if driver.open and draw.random() < 0.06:
            cancelled.add(request := draw.choice(driver.open))
            driver.cancel(request)
        driver.step()
    driver.finish()
    assert set(threading.enumerate()) <= threads

    for request in requests:
        options = {"suppress_tokens": list(range(0, VOCAB, 2))} if request.mask else {}
        if kind == "pool":
            expected = alone(reference(choices.index(request.experts)), request, **options)
        else:
            expected = alone(model, request, experts=request.experts, adafuse_strategy="off", **options)
        tokens = driver.tokens[request]
        assert tokens == (expected[: len(tokens)] if request in cancelled else expected)
        if request.mask is not None and request not in cancelled:  # it isn't told what the last step picked
            assert (
                request.mask.heard == tokens[: len(request.mask.heard)] and len(tokens) - len(request.mask.heard) <= 16
            )
    stats = driver.scheduler.stats()
    assert cancelled and stats.cached_tokens and stats.set_aside and (stats.guessed_tokens or kind == "pool")
    assert kind != "pool" or (not find_state(model).residency._users and model.stats["evictions"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda builder, sequence: builder.pages.take(),
        lambda builder, sequence: builder.pages.release(sequence.pages[-1:]),
        lambda builder, sequence: builder.pages.publish(sequence.pages[-1], (0, b"")),
        lambda builder, sequence: builder.states.release([sequence.state]),
        lambda builder, sequence: setattr(builder.pages, "count", 999),
    ],
    ids=["a lost page", "a freed page in use", "a shared page being written", "a state twice", "too small a cache"],
)
def test_the_integrity_check_notices(damage):
    driver = Driver(adapt(base_model()))
    driver.add(text(20), 9)
    driver.step(2)
    damage(builder := driver.scheduler._builder, next(iter(builder.running)))
    with pytest.raises(AssertionError):
        driver.scheduler.check_integrity()


def test_a_step_and_a_cancellation_run_the_same_lines_however_many_wait():
    def lines(waiting):
        driver, count = Driver(model, running=2), collections.Counter()
        requests = [driver.add([5, 6], 9, group=number % 3 or None) for number in range(waiting)]
        driver.step(3)

        def trace(frame, event, argument):
            count[event] += 1
            return trace if frame.f_globals["__name__"].startswith("peft_adafuse.schedule") else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            driver.scheduler.cancel(requests[waiting // 2])
            driver.scheduler.step()
        finally:
            sys.settrace(before)
        return count["line"]

    model = adapt(base_model())
    assert lines(24) == lines(1200) > 100


@pytest.mark.parametrize("limits", [{"running": 4}, {"pages": 9}], ids=["places", "pages"])
def test_a_group_that_fills_the_batch_makes_way(limits, overlaps):
    driver = Driver(model := adapt(base_model()), **limits)
    crowd = [driver.add(text(17, seed), 25, group="crowd") for seed in range(6)]
    driver.step(3)
    late = driver.add(text(18), 2)
    driver.step(6)
    assert driver.open == crowd
    driver.finish()
    assert all(driver.tokens[request] == alone(model, request) for request in (late, crowd[3]))


def test_steps_go_on_while_a_groups_mask_is_computed():
    class Slow(Odd):
        def accept(self, token):
            assert go.wait(60)
            super().accept(token)

    go, woken = threading.Event(), threading.Event()
    driver = Driver(adapt(base_model()), woken.set)
    slow, other = driver.add(text(4), 2, mask=Slow(), group="some"), driver.add(text(5), 4)
    driver.step(5)
    assert driver.open == [slow] and len(driver.tokens[other]) == 4 and driver.scheduler.stalled
    go.set()
    assert woken.wait(60)
    driver.finish()
    assert [token % 2 for token in driver.tokens[slow]] == [1, 1] and threading.get_ident() not in slow.mask.threads


def test_a_large_bias_goes_to_the_device_once_for_all_its_requests(monkeypatch):
    bias, spread, sent = Bias({token: (token % 7) / 5 for token in range(VOCAB)}), Bias.spread_over, []
    monkeypatch.setattr(Bias, "spread_over", lambda *args: sent.append(1) or spread(*args))
    driver = Driver(model := adapt(base_model()))
    requests = [driver.add(text(4, n), 6, sampling=Sampling(logit_bias=bias if n else {})) for n in range(3)]
    driver.finish()
    biased = {"sequence_bias": {(token,): added for token, added in bias.items() if token}}
    assert len(sent) == 1 and driver.tokens[requests[0]] == alone(model, requests[0])
    assert all(driver.tokens[one] == alone(model, one, **biased) != alone(model, one) for one in requests[1:])


@pytest.mark.parametrize("options", [{"modules_to_save": ["mlp"]}, {"use_dora": True}], ids=["mlp", "dora"])
@pytest.mark.parametrize("ran", [False, True])
def test_a_cancelled_request_that_changed_the_pool_holds_up_no_other(tmp_path, options, ran, overlaps):
    sources = {"plain": save_lora(tmp_path / "a"), "odd": save_trained(tmp_path / "b", base_model(), **options)}
    driver = Driver(ExpertPool(base_model(), sources, max_resident=2))
    odd = driver.add(text(3), 30, "odd") if ran else None
    long = driver.add(text(4), 20, "plain")
    driver.step(2)
    odd = odd or driver.add(text(3), 30, "odd")
    driver.step()
    late = driver.add(text(5), 2, "plain") if not ran else None
    driver.step(2)
    assert bool(driver.tokens[odd]) == ran and not driver.tokens[late]
    driver.cancel(odd)
    late = late or driver.add(text(5), 2, "plain")
    driver.step(4)
    assert driver.open == [long] and driver.scheduler.report.strategy != "off"
    again = driver.add(text(3), 3, "odd")
    driver.finish()
    for request in (long, late, again):
        assert driver.tokens[request] == alone(stock(sources[request.experts]), request)


def test_a_pool_that_changes_again_while_its_runner_is_replaced(tmp_path, monkeypatch):
    source = save_trained(tmp_path, base_model(), use_dora=True)
    driver = Driver(pool := ExpertPool(base_model(), {"dora": source}, max_resident=1))
    set_up, changes = scheduling.runner.set_up, [lambda: None, find_state(pool).revise]
    monkeypatch.setattr(scheduling.runner, "set_up", lambda *args: changes.pop()() or set_up(*args))
    request = driver.add(text(3), 2, "dora")
    driver.step(2)
    assert not driver.scheduler.stalled and not changes
    driver.finish()
    assert driver.tokens[request] == alone(stock(source), request)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checksum_notices_values_that_only_move_or_change_sign(dtype):
    state = find_state(model := adapt(base_model(dtype=dtype)))
    layer, seen = model.get_decoder().layers[0].mlp.down_proj, []
    for weight in (layer.adafuse_A["default"].weight.data, layer.base_layer.weight.data):
        for change in (lambda w: w.copy_(w.flip(-1)), lambda w: w.copy_(w.roll(1, -2)), lambda w: w[..., 3::4].neg_()):
            change(weight)
            seen.append(tuple(checksum(state, inspect_model(state)).tolist()))
    assert len(set(seen)) == 6 and tuple(checksum(state, inspect_model(state)).tolist()) == seen[-1]
