"""Models whose steps or caches aren't the usual ones give what Transformers' own loop gives."""

import collections
import warnings

import pytest
import torch
from conftest import pretend_graphs
from every_model import MODEL_TYPES, Unbuildable, build
from paths import assert_equals_stock, cache_of, generate, logits_of, ran
from tiny import adapt, base_model, batch, distance
from transformers import DynamicCache

from peft_adafuse import last_decode, record_routing
from peft_adafuse._compat.generation import CACHE

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
PHI3 = {"max_position_embeddings": 48, "original_max_position_embeddings": 12, "rope_parameters": LONGROPE}
READING_AGAIN = {
    "phi3": lambda: base_model("phi3", **PHI3),
    "doge": lambda: build("doge"),
    "openai-gpt": lambda: build("openai-gpt"),
}


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize(("rows", "strategy"), [(1, "auto"), (2, "auto"), (1, "merge"), (1, "merge_inplace")])
@pytest.mark.parametrize("family", READING_AGAIN)
def test_models_that_read_tokens_again(graph_device, family, rows, strategy):
    model, inputs = adapt(READING_AGAIN[family]().to(graph_device)), batch(rows, device=graph_device)
    with record_routing(model) as stock:
        expected = generate(model, inputs, 9, adafuse_strategy="off")
    with record_routing(model) as ours:
        output = generate(model, inputs, 9, adafuse_strategy=strategy)
    assert distance(logits_of(output), logits_of(expected)) < 1e-4 and torch.equal(ours.ids, stock.ids)
    assert ran(model)[0] == strategy.replace("auto", "gather")
    assert cache_of(output).get_seq_length() == cache_of(expected).get_seq_length()


def test_the_fused_step_follows_a_cache_that_slides_where_the_attention_does_not(device):
    """A stray `sliding_window` makes Transformers' cache drop tokens that the prompt's pass has seen."""
    model = adapt(base_model(dtype=torch.bfloat16, device=device, sliding_window=8))
    for length in (4, 24, 8):
        inputs, options = batch(1, length, device), {"experts": "0", "suppress_tokens": list(range(1, 96))}
        expected = generate(model, inputs, 7, adafuse_strategy="off", **options)
        assert distance(logits_of(generate(model, inputs, 7, **options)), logits_of(expected)) < 0.03
        assert ran(model) == ("gather", True, True, True)


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon", "mistral"])
@pytest.mark.parametrize("cache", ["its own", "without a configuration", "of another window"])
@pytest.mark.filterwarnings("ignore:.*the captured step failed .ArithmeticError")
def test_any_cache_with_any_window(graph_device, family, cache):
    model = adapt(base_model(family, device=graph_device, sliding_window=5))
    configs = {"its own": model.config, "of another window": base_model(family, sliding_window=3).config}
    for length in (4, 12):
        inputs = batch(2, length, graph_device, padded=True)
        stock, ours = (
            generate(model, inputs, adafuse_strategy=name, **{CACHE: DynamicCache(config=configs.get(cache))})
            for name in ("off", "auto")
        )
        assert distance(logits_of(ours), logits_of(stock)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_padding_on_the_right_and_positions_of_the_callers_own(graph_device, family):
    model, inputs = adapt(base_model(family, device=graph_device)), batch(3, 9, graph_device, padded=True)
    assert_equals_stock(model, {name: part.flip(1) for name, part in inputs.items()})
    assert_equals_stock(model, inputs, position_ids=3 * torch.arange(9, device=graph_device).repeat(3, 1))
    assert last_decode(model).graph


def outcome_of(model_type):
    try:
        base, inputs = build(model_type), batch(2, padded=True)
        assert logits_of(generate(base, inputs, 3, do_sample=False)).any()  # a tiny XLM's are all zero
    except Exception as error:
        return "can't be built" if isinstance(error, Unbuildable) else "can't generate in Transformers"
    try:
        model = adapt(base)
    except ValueError:  # tests/tuner/test_router_site.py checks the message, and that the base is unchanged
        return "refused"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for prompt in (batch(1), inputs):
            output = assert_equals_stock(model, prompt, 4, do_sample=False)
    report = last_decode(model)
    if report.strategy == "off":
        return "stock loop"
    if report.graph and report.reason is None:
        few = {"suppress_tokens": [token for token in range(logits_of(output).shape[-1]) if token not in (7, 8)]}
        stock, guessed = (
            generate(model, batch(1), 8, do_sample=False, **few, **own)
            for own in ({"adafuse_strategy": "off"}, {"adafuse_speculate": True})
        )
        assert torch.equal(guessed.sequences, stock.sequences) and distance(logits_of(guessed), logits_of(stock)) < 1e-4
    failed = any("slower path" in str(warning.message) for warning in caught)
    return ("engine" if report.reason is None else "dense cache") if report.graph else f"eager{', warned' * failed}"


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_every_causal_model_decodes_as_the_stock_loop_does(monkeypatch, part):
    """With `-s` it prints the counts for docs/compatibility.md."""
    pretend_graphs(monkeypatch)
    outcomes, failures = collections.defaultdict(list), {}
    for model_type in MODEL_TYPES[part::4]:
        try:
            outcomes[outcome_of(model_type)].append(model_type)
        except Exception as error:
            failures[model_type] = f"{type(error).__name__}: {error}"[:200]
    print({outcome: (len(types), " ".join(types)) for outcome, types in outcomes.items()})
    assert not failures and len(outcomes["engine"]) > 10, failures
