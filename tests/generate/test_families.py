"""Each family's fused step against its stock one. A new family needs one row in `ROWS`."""

from unittest import mock

import pytest
import torch
from families import LONGROPE, ROWS, model_of
from paths import (
    FUSED,
    assert_as_exact_as_stock,
    assert_equals_stock,
    cache_of,
    generate,
    idle_engines,
    logits_of,
    ran,
)
from tiny import VOCAB, batch, distance
from transformers import ContinuousBatchingConfig, GenerationConfig

from peft_adafuse import last_decode, release_caches
from peft_adafuse._compat import generation
from peft_adafuse._compat.generation import CACHE
from peft_adafuse.engine.families.catalogue import FAMILIES
from peft_adafuse.generate import paged
from peft_adafuse.schedule.building import lockstep


def test_every_family_has_a_row():
    assert FAMILIES.keys() - ROWS.keys() == {"llama", "mistral", "qwen2", "qwen3"}  # those are in test_fast_paths.py


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", ROWS)
def test_the_fused_step_agrees_with_the_stock_one(device, monkeypatch, family):
    monkeypatch.setattr(lockstep, "CHUNK_TOKENS", 23)
    model = model_of(family, device)
    assert_as_exact_as_stock(model, batch(2, length=18, device=device, padded=True), FUSED, new=5, flips=0.2)
    assert last_decode(model).reason is None


def test_narrowed_rotary_frequencies_are_widened_once_a_step(sgmm, device):
    model, inputs = model_of("gemma4_text", device).bfloat16(), batch(2, length=18, device=device)
    assert_as_exact_as_stock(model, inputs, FUSED, new=5, flips=0.2)
    release_caches(model)
    with mock.patch.object(sgmm, "attend", wraps=sgmm.attend) as attend:
        generate(model, inputs, 1)
    calls = [call.kwargs for call in attend.call_args_list[: model.config.num_hidden_layers]]
    assert len({id(call["rotary"][0]) for call in calls}) == 2 < len(calls)  # for sliding and for full attention
    assert all(call["chained"] for call in calls)


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", ROWS)
def test_mixed_batches(device, family):
    model, prompts = model_of(family, device), [batch(1, length)["input_ids"][0].tolist() for length in (3, 21, 9)]
    config = ContinuousBatchingConfig(max_batch_tokens=16, max_requests_per_batch=2, return_logprobs=True)
    experts = ["1", {"0": 0.5, "3": -1}, {}]
    results = model.generate_batch(
        prompts, GenerationConfig(max_new_tokens=3, eos_token_id=-1), config, experts=experts
    )
    assert ran(model) == FUSED, last_decode(model)
    actual, expected = [], []
    for result, own in zip(results.values(), experts, strict=True):
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        with torch.no_grad():
            scores = model(input_ids=ids, experts=own).logits[0, -4:-1].float().log_softmax(-1)
        actual += result.logprobs
        expected += scores.gather(1, ids[0, -3:, None])[:, 0].tolist()
    assert distance(torch.tensor(actual), torch.tensor(expected)) < 0.03


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_caches_go_out_and_come_back_in(device, monkeypatch, family):
    model, options = model_of(family, device), {"experts": "1", "suppress_tokens": [*range(7), *range(8, VOCAB)]}

    def chat(strategy):
        first = generate(model, batch(2, 9, device), 3, adafuse_strategy=strategy, **options)
        ids = torch.cat([first.sequences, batch(2, 4, device)["input_ids"]], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), CACHE: cache_of(first)}
        return generate(model, inputs, 3, adafuse_strategy=strategy, **options)

    stock = chat("off")
    monkeypatch.setattr(generation, "prefill", None)
    ours = chat("auto")
    assert ran(model) == FUSED and distance(logits_of(ours), logits_of(stock)) < 0.05
    assert cache_of(ours).get_seq_length() == cache_of(stock).get_seq_length()


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("length", [9, 12, 15])
def test_longrope_stays_fused_on_both_sides_of_its_original_length(device, length):
    model = model_of("phi3", device, original_max_position_embeddings=12, rope_parameters=dict(LONGROPE))
    assert_as_exact_as_stock(model, batch(2, length, device), FUSED, new=7, flips=0.2, experts="1")


def test_a_batch_of_a_hybrid_model_without_kernels_runs_request_by_request():
    model, prompt = model_of("qwen3_5_text", "cpu").float(), batch(1, 5)
    (result,) = model.generate_batch(prompt["input_ids"].tolist(), GenerationConfig(max_new_tokens=3)).values()
    assert "one by one" in last_decode(model).reason
    assert result.generated_tokens == generate(model, prompt, 3).sequences[0, 5:].tolist()


@pytest.mark.parametrize("kept", [1, 3])
def test_blocks_that_see_only_the_last_tokens_use_their_routes(kept):
    model, inputs = model_of("gemma4_text", "cpu").float(), batch(2, 9)
    torch.testing.assert_close(model(**inputs, logits_to_keep=kept).logits, model(**inputs).logits[:, -kept:])


@pytest.mark.slow(oldest=True)
def test_a_sliding_layer_reuses_its_pages_in_a_long_answer(graph_device, monkeypatch):
    monkeypatch.setattr(paged, "HEADROOM", 40)
    model = model_of("gemma3_text", graph_device).float()
    assert_equals_stock(model, batch(2, 9, graph_device, padded=True), new=250)
    (engine,) = idle_engines(model)
    assert engine.cache.sizes.sliding_pages <= 16 < 32 <= engine.cache.sizes.pages
