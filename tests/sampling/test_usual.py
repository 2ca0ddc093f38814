"""One kernel picks the tokens that Transformers' processors, draw and criteria would."""

from unittest import mock

import pytest
import torch
from tiny import VOCAB, adapt, base_model, batch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList, TopKLogitsWarper
from transformers.generation import logits_process, stopping_criteria

from peft_adafuse._compat import batching
from peft_adafuse.sampling.stock import StockSampler
from peft_adafuse.sampling.usual import UsualSampler, are_usual

DRAWN = {"do_sample": True, "top_k": 0}
SETTINGS = {
    "greedy": {"repetition_penalty": 3.0, "suppress_tokens": [5, 10**6]},
    "all tokens": DRAWN | {"temperature": 1.5},
    "usual": DRAWN | {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.3},
    "one": DRAWN | {"top_k": 1},
    "many": DRAWN | {"top_k": 700, "temperature": 9.0},
    "narrow nucleus": DRAWN | {"top_p": 0.5, "temperature": 0.5},
    "wide nucleus": DRAWN | {"top_p": 0.9, "temperature": 5.0},
    "no nucleus": DRAWN | {"top_p": 0.0},
    "least": DRAWN | {"min_p": 0.2, "temperature": 2.0},
}


def run_both(sgmm, device, settings, logits):
    config = GenerationConfig(**settings)
    config._pad_token_tensor, prompt = torch.tensor(1, device=device), logits[0].topk(4).indices
    model, ends = base_model().to(device), logits[2, :2].argmax(-1)
    texts = []
    for kind in (StockSampler, lambda *args: UsualSampler(sgmm, *args)):
        processors = batching.processors_for(model, batching.with_defaults(model, config), [0])
        processors.insert("repetition_penalty" in settings, logits_process.MinLengthLogitsProcessor(6, ends))
        criteria = StoppingCriteriaList(
            [stopping_criteria.EosTokenCriteria(ends), stopping_criteria.MaxLengthCriteria(4 + len(logits))]
        )
        assert are_usual(processors, criteria, config)
        torch.manual_seed(1)
        sampler = kind(prompt, processors, criteria, config, None)
        while not sampler.done:
            sampler.start(logits[sampler.count].clone())
            assert sampler.at(0).token == sampler.input_ids[0, -1]
        texts.append((sampler.input_ids.tolist(), torch.rand(1, device=device).item()))
    assert texts[0] == texts[1]


@pytest.mark.parametrize("name", SETTINGS)
def test_the_same_tokens_and_the_same_random_numbers(sgmm, device, name):
    size, steps = (151936, 40) if device.type == "cuda" else (1021, 4)
    logits = 3 * torch.randn(steps, 3, size, device=device)
    logits[0], logits[1] = logits[2], logits[2] + 0.1 * logits[1]  # so that the penalty and the least length matter
    run_both(sgmm, device, SETTINGS[name], logits)


@pytest.mark.parametrize("settings", [{}, DRAWN | {"top_k": 5}, DRAWN | {"top_k": 3, "temperature": 50.0}], ids=str)
@pytest.mark.parametrize("levels", [3, 200])
def test_ties_with_the_last_of_the_likeliest_stay(sgmm, device, settings, levels):
    run_both(sgmm, device, settings, torch.randint(levels, (4, 3, 1024), device=device).float())


@pytest.mark.gpu
def test_ties_at_the_edge_of_a_nucleus_go_by_their_index(sgmm):
    """As on a GPU, whose sort is stable."""
    logits = torch.randn(50, 8, 151936, device="cuda").bfloat16().float()
    run_both(sgmm, logits.device, SETTINGS["usual"], logits)


def test_generate_uses_the_kernel_unless_a_processor_is_unusual(sgmm, device):
    model, inputs = adapt(base_model(device=device)), batch(3, device=device, padded=True)
    options = {"max_new_tokens": 6, "min_new_tokens": 2, "eos_token_id": list(range(40, VOCAB)), **SETTINGS["usual"]}
    for others, launches in (({}, True), ({"no_repeat_ngram_size": 2}, False), ({"max_time": 1e3}, False)):
        outputs = []
        for strategy in ("off", "auto"):
            torch.manual_seed(0)
            with mock.patch.object(sgmm, "pick_tokens", wraps=sgmm.pick_tokens) as kernel:
                outputs.append(model.generate(**inputs, adafuse_strategy=strategy, **options, **others))
        assert torch.equal(*outputs) and kernel.called == launches
    assert not are_usual(LogitsProcessorList([TopKLogitsWarper(5, filter_value=-9.0)]), [], GenerationConfig())


def test_a_draw_from_nan_is_an_error_that_leaves_the_device_usable(device):
    model, inputs = adapt(base_model(device=device)), batch(device=device)
    with pytest.raises(RuntimeError, match="no token is allowed"):
        model.generate(**inputs, max_new_tokens=2, do_sample=True, suppress_tokens=list(range(VOCAB)))
    assert model.generate(**inputs, max_new_tokens=2).shape == (2, 9)
