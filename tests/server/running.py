"""Starts the real command on the loopback interface."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

import openai
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families
from tiny import VOCAB, base_model, word_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ 'w4' if m.role == 'user' else 'w5' }} {{ m.content }} {% endfor %}{{ cue or 'w5' }}"
)
CONTEXT = 4096
SMALL_CACHE = ("--cb-block-size", "32", "--cb-num-blocks", "256", "--cb-max-batch-tokens", "64")
BOOLEAN = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}


def tiny_base(**overrides):
    return base_model(max_position_embeddings=CONTEXT, vocab_size=VOCAB + 2, **overrides)


@functools.cache
def tokenizer():
    """The tests' words, and two with which to write JSON."""
    words = word_tokenizer()
    words.add_tokens(["true", "false"])
    words.chat_template = TEMPLATE
    return words


def save_base(folder, **overrides):
    tiny_base(**overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def alone(model, prompt, new, **options):
    """The words that `generate` adds."""
    ids = torch.tensor([tokenizer().encode(prompt)])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)
    return tokenizer().decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    """A running server, and ways to ask it."""

    def __init__(self, process, log, key):
        self.process, self._log, self._key = process, log, key
        wait_until(lambda: "Listening on" in self.log or process.poll() is not None, 300)
        assert process.poll() is None, self.log
        self.port = int(self.log.partition("Listening on")[2].split()[0].rpartition(":")[2])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=120)
        self.family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]

    @property
    def log(self):
        return self._log.read_text()

    def ask(self, prompt, new, model, *, chat=False, stream=False, **options):
        """The answer's text, without the space that parts a completion from its prompt.

        A chat's prompt is `f"w4 {prompt} w5"`.
        """
        options |= {"model": model, "max_tokens": new, "stream": stream}
        if chat:
            answer = self.client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)
            parts = [chunk.choices[0].delta for chunk in answer] if stream else [answer.choices[0].message]
            return "".join(part.content or "" for part in parts)
        answer = self.client.completions.create(prompt=prompt, **options)
        text = "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))
        assert text[:1] in ("", " ")
        return text[1:]

    def post(self, body, path="/v1/completions", key=None):
        """The status, and the response's text or its error's message. Without a body it is a GET."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self._key if key is None else key}"}
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)["error"]["message"]

    def metrics(self):
        """Each sample by its name without the prefix, followed by its labels' values."""
        families = text_string_to_metric_families(self.post(None, "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return Counter({" ".join([s.name.removeprefix("adafuse_"), *s.labels.values()]): s.value for s in samples})

    def wait_until_idle(self):
        def is_idle():
            now = self.metrics()
            return now["requests_running"] == now["requests_waiting"] == now["cache_pages_used"] == 0

        wait_until(is_idle)

    def endless(self, model, **options):
        """A stream that has begun, and will go on for seconds."""
        return self.client.completions.create(model=model, prompt="w9", max_tokens=CONTEXT - 1, stream=True, **options)

    def ended(self):
        """The exit status, once no process is left."""
        status = self.process.wait(120)
        for member in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_until(lambda member=member: member.status() == psutil.STATUS_ZOMBIE, 20)
        return status


@contextlib.contextmanager
def serving(*arguments, key=None, environment=None):
    variables = {name: value for name, value in os.environ.items() if name != "ADAFUSE_API_KEY"}
    variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", **(environment or {})}
    command = [sys.executable, "-m", "peft_adafuse", "serve", *map(str, arguments), "--port", "0", "--device", "cpu"]
    with tempfile.NamedTemporaryFile() as log:
        variables |= {"ADAFUSE_API_KEY": key} if key else {}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)
        try:
            yield Server(process, Path(log.name), key)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
