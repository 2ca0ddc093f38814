"""A prompt that is launched ahead of the checks gives what it gives after them, and only safe ones are."""

import pytest
import torch
from paths import generate, idle_engines, logits_of, ran
from test_families import model_of
from tiny import VOCAB, adapt, base_model, batch
from transformers import DynamicCache

from peft_adafuse import record_routing, release_caches
from peft_adafuse._compat.generation import CACHE
from peft_adafuse.engine.engine import Engine
from peft_adafuse.generate import hook
from peft_adafuse.tuner.state import find_state

WON, LOST, NO_BET = ["early", "checks"], ["early", "checks", "prompt"], ["checks", "prompt"]


@pytest.fixture
def model(device):
    return adapt(base_model(dtype=torch.bfloat16, device=device))


@pytest.fixture
def call(device, monkeypatch):
    """Generates, and gives the logits and the order in which things happened."""
    events, replay, run, inspect_model = [], Engine.replay, Engine.run, hook.inspect_model

    def noted_replay(engine, step):
        result = replay(engine, step)
        events.extend([] if result is None else ["early"])
        return result

    def noted_run(engine, step, **options):
        events.extend(["prompt"] if engine.graphs is not None and step.leading is None else [])
        return run(engine, step, **options)

    def call(model, seed=2, length=7, **options):
        events.clear()
        output = generate(model, batch(1, length, device, seed=seed) | options, new=2)
        return logits_of(output), list(events)

    monkeypatch.setattr(Engine, "replay", noted_replay)
    monkeypatch.setattr(Engine, "run", noted_run)
    monkeypatch.setattr(hook, "inspect_model", lambda state: events.append("checks") or inspect_model(state))
    return call


def assert_as_on_a_new_engine(call, model, expected_events, **options):
    logits, events = call(model, **options)
    assert events == expected_events
    release_caches(model)
    expected, events = call(model, **options)
    assert "early" not in events and torch.equal(logits, expected)


@pytest.mark.parametrize("family", ["granite", "gemma3_text", "qwen3_5_text"])
def test_a_call_like_the_one_before_reads_its_prompt_once_and_early(call, family, device):
    model = model_of(family, device)
    call(model, length=20)
    for parameter in model.parameters():
        parameter.data.mul_(-1.1)
    with record_routing(model) as record:
        assert_as_on_a_new_engine(call, model, WON, seed=3, length=18)
    assert ran(model) == ("gather", True, True, True) and torch.equal(*record.ids.chunk(2, 1))


def test_a_lost_bet_changes_no_answer(call, model, device):
    state = find_state(model)
    call(model)
    state.layers[-1].set_up("default", scale=4.0)
    assert_as_on_a_new_engine(call, model, LOST)

    (engine,), linear = idle_engines(model), state.layers[-1].base_layer
    linear.weight = torch.nn.Parameter(-linear.weight)
    call(model)
    assert engine not in idle_engines(model), "it would keep the old weight alive"

    padding = torch.arange(7, device=device)[None] > 1
    assert_as_on_a_new_engine(call, model, LOST, attention_mask=padding.long())
    assert call(model, attention_mask=padding.long())[1] == NO_BET

    call(model, position_ids=torch.arange(7, device=device)[None])
    assert_as_on_a_new_engine(call, model, LOST, position_ids=3 * torch.arange(7, device=device)[None])


def test_a_lost_bet_leaves_the_engine_for_later_calls(call, model):
    call(model, num_beams=1, adafuse_speculate=False)
    engines = idle_engines(model)
    assert call(model, num_beams=2)[1] == ["early", "checks"] and ran(model)[0] == "off"
    call(model)
    with pytest.raises(TypeError, match="adafuse_speculate"):
        call(model, adafuse_speculate=1)
    assert idle_engines(model) == engines


def test_no_graph_runs_early_where_it_might_read_out_of_bounds_or_in_vain(call, model, device):
    call(model, **{CACHE: DynamicCache()})
    assert call(model, **{CACHE: DynamicCache()})[1] == NO_BET

    for options in [{"experts": "1"}, {"length": 40}]:
        call(model)
        assert call(model, **options)[1] == NO_BET

    call(model)
    with model.disable_adapter():
        assert call(model)[1] == NO_BET

    call(model)
    model.float().bfloat16()
    assert call(model)[1] == NO_BET

    model.set_input_embeddings(torch.nn.Embedding(2 * VOCAB, 64, dtype=torch.bfloat16, device=device))
    assert call(model, input_ids=torch.full((1, 7), VOCAB, device=device))[1] == NO_BET
