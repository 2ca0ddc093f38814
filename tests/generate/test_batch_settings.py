"""`generate_batch` gives the tokens of Transformers' own loop for each setting, or refuses it by name."""

import pytest
import torch
from tiny import adapt, base_model, text
from transformers import ContinuousBatchingConfig, GenerationConfig, WatermarkingConfig

from peft_adafuse import last_decode

PROMPTS = [text(1), text(7) * 3]


@pytest.fixture(scope="module", params=["llama", "falcon"])
def model(request):
    """One that is paged, and one that isn't."""
    return adapt(base_model(request.param))


def generated(model, config, **options):
    options |= {"generation_config": config, "adafuse_strategy": "off"}
    rows = [torch.tensor([prompt], device=model.device) for prompt in PROMPTS]
    inputs = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in rows]
    return [model.generate(**one, **options)[0, one["input_ids"].shape[1] :].tolist() for one in inputs]


def batched(model, config, **options):
    results = model.generate_batch(PROMPTS, config, progress_bar=False, **options).values()
    assert [result.error for result in results] == [None, None]
    return [result.generated_tokens for result in results]


SETTINGS = {
    "min_new_tokens": lambda usual: {"eos_token_id": [usual[0][1], usual[1][0]], "min_new_tokens": 4},
    "min_length": lambda usual: {"eos_token_id": [usual[0][1], usual[1][0]], "min_length": 4},
    "max_length": lambda usual: {"max_new_tokens": None, "max_length": 23},
    "suppress_tokens": lambda usual: {"suppress_tokens": [usual[1][2], 9999]},
    "bad_words_ids": lambda usual: {"bad_words_ids": [usual[0][1:3], usual[1][:1]], "repetition_penalty": 1.3},
    "sequence_bias": lambda usual: {"sequence_bias": [[[usual[1][0], 9], 50.0]], "suppress_tokens": usual[0][:1]},
    "ngrams": lambda usual: {"no_repeat_ngram_size": 1, "sequence_bias": [[[9], 50.0]]},
    "encoder": lambda usual: {"encoder_repetition_penalty": 9.0, "encoder_no_repeat_ngram_size": 2},
    "forced": lambda usual: {"forced_bos_token_id": 0, "forced_eos_token_id": 8},
    "begin": lambda usual: {"begin_suppress_tokens": [usual[1][0]], "renormalize_logits": True},
    "decay": lambda usual: {"exponential_decay_length_penalty": (1, 30.0), "eos_token_id": 9},
    "watermark": lambda usual: {"watermarking_config": WatermarkingConfig(bias=9.0)},
    "typical_p": lambda usual: {"do_sample": True, "temperature": 0.7, "typical_p": 1e-6},  # it leaves one token
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_generates_tokens(model, name):
    usual = batched(model, GenerationConfig(max_new_tokens=6))
    config = GenerationConfig(**{"max_new_tokens": 6} | SETTINGS[name](usual))
    assert batched(model, config) == generated(model, config) != usual


@pytest.mark.parametrize("name", ["min_new_tokens", "bad_words_ids"])
def test_settings_on_captured_steps(graph_device, name):
    model = adapt(base_model(device=graph_device))
    usual = batched(model, GenerationConfig(max_new_tokens=6))
    config = GenerationConfig(max_new_tokens=6, **SETTINGS[name](usual))
    assert generated(model, config) == batched(model, config) != usual and last_decode(model).graph


def test_unset_settings_come_from_the_model_and_keywords_come_first():
    model, config = adapt(base_model()), GenerationConfig(max_new_tokens=6)
    usual = batched(model, config)
    model.generation_config.suppress_tokens = [usual[0][0]]
    assert batched(model, config) == generated(model, config) != usual
    assert batched(model, config, suppress_tokens=[usual[1][0]])[0][0] == usual[0][0]


def test_sampling_with_processors_keeps_transformers_probabilities():
    model, options = adapt(base_model()), {"do_sample": True, "temperature": 0.6, "eta_cutoff": 0.9}
    config, scored = GenerationConfig(max_new_tokens=1, **options), ContinuousBatchingConfig(return_logprobs=True)
    results = model.generate_batch([PROMPTS[1]] * 8, config, scored).values()
    options |= {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    expected = model.generate(torch.tensor(PROMPTS[1:]), **options).scores[0][0].log_softmax(-1)
    tokens = [result.generated_tokens[0] for result in results]
    assert [result.logprobs[0] for result in results] == pytest.approx(expected[tokens].tolist(), abs=1e-4)
    assert len(set(tokens)) > 1


@pytest.mark.parametrize(
    "setting",
    [{"num_beams": 2}, {"guidance_scale": 2.0}, {"stop_strings": ["a"]}, {"max_time": 1.0}, {"streamer": print}],
    ids=lambda setting: next(iter(setting)),
)
def test_other_settings_are_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}"):
        adapt(base_model()).generate_batch(PROMPTS, max_new_tokens=2, **setting)


def test_a_processor_that_raises_fails_its_request_and_not_the_manager(model):
    with model.continuous_batching_context_manager(
        GenerationConfig(max_new_tokens=2, bad_words_ids=[[999]])
    ) as manager:
        manager.add_request(PROMPTS[0])
        assert "vocabulary size" in manager.get_result().error and manager.is_running()


def test_a_kept_manager_takes_the_next_calls_settings_and_autocast(model):
    def kept(config, **batching):
        options = {"persistent_manager": True, "continuous_batching_config": ContinuousBatchingConfig(**batching)}
        return batched(model, config, **options), model.get_base_model()._cached_continuous_batching_manager

    usual, first = kept(GenerationConfig(max_new_tokens=3))
    config = GenerationConfig(max_new_tokens=2, bad_words_ids=[usual[0][:1]])
    assert kept(config) == (generated(model, config), first)
    assert (second := kept(config, max_batch_tokens=8)[1]) is not first
    with torch.autocast("cpu", torch.bfloat16):
        tokens, third = kept(config := GenerationConfig(max_new_tokens=1), max_batch_tokens=8)
        assert tokens == generated(model, config) and third is not second
    model.destroy_cached_continuous_batching_manager()


def test_steps_run_under_the_callers_autocast():
    model, seen = adapt(base_model()), []
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        batched(model, GenerationConfig(max_new_tokens=1))
    assert seen == [torch.bfloat16] * 2 and "one by one" in last_decode(model).reason
