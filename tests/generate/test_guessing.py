"""Steps that check guessed tokens change how many steps an answer takes, and nothing else."""

import collections
from unittest import mock

import pytest
import torch
from families import LONGROPE, ROWS, model_of
from paths import Dictate, cache_of, generate, logits_of, ran
from tiny import FAMILIES, VOCAB, adapt, base_model, batch, distance

from peft_adafuse import last_decode, record_routing, release_caches
from peft_adafuse.generate import paged

FEW = {"suppress_tokens": [*range(7), *range(10, VOCAB)]}
"""With three tokens left, some guesses are right and some are wrong."""
UNPAGED_IN_FP32 = {"phi3", "gemma4_text", "falcon", "jamba", "qwen3_5_text", "qwen3_5_moe_text"}


def test_a_later_call_guesses_from_earlier_answers():
    model, inputs = adapt(base_model()), {"input_ids": torch.tensor([[10, 11, 12]])}

    def tokens_per_step(**options):
        generate(model, inputs, 9, no_repeat_ngram_size=1, **options)
        return last_decode(model).tokens_per_step

    first, second = (tokens_per_step(adafuse_speculate=True) for _ in range(2))
    assert first < 1.2 and second >= 2
    assert tokens_per_step(prompt_lookup_num_tokens=7) == first
    release_caches(model)
    assert tokens_per_step(adafuse_speculate=True) == first


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    ("asked", "sampled"), [({"adafuse_speculate": True}, True), ({"prompt_lookup_num_tokens": 3}, False)]
)
def test_answers_routes_and_caches_are_those_of_the_stock_loop(graph_device, monkeypatch, family, asked, sampled):
    monkeypatch.setattr(paged, "HEADROOM", 11)
    model = adapt(base_model(device=graph_device)) if family == "llama" else model_of(family, graph_device)
    model, inputs, outputs, records = model.float(), batch(1, 9, graph_device), [], []
    for options in ({"adafuse_strategy": "off"}, asked):
        torch.manual_seed(0)
        with record_routing(model) as record:
            outputs.append(generate(model, inputs, 40, do_sample=sampled, repetition_penalty=1.1, **FEW, **options))
        records.append(record.ids)
    stock, ours = outputs
    assert torch.equal(ours.sequences, stock.sequences) and torch.equal(*records)
    assert distance(logits_of(ours), logits_of(stock)) < 1e-4
    assert distance(cache_of(ours).layers[-1].keys, cache_of(stock).layers[-1].keys) < 1e-4
    assert last_decode(model).strategy == "gather" and last_decode(model).tokens_per_step > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted({*FAMILIES, *ROWS} - UNPAGED_IN_FP32))
def test_each_family_in_fp32(graph_device, family):
    model = model_of(family, graph_device).float() if family in ROWS else adapt(base_model(family, device=graph_device))
    for sampled in (False, True):
        outputs = []
        for options in ({"adafuse_strategy": "off"}, {"adafuse_speculate": True}):
            torch.manual_seed(0)
            outputs.append(generate(model, batch(1, 5, graph_device), 24, do_sample=sampled, **FEW, **options))
        assert torch.equal(outputs[0].sequences, outputs[1].sequences) and distance(*map(logits_of, outputs)) < 1e-4
        assert last_decode(model).tokens_per_step > 1.1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "qwen3_moe"])
def test_guesses_are_checked_on_the_fused_step(device, steps, family):
    own = {"original_max_position_embeddings": 13, "rope_parameters": dict(LONGROPE)} if family == "phi3" else {}
    model, prompt = model_of(family, device, **own), torch.tensor([[5, 6, 7, 8, 9, 5]], device=device)
    text = torch.tensor([[5, 6, 7, 8, 9, 5, 6, 7, 8, 20, 6, 7, 8, 20, 6, 7]], device=device)
    options = {"logits_processor": [Dictate(text)], "experts": {"0": 0.5, "1": 1}}
    stock = generate(model, {"input_ids": prompt}, 10, adafuse_strategy="off", **options)
    ours = generate(model, {"input_ids": prompt}, 10, adafuse_speculate=True, **options)
    assert ran(model) == ("gather", True, True, True) and distance(logits_of(ours), logits_of(stock)) < 0.05
    assert last_decode(model).tokens_per_step >= 9 / 5 and sum(step.tree > 1 for step in steps) >= 2


def test_it_backs_off_while_guesses_miss_and_resumes_when_they_would_be_right(graph_device, steps):
    model, prompt = adapt(base_model(device=graph_device)), list(range(10, 70))
    text = torch.tensor([prompt + prompt[::-1][1:] + prompt[:1] * 40], device=graph_device)
    generate(model, {"input_ids": text[:, :60]}, 99, adafuse_speculate=True, logits_processor=[Dictate(text)])
    guessed = collections.Counter(step.runs[0].start // 30 for step in steps if step.tree > 1)
    assert guessed[2] > 10 and guessed[3] < 5 and 0 < guessed[4] < 12
    assert [*dict.fromkeys(step.tree for step in steps if step.grow)] == [16, 8, 4, 1]


@pytest.mark.parametrize("sampled", [False, True])
def test_the_kernel_that_picks_follows_the_tree_with_the_same_random_numbers(sgmm, device, steps, sampled):
    model, inputs, outcomes = adapt(base_model(device=device)), batch(1, 9, device), []
    options = {"do_sample": sampled, "repetition_penalty": 1.1, "min_new_tokens": 22, "eos_token_id": 9, **FEW}
    for own in ({"adafuse_strategy": "off"}, {"adafuse_speculate": True}, {"adafuse_speculate": True}):
        torch.manual_seed(0)
        with record_routing(model) as record, mock.patch.object(sgmm, "pick_tokens", wraps=sgmm.pick_tokens) as kernel:
            tokens = model.generate(**inputs, max_new_tokens=30, **options, **own)
        outcomes.append((tokens.tolist(), record.ids.tolist(), torch.rand(1, device=device).item()))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert last_decode(model).tokens_per_step > 1.5 and kernel.call_args.kwargs["tree"] is not None


def test_what_cannot_guess_says_so(device):
    model, hybrid = adapt(base_model(device=device)), model_of("qwen3_5_text", device)
    generate(model, batch(2, device=device), adafuse_speculate=True)
    assert "nothing is guessed" in last_decode(model).reason
    for subject, options, cause in [
        (hybrid, {}, "recurrent state"),
        (model, {"num_beams": 2}, "beam search"),
        (model, {"adafuse_strategy": "merge"}, "each guess has its own"),
        (model, {"prompt_lookup_num_tokens": 0}, "positive integer"),
    ]:
        with pytest.raises(ValueError, match=cause):
            generate(subject, batch(1, device=device), adafuse_speculate=True, **options)
