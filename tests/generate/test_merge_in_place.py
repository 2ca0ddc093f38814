"""`"merge_inplace"` writes the base weights, so it has to bound their error and give them back."""

import concurrent.futures
import threading

import pytest
import torch
from paths import base_weights, generate, logits_of
from tiny import adapt, base_model, batch, distance

from peft_adafuse import last_decode, record_routing
from peft_adafuse.generate import merges
from peft_adafuse.tuner.passes.recording import replay_routing
from peft_adafuse.tuner.state import find_state

BF16 = torch.bfloat16


def on_step(action):
    def processor(input_ids, scores):
        action(input_ids.shape[1])
        return scores

    return {"logits_processor": [processor], "adafuse_strategy": "merge_inplace"}


def unchanged(model, weights):
    return all(map(torch.equal, base_weights(model), weights))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_weights_stay_within_one_percent_and_come_back_after_2000_tokens(graph_device, dtype):
    model = adapt(base_model(dtype=dtype, device=graph_device, num_hidden_layers=1, max_position_embeddings=4096))
    layer, weights, errors = find_state(model).layers[-1], base_weights(model), []
    a, b = layer.adafuse_A["default"].weight.double(), layer.adafuse_B["default"].weight.double()
    tokens = 2000 if graph_device.type == "cuda" or dtype == BF16 else 100
    ids, gates = torch.rand(1, 7 + tokens, 4).argsort(-1)[..., :2], torch.randn(1, 7 + tokens, 2).softmax(-1)

    def measure(length):
        if length > 7:
            route = zip(ids[0, length - 1].tolist(), gates[0, length - 1].tolist(), strict=True)
            merged = weights[-1].double() + sum(
                gate * layer.setup("default").scale * b[e].T @ a[e] for e, gate in route
            )
            errors.append(distance(layer.weight, merged))

    with replay_routing(model, ids, gates):
        generate(model, batch(1, device=graph_device), tokens, **on_step(measure))
    assert last_decode(model).strategy == "merge_inplace" and len(errors) == tokens - 1
    assert 2 * errors[0] < max(errors) < 0.01
    assert unchanged(model, weights)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_weights_come_back_after_an_exception(graph_device, error):
    model = adapt(base_model(dtype=BF16, device=graph_device))
    weights, inputs = base_weights(model), batch(1, device=graph_device)

    def fail(length):
        if length == 12:
            assert not unchanged(model, weights)
            raise error

    with pytest.raises(error):
        generate(model, inputs, 20, **on_step(fail))
    assert unchanged(model, weights) and model(**inputs).logits.isfinite().all()


def test_a_ctrl_c_during_the_restore_does_not_stop_it(monkeypatch):
    model, anchor, interrupts = adapt(base_model(dtype=BF16)), merges.MergeInPlace._anchor, [KeyboardInterrupt]
    weights = base_weights(model)

    def interrupted(self):
        if interrupts:
            raise interrupts.pop()
        anchor(self)

    monkeypatch.setattr(merges.MergeInPlace, "_anchor", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(model, batch(1), adafuse_strategy="merge_inplace")
    assert unchanged(model, weights)


@pytest.mark.parametrize("strategy", ["gather", "merge"])
def test_the_other_strategies_only_read_the_weights(graph_device, strategy):
    model = adapt(base_model(dtype=BF16, device=graph_device))
    weights, intact = base_weights(model), []
    options = on_step(lambda length: intact.append(unchanged(model, weights))) | {"adafuse_strategy": strategy}
    generate(model, batch(1, device=graph_device), **options)
    assert intact == [True] * 6


@pytest.mark.parametrize("strategy", ["merge", "merge_inplace"])
def test_a_pinned_route_merges_once(monkeypatch, strategy):
    launches, merge = [], merges.reference.sgmm_merge
    monkeypatch.setattr(merges.reference, "sgmm_merge", lambda *args: launches.append(1) or merge(*args))
    model = adapt(base_model())
    with record_routing(model) as record:
        generate(model, batch(2), 40, adafuse_strategy=strategy, experts="1")
    assert len(launches) == 1 and (record.ids[..., 0] == 1).all()


def test_other_threads_wait_for_the_weights():
    model, inputs, merged = adapt(base_model()), batch(1), threading.Event()
    expected = model(**inputs).logits, logits_of(generate(model, inputs))
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        writer = threads.submit(generate, model, inputs, 100, **on_step(lambda length: length > 8 and merged.set()))
        assert merged.wait(60)
        forward, reader = threads.submit(model, **inputs), threads.submit(generate, model, inputs)
        assert distance(forward.result().logits, expected[0]) < 1e-5
        assert distance(logits_of(reader.result()), expected[1]) < 1e-5
        writer.result()


def test_calling_the_model_from_inside_is_refused():
    model = adapt(base_model())
    weights = base_weights(model)
    with pytest.raises(RuntimeError, match="guidance_scale"):
        generate(model, batch(1), adafuse_strategy="merge_inplace", guidance_scale=2.0)
    assert unchanged(model, weights)
