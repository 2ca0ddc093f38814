"""The `vllm serve` command, with a real model, imported LoRAs and OpenAI's client."""

import json

import pytest
import torch
from loras import save_lora
from on_vllm import NEW, generated, hooked, serving
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_adafuse import fit_router, from_loras

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = {"sql": "SELECT name FROM users WHERE age > 30;", "food": "Boil the pasta, and add some basil and cheese."}


def base():
    return hooked(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32))


@pytest.mark.network
def test_a_chat_equals_generate(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    loras = {name: save_lora(tmp_path / name, seed, base(), lora_alpha=3) for seed, name in enumerate(TEXTS)}
    model = from_loras(base(), loras).eval()
    fit_router(model, {name: tokenizer(text, return_tensors="pt") for name, text in TEXTS.items()}, route_by="token")
    model.save_pretrained(tmp_path / "adapter")
    messages = [{"role": "user", "content": "Write a query that lists pasta dishes."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens, logprobs = generated(model, prompt)
    with model.disable_adapter():
        assert generated(model, prompt)[0] != tokens

    extra = json.dumps({"adapter": str(tmp_path / "adapter")})
    with serving(BASE, "--load-format", "adafuse", "--model-loader-extra-config", extra) as client:
        options = {"max_tokens": NEW, "temperature": 0, "logprobs": True, "extra_body": {"return_token_ids": True}}
        (choice,) = client.chat.completions.create(model=BASE, messages=messages, **options).choices
    assert choice.token_ids == tokens
    assert (torch.tensor([step.logprob for step in choice.logprobs.content]) - logprobs).abs().max() < 1e-4
