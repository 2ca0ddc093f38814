"""`peft-adafuse serve` against `generate` in process and `transformers serve`, on the Llama2-7B shape.

It needs the `serve` extra, and 14 GB in the temporary folder for the base model.
"""

import asyncio
import contextlib
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

import baselines
import harness
import numpy
import openai
from harness import DEVICE, LONG, PROMPT, SHORT, TINY
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CLIENTS = 4 if TINY else 32
CACHE = ("--cb-num-blocks", str(4 * CLIENTS), "--cb-max-batch-tokens", str(CLIENTS * PROMPT // 2))
OURS = ("-m", "peft_adafuse", "serve")
STOCK = ("-m", "transformers.cli.transformers", "serve", "--continuous-batching")


@contextlib.contextmanager
def server(*command: str) -> Iterator[str]:
    """Its address, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ("--host", "127.0.0.1", "--port", str(port), "--device", str(DEVICE), *CACHE)
    with subprocess.Popen([sys.executable, *command, *options]) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            else:
                raise RuntimeError(f"{command} didn't start.")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


async def load(url: str, names: list[str], new: int = LONG) -> tuple[float, list[float]]:
    """One request for each model name, all at once: the seconds that they took, and each first token's."""
    waits = []

    async def client(name: str) -> None:
        prompt, start = " ".join(f"w{random.randrange(5, 500)}" for _ in range(PROMPT)), time.perf_counter()
        options = {"max_tokens": new, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        stream = await api.completions.create(model=name, prompt=prompt, **options)
        chunks = [(time.perf_counter(), chunk) async for chunk in stream]
        waits.append(chunks[0][0] - start)
        if chunks[-1][1].usage.completion_tokens != new:
            raise RuntimeError("An answer ended early.")

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as api:
        start = time.perf_counter()
        await asyncio.gather(*map(client, names))
        return time.perf_counter() - start, waits


def first_token(waits: list[float]) -> dict[str, float]:
    return {f"first token ms, p{share}": 1e3 * float(numpy.percentile(waits, share)) for share in (50, 99)}


def one_client(url: str) -> dict[str, float]:
    """As `harness.ms_per_token` measures it."""
    runs = [[asyncio.run(load(url, ["auto"], new)) for new in (LONG, SHORT)] for _ in range(6)][1:]
    long, short = (statistics.median(seconds for seconds, _ in calls) for calls in zip(*runs, strict=True))
    waits = [wait for calls in runs for _, (wait,) in calls]
    return {"ms/token": 1e3 * (long - short) / (LONG - SHORT), **first_token(waits)}


def many_clients(url: str, names: list[str]) -> dict[str, float]:
    asyncio.run(load(url, names))  # reads the LoRAs, and captures the graphs
    seconds, waits = asyncio.run(load(url, names))
    return {"tokens/s": len(waits) * LONG / seconds, **first_token(waits)}


def save_models(folder: str) -> float:
    """Write a base that never ends an answer, an adapter and a LoRA. Returns the adapter's ms per token in process."""
    base = harness.base_model(eos_token_id=None)
    base.save_pretrained(f"{folder}/base")
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(base.config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(f"{folder}/base")
    with harness.adapted(base, baselines.lora_config(16), fp32=False) as model:
        model.save_pretrained(f"{folder}/lora")
    with harness.adapted(base) as model:
        model.save_pretrained(f"{folder}/adapter")
        return harness.our_ms_per_token(model)


def serving() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        figures: dict[str, Any] = {"generate in process, ms/token": save_models(folder)}
        harness.free_memory()
        base, names = f"{folder}/base", [str(index) for index in range(CLIENTS)]
        with server(*OURS, f"{folder}/adapter", "--base", base) as url:
            figures["one client"] = one_client(url)
            figures["routed"] = many_clients(url, ["auto"] * CLIENTS)
        loras = [f"{name}={folder}/lora" for name in names]
        with server(*OURS, "--base", base, "--lora", *loras, "--max-resident", str(CLIENTS)) as url:
            figures["pooled"] = many_clients(url, names)
        for label, options in (("stock", ()), ("stock, with CUDA graphs", ("--cb-use-cuda-graph",))):
            with server(*STOCK, base, *options) as url:
                figures[label] = many_clients(url, [base] * CLIENTS)
    return figures


if __name__ == "__main__":
    harness.run_sections(__doc__, {"serving": serving}, "serve.json")
