"""Each family's fused step against its stock one. A new family needs one row in `ROWS`."""

from unittest import mock

import pytest
import torch
from paths import (
    assert_as_exact_as_stock,
    assert_equals_stock,
    cache_of,
    generate,
    idle_engines,
    logits_of,
    ran,
)
from published import unsettle
from tiny import VOCAB, adapt, batch, distance
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from peft_adafuse import last_decode, release_caches
from peft_adafuse._compat import generation
from peft_adafuse._compat.generation import CACHE
from peft_adafuse.engine.families.catalogue import FAMILIES
from peft_adafuse.generate import paged
from peft_adafuse.schedule import lockstep

FUSED = ("gather", True, True, True)
COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1}
COMMON |= {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.5] * 6, "long_factor": [9.0] * 6}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

ROWS = {
    "gemma3_text": {**SLIDING, "query_pre_attn_scalar": 9, "final_logit_softcapping": 2.0},
    "gemma4_text": {
        **{"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "sliding_window": 6},
        **{"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 2.0},
        **{"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB},
    },
    "gemma4_unified_text": {
        **SLIDING,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64, "max_position_embeddings": 256},
    "granite": {
        **{"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 4.0},
        "vocab_size": VOCAB + 3,
    },
    "olmo2": {},
    "olmo3": SLIDING,
    "smollm3": {"no_rope_layers": [1, 0]},
    "ministral3": {"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.7}, "max_position_embeddings": 32},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **MIXTURE, "shared_expert_intermediate_size": 96},
    "qwen3_moe": {**MIXTURE, "norm_topk_prob": True},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 8, "sliding_window": 6},
}


def model_of(family, device, **overrides):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | ROWS[family] | overrides))
    unsettle(base)
    for parameter in (*base.parameters(), *(buffer for name, buffer in base.named_buffers() if "freq" not in name)):
        parameter.data = parameter.data.bfloat16()
    return adapt(base.to(device))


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
