"""Starts the real vLLM on the CPU, and compares it with `generate`. Only .ci/vllm has the environment for that."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from unittest import mock

import pytest
import torch
from tiny import VOCAB, adapt, base_model

if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
    pytest.skip("run .ci/vllm", allow_module_level=True)

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

registry._run_in_subprocess = lambda inspect: inspect()  # a new process for each family takes many seconds

NEW = 8
_TOKENS = torch.randint(3, VOCAB, (120,), generator=torch.Generator().manual_seed(5)).tolist()
PROMPTS = [_TOKENS[:75], _TOKENS[80:81], _TOKENS[90:120], _TOKENS[:66] + _TOKENS[100:105]]
"""The first is longer than a step, and the last shares two pages with it."""


def hooked(base):
    """Once vLLM has run a class of Transformers in this process, it makes new instances skip the hooks that route."""
    vars(base.base_model).pop("do_not_compile", None)
    return base


def save_base(folder, family="llama", **sizes):
    """vLLM's attention on the CPU takes no head of fewer than 32 features."""
    base = hooked(base_model(family, **{"head_dim": 32, **sizes}))
    for name, parameter in base.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    base.save_pretrained(folder / "base")
    return base


def save_routed(folder, family="llama", sizes=None, **config):
    model = adapt(save_base(folder, family, **sizes or {}), **config)
    model.save_pretrained(folder / "adapter")
    return model


def arguments(folder, adapter="adapter", experts=None, **options):
    settings = {
        "model": str(folder / "base"),
        **{"dtype": "float32", "enforce_eager": True, "worker_cls": "stand_in_worker.Worker"},
        **{"max_model_len": 128, "max_num_batched_tokens": 68, "max_num_seqs": 4, "block_size": 32},
        **{"kv_cache_memory_bytes": 1 << 21, "kernel_config": {"enable_jit_warmup": False}},
        **{"skip_tokenizer_init": True, "enable_prefix_caching": True},
    }
    if adapter is not None:
        extra = {"adapter": str(folder / adapter)} | ({} if experts is None else {"experts": experts})
        settings |= {"load_format": "adafuse", "model_loader_extra_config": extra}
    return settings | options


@contextlib.contextmanager
def started(*source, **options):
    with contextlib.ExitStack() as exits:
        exits.enter_context(mock.patch.dict(os.environ))  # vLLM sets variables, and replaces this function
        exits.enter_context(mock.patch.object(torch, "set_num_threads", torch.set_num_threads))
        exits.enter_context(mock.patch("gc.collect", return_value=0))  # half of the time of a start
        exits.callback(torch._dynamo.reset)
        exits.callback(cleanup_dist_env_and_memory)
        llm = LLM(**arguments(*source, **options))
        exits.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


@contextlib.contextmanager
def serving(base, *options, env=None):
    """A client of the real `vllm serve`, on the loopback interface."""
    from openai import APIConnectionError, OpenAI

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["vllm", "serve", str(base), *options]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 128".split()
    command += ["--worker-cls", "stand_in_worker.Worker", "--kv-cache-memory-bytes", str(1 << 26)]
    command += ["--kernel-config", json.dumps({"enable_jit_warmup": False}), "--max-num-seqs", "2"]
    server = subprocess.Popen(command, start_new_session=True, env=env)
    client, deadline = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key"), time.monotonic() + 600
    try:
        while True:
            with contextlib.suppress(APIConnectionError):
                client.models.list()
                break
            assert server.poll() is None and time.monotonic() < deadline
        yield client
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def complete(llm, prompts=PROMPTS, **options):
    greedy = SamplingParams(temperature=0, max_tokens=NEW, logprobs=0)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False, **options)


def answer(result):
    (output,) = result.outputs
    chosen = [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]
    return list(output.token_ids), torch.tensor(chosen)


def generated(model, prompt, new=NEW, **options):
    """The greedy tokens of `generate`, and their log-probabilities."""
    ids = torch.tensor([prompt])
    options |= {"max_new_tokens": new, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1).amax(-1)


def check(results, model, **options):
    """vLLM's results are those of `model`, and not those of its bare base."""
    changed = []
    for result in results:
        (tokens, logprobs), prompt = answer(result), result.prompt_token_ids
        expected = generated(model, prompt, **options)
        assert tokens == expected[0]
        assert (logprobs - expected[1]).abs().max() < 1e-4
        with model.disable_adapter():
            bare = generated(model, prompt)
        assert (logprobs - bare[1]).abs().max() > 1e-2
        changed.append(tokens != bare[0])
    assert any(changed)


def median_error(results, model):
    """Of the log-probabilities. Rounding may flip a close route or token, so `model` reads vLLM's tokens."""
    errors = []
    for result in results:
        tokens, logprobs = answer(result)
        logits = model(input_ids=torch.tensor([result.prompt_token_ids + tokens[:-1]])).logits[0, -len(tokens) :]
        errors.append(logits.log_softmax(-1)[range(len(tokens)), tokens] - logprobs)
    return torch.cat(errors).abs().median()
