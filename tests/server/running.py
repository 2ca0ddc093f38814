"""Starts the real command on the loopback interface."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil
import torch
from tiny import base_model, word_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ 'w4' if m.role == 'user' else 'w5' }} {{ m.content }} {% endfor %}{{ cue or 'w5' }}"
)
CONTEXT = 4096
SMALL_CACHE = ("--cb-block-size", "32", "--cb-num-blocks", "256", "--cb-max-batch-tokens", "64")


def tiny_base(**overrides):
    return base_model(max_position_embeddings=CONTEXT, **overrides)


def save_base(folder, **overrides):
    tiny_base(**overrides).save_pretrained(folder)
    tokenizer = word_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def alone(model, prompt, new, **options):
    """The words that `generate` adds."""
    ids = torch.tensor([word_tokenizer().encode(prompt)])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)
    return word_tokenizer().decode(output[0, ids.shape[1] :], skip_special_tokens=True)


class Server:
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        deadline = time.monotonic() + 300
        while "Listening on" not in self.log:
            assert process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.1)
        self.port = int(self.log.partition("Listening on")[2].split()[0].rpartition(":")[2])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=120)
        self.family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]

    @property
    def log(self):
        return self._log.read_text()

    def ask(self, prompt, new, model, *, chat=False, stream=False, **options):
        """The answer's text. A chat's prompt is `f"w4 {prompt} w5"`."""
        options |= {"model": model, "max_tokens": new, "stream": stream}
        if chat:
            answer = self.client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)
            parts = [chunk.choices[0].delta for chunk in answer] if stream else [answer.choices[0].message]
            return "".join(part.content or "" for part in parts)
        answer = self.client.completions.create(prompt=prompt, **options)
        return "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))

    def endless(self, model, **options):
        """A stream that has begun, and will go on for seconds."""
        return self.client.completions.create(model=model, prompt="w9", max_tokens=CONTEXT - 1, stream=True, **options)

    def ended(self):
        """The exit status, once no process is left."""
        status, deadline = self.process.wait(120), time.monotonic() + 20
        for member in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                while member.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline, member.cmdline()
                    time.sleep(0.1)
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
