"""The `vllm serve` command, with a real model, imported LoRAs and OpenAI's client."""

import json
import os
import signal
import socket
import subprocess
import time

import pytest
import torch
from loras import save_lora
from on_vllm import NEW, generated, hooked
from openai import APIConnectionError, OpenAI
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

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["vllm", "serve", BASE, "--load-format", "adafuse"]
    command += ["--model-loader-extra-config", json.dumps({"adapter": str(tmp_path / "adapter")})]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 128".split()
    command += ["--worker-cls", "stand_in_worker.Worker", "--kv-cache-memory-bytes", str(1 << 26)]
    command += ["--kernel-config", json.dumps({"enable_jit_warmup": False}), "--max-num-seqs", "2"]
    server = subprocess.Popen(command, start_new_session=True)
    client, deadline = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"), time.monotonic() + 600
    try:
        while True:
            try:
                client.models.list()
                break
            except APIConnectionError:
                assert server.poll() is None and time.monotonic() < deadline
        options = {"max_tokens": NEW, "temperature": 0, "logprobs": True, "extra_body": {"return_token_ids": True}}
        (choice,) = client.chat.completions.create(model=BASE, messages=messages, **options).choices
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
    assert choice.token_ids == tokens
    assert (torch.tensor([step.logprob for step in choice.logprobs.content]) - logprobs).abs().max() < 1e-4
