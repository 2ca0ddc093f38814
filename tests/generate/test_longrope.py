"""Past its original length, Phi-3 gives the logits of a pass over the whole text, which needs no cache."""

import pickle

import pytest
import torch
from paths import cache_of, generate, logits_of, ran
from published import save_published
from tiny import adapt, batch, distance
from transformers import AutoModelForCausalLM, GenerationConfig

from peft_adafuse._compat.generation import CACHE

LIMIT, PINNED = 12, {"experts": "1"}


@pytest.fixture
def phi3(tmp_path):
    def load(device="cpu", dtype=torch.float32, **settings):
        folder = save_published("phi3", tmp_path, original_max_position_embeddings=LIMIT, **settings)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
        for parameter in model.parameters():  # on a CPU they lie in the mapped file, at any address
            parameter.data = parameter.data.clone()
        return adapt(model)

    return load


@torch.no_grad()
def without_a_cache(model, text, new):
    """The logits that each of the last `new` tokens was chosen from."""
    ends = range(text.shape[1] - new, text.shape[1])
    return torch.stack([model(input_ids=text[:, :end], use_cache=False, **PINNED).logits[:, -1] for end in ends], 1)


@pytest.mark.parametrize("strategy", ["auto", "off", "merge"])
@pytest.mark.parametrize("settings", [{}, {"rope_scaling": None}], ids=["longrope", "plain rope"])
def test_each_loop(phi3, strategy, settings):
    output = generate(model := phi3(**settings), batch(2, 9), 7, adafuse_strategy=strategy, **PINNED)
    assert distance(logits_of(output), without_a_cache(model, output.sequences, 7)) < 1e-5


@pytest.mark.parametrize(("length", "padding"), [(9, 0), (12, 0), (14, 0), (9, 2), (9, 5)])
def test_the_fused_step_counts_positions_and_not_padding(phi3, device, length, padding):
    model = phi3(device, torch.bfloat16)
    inputs = {name: torch.nn.functional.pad(part, (padding, 0)) for name, part in batch(2, length, device).items()}
    output = generate(model, inputs, 7, **PINNED)
    assert ran(model) == ("gather", True, True, True)
    assert distance(logits_of(output), without_a_cache(model.float(), output.sequences[:, padding:], 7)) < 0.03


@pytest.mark.parametrize("strategy", ["auto", "off"])
def test_a_prompt_of_embeddings(phi3, strategy):
    model, prompt = phi3(), batch(2, 9)["input_ids"]
    inputs = {"inputs_embeds": model.get_input_embeddings()(prompt)}
    output = generate(model, inputs, 7, adafuse_strategy=strategy, **PINNED)
    assert distance(logits_of(output), without_a_cache(model, torch.cat([prompt, output.sequences], 1), 7)) < 1e-5


def test_a_second_turn_that_crosses_the_length(phi3):
    first = generate(model := phi3(), batch(2, 5), 3, **PINNED)
    text = torch.cat([first.sequences, batch(2, 6)["input_ids"]], 1)
    inputs = {"input_ids": text, "attention_mask": torch.ones_like(text), CACHE: cache_of(first)}
    with pytest.raises(ValueError, match="Pass all of it"):
        generate(model, inputs | {"input_ids": text[:, 7:]}, 3, **PINNED)
    output = generate(model, inputs, 3, **PINNED)
    assert distance(logits_of(output), without_a_cache(model, output.sequences, 3)) < 1e-5


def test_beams_and_copies(phi3):
    model, inputs = pickle.loads(pickle.dumps(phi3())), batch(1, 9)
    beams = [model.generate(**inputs, max_new_tokens=8, num_beams=2, use_cache=use, **PINNED) for use in (True, False)]
    assert torch.equal(*beams)
    assert "prepare_inputs_for_generation" not in vars(model.unload())


def test_batches(phi3):
    model, inputs = phi3(), batch(1, 9)
    config = GenerationConfig(max_new_tokens=8, eos_token_id=-1)
    (result,) = model.generate_batch(inputs["input_ids"].tolist(), config, **PINNED).values()
    text = torch.tensor([result.prompt_ids + result.generated_tokens])
    assert without_a_cache(model, text, 8).argmax(-1)[0].tolist() == result.generated_tokens
