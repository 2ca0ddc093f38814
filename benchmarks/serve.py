"""`peft-adafuse serve` under sustained load on the Llama2-7B shape, beside `transformers serve` on the bare base.

Clients stream completions back to back. A row counts the tokens that arrive within a few seconds, after a lead-in.
It needs the `serve` extra, and 14 GB in the temporary folder. The section `peer` needs `transformers[serving]`.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import random
import re
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import families
import harness
import numpy
from harness import DEVICE, TINY
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from peft_adafuse import ExpertPool, fit_router

LEAD_IN_SECONDS, SECONDS = 1.0, 3.0
POOLED = [str(index) for index in range(4 if TINY else 32)]
_ITEM = {"name": {"type": "string", "maxLength": 24}, "count": {"type": "integer", "minimum": 0, "maximum": 999}}
_ITEM |= {"kind": {"enum": ["tool", "food", "book"]}}
_OBJECT = {"type": "object", "properties": _ITEM, "required": [*_ITEM], "additionalProperties": False}
SCHEMA = {"type": "array", "items": _OBJECT, "minItems": 16}
"""Too long for any answer to complete, so that every token is masked and every answer has the length asked for."""
_TEXT = re.compile(rb'"text": ?"[^"]')
_FIRST_WORD, _TOPIC_WORDS = 100, 2 if TINY else 64
ROUTED = [str(index) for index in range(8 if TINY else 150)]
"""The LoRAs that a pool's turn router knows."""


@dataclass(frozen=True)
class Load:
    """A row. Each prompt has `shared` tokens that all have, and then `own` random ones.

    With a `router`, a client writes on its expert's topic. It then names that expert, or else the model `auto`.
    """

    clients: int
    shared: int = 0
    own: int = 128
    new: tuple[int, int] = (96, 160)
    fields: Callable[[], dict[str, Any]] = dict
    router: Literal["pinned", "auto"] | None = None


ROWS = {str(clients): Load(clients) for clients in (1, 2, 8, 32, 128)}
ROWS["shared"] = Load(8, shared=2000, own=32, new=(24, 40))
OUR_ROWS = ROWS | {
    "seeded": Load(8, new=(64, 64), fields=lambda: {"temperature": 1, "seed": random.randrange(2**31)}),
    "schema": Load(32, fields=lambda: {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
}


@dataclass
class Answer:
    """When a request was sent, and when how many of its tokens arrived. `missing` ones never did."""

    sent: float
    missing: int = 0
    arrivals: list[tuple[float, int]] = field(default_factory=list)


def words(count: int, draw: Any = random, topic: str | None = None) -> list[str]:
    """One token each. The topic of each numbered expert has words of its own."""
    first = _FIRST_WORD + _TOPIC_WORDS * int(topic or 0)
    return [
        f"w{index}" for index in draw.choices(range(first, 500 if topic is None else first + _TOPIC_WORDS), k=count)
    ]


def examples(names: list[str]) -> dict[Any, list[str]]:
    return {name: [" ".join(words(48, topic=name)) for _ in range(8)] for name in names}


async def stream(connection: tuple[Any, Any], body: dict[str, Any], answers: list[Answer]) -> None:
    """Plain sockets: a client library would cost more for each token than the server does. A chunk is one token."""
    (reader, writer), data = connection, json.dumps({"stream": True, "temperature": 0, **body}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    answers.append(answer := Answer(time.perf_counter()))
    writer.write(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(data), data))
    if b" 200 " not in (status := await reader.readuntil(b"\r\n\r\n")):
        raise RuntimeError(f"The server answered {status + await reader.read(1000)!r}.")
    while size := int(await reader.readline(), 16):
        if tokens := len(_TEXT.findall(await reader.readexactly(size + 2))):
            answer.arrivals.append((time.perf_counter(), tokens))
    await reader.readline()
    answer.missing = body["max_tokens"] - sum(tokens for _, tokens in answer.arrivals)


async def sustain(port: int, load: Load, names: list[str], slowness: float) -> dict[str, float]:
    shared, answers = words(load.shared), []

    async def ask(name: str, lengths: Any) -> None:
        connection = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(connection[1]):
            for new in lengths:
                prompt = " ".join(shared + words(load.own, topic=load.router and name))
                body = {"model": "auto" if load.router == "auto" else name, "prompt": prompt, "max_tokens": new}
                await stream(connection, body | load.fields(), answers)

    def lengths(client: int) -> Any:
        """The first answers end at evenly spread times, as they would after a long while."""
        yield max(sum(load.new) // 2 * (client + 1) // load.clients, 1)
        while True:
            yield random.randint(*load.new)

    await asyncio.gather(*(ask(name, [2]) for name in names))  # reads the LoRAs, the shared prefix and the schema
    start = time.perf_counter() + LEAD_IN_SECONDS * slowness
    end = start + SECONDS * slowness
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(end - time.perf_counter()), asyncio.TaskGroup() as clients:
            for client, name in zip(range(load.clients), itertools.cycle(names)):
                clients.create_task(ask(name, lengths(client)))
    return summarize(answers, start, end)


async def chat(port: int) -> dict[str, Any]:
    """Milliseconds to the first token of each turn. The first has 8,000 tokens, and each later one 150 more."""
    text, answers = words(600 if TINY else 8000), list[Answer]()
    connection = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(connection[1]):
        for _ in range(9):
            await stream(connection, {"model": "auto", "prompt": " ".join(text), "max_tokens": 2}, answers)
            text += words(150)
    first, *later = (1e3 * (answer.arrivals[0][0] - answer.sent) for answer in answers)
    return {"first turn": first, "later turns": later, "median": statistics.median(later)}


def summarize(answers: list[Answer], start: float, end: float) -> dict[str, float]:
    arrivals = [[(at, tokens) for at, tokens in answer.arrivals if start <= at < end] for answer in answers]
    figures = {"tokens/s": sum(tokens for part in arrivals for _, tokens in part) / (end - start)}
    figures["tokens missing"] = sum(answer.missing for answer in answers)
    paces = [(part[-1][0] - part[0][0]) / sum(tokens for _, tokens in part[1:]) for part in arrivals if len(part) > 1]
    waits = [answer.arrivals[0][0] - answer.sent for answer in answers if answer.sent >= start and answer.arrivals]
    if paces and waits:
        figures |= {"ms/token": 1e3 * statistics.median(paces), "first tokens": len(waits)}
        figures |= {f"first token ms, p{share}": 1e3 * float(numpy.percentile(waits, share)) for share in (50, 99)}
    return figures


def word_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """It has words, and letters to write JSON."""
    letters = [*string.digits, *string.ascii_letters, *string.punctuation]
    tokens = [*letters, *(f"w{index}" for index in range(len(letters), size - 1)), "</s>"]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def save_models(folder: str, by_turn: bool, shape: str = "Llama2-7B") -> None:
    """A base that never ends an answer, a LoRA and an adapter. `by_turn` adds a fitted one, and a pool's router."""
    base = families.build(shape, eos_token_id=None)
    base.get_output_embeddings().weight.data[-1] = 0  # the end token, which has no text, is never the likeliest
    base.save_pretrained(f"{folder}/base")
    (tokenizer := word_tokenizer(base.config.vocab_size)).save_pretrained(f"{folder}/base")
    lora = LoraConfig(r=16, target_modules=harness.LINEARS, init_lora_weights=False, task_type="CAUSAL_LM")
    with harness.adapted(base, lora, fp32=False) as model:
        model.save_pretrained(f"{folder}/lora")
    with harness.adapted(base) as model:
        model.save_pretrained(f"{folder}/adapter")
        if not by_turn:
            return
        fit_router(model, examples(ROUTED[:8]), tokenizer=tokenizer)
        model.save_pretrained(f"{folder}/fitted")
    pool = ExpertPool(base, dict.fromkeys(ROUTED, f"{folder}/lora"), max_resident=1, max_rank=1)
    fit_router(pool, examples(ROUTED), tokenizer=tokenizer)
    pool.save_router(f"{folder}/router")


class Servers:
    """Starts servers when a row first needs one, on one saved base.

    Ours start side by side, which halves the wait. So each gets a fixed cache, with room for its largest row.
    """

    def __init__(self, folder: str, side_by_side: list[str], by_turn: bool, shape: str = "Llama2-7B") -> None:
        self._by_turn, self._shape = by_turn, shape
        self._folder, self._side_by_side, self.base = folder, side_by_side, f"{folder}/base"
        self._running: dict[str, tuple[subprocess.Popen[bytes], int]] = {}
        ours, loras = ["-m", "peft_adafuse", "serve", "--base", self.base], [f"{n}={folder}/lora" for n in POOLED]
        stock = ["-m", "transformers.cli.transformers", "serve", self.base, "--continuous-batching"]
        self._commands = {
            "routed": [*ours, f"{folder}/adapter", "--cb-num-blocks", "160"],
            "repeatable": [*ours, f"{folder}/adapter", "--cb-num-blocks", "160", "--repeatable"],
            "hybrid": [*ours, f"{folder}/adapter", "--cb-num-blocks", "64"],
            "pooled": [*ours, "--lora", *loras, "--max-resident", str(len(loras)), "--cb-num-blocks", "48"],
            "mixture by turn": [*ours, f"{folder}/fitted", "--cb-num-blocks", "48"],
            "pool by turn": [
                *[*ours, "--lora", *(f"{name}={folder}/lora" for name in ROUTED), "--router", f"{folder}/router"],
                *["--max-resident", str(len(loras)), "--cb-num-blocks", "48"],
            ],
            "peer": [
                *stock,
                *(["--cb-num-blocks", "256", "--cb-max-batch-tokens", "256"] if TINY else ["--cb-use-cuda-graph"]),
            ],
        }

    def measure(self, server: str, load: Load, names: list[str], slowness: float = 1) -> dict[str, float]:
        return asyncio.run(sustain(self.port_of(server), load, names, slowness))

    def port_of(self, server: str) -> int:
        if server not in self._running:
            self._start(self._side_by_side if server in self._side_by_side else [server])
        return self._running[server][1]

    def by_turn(self, server: str, names: list[str]) -> dict[str, Any]:
        """32 clients, pinned and on `auto` in turn, twice. The metrics show that the same experts answered."""
        runs = [(way, self.measure(server, Load(32, router=way), names)) for way in ("pinned", "auto") * 2]
        figures = {f"{way} {index // 2 + 1}": own for index, (way, own) in enumerate(runs)}
        with urllib.request.urlopen(f"http://127.0.0.1:{self._running[server][1]}/metrics") as metrics:
            text = metrics.read().decode()
        used, bare = (
            re.findall(r'expert_tokens_total{expert="(\d+)"', text),
            re.search(r"\n\w+abstentions_total (.*)", text),
        )
        return figures | {"the same experts": sorted(used) == sorted(names), "abstentions": bare and float(bare[1])}

    def close(self) -> None:
        for process, _ in self._running.values():
            process.terminate()
        while self._running:
            self._running.popitem()[1][0].wait()

    def _start(self, servers: list[str]) -> None:
        self.close()
        began = time.perf_counter()
        if not os.path.isdir(self.base):
            save_models(self._folder, self._by_turn, self._shape)
            harness.free_memory()
            print(f"The models were saved after {time.perf_counter() - began:.0f} s.", flush=True)
        for server in servers:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            options = ["--host", "127.0.0.1", "--port", str(port), "--device", str(DEVICE)]
            with open(f"{self._folder}/{server}.log", "wb") as log:
                command = [sys.executable, *self._commands[server], *options]
                self._running[server] = subprocess.Popen(command, stdout=log, stderr=log), port
        for server, (process, port) in self._running.items():
            while process.poll() is None and not _is_healthy(port):
                time.sleep(0.1)
            log = Path(self._folder, f"{server}.log").read_text()
            print(f"{server}, after {time.perf_counter() - began:.0f} s: {log[-1500:]}", flush=True)
            if process.poll() is not None:
                raise RuntimeError(f"The server {server!r} didn't start.")


def _is_healthy(port: int) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False


def hybrid() -> dict[str, Any]:
    """A long chat on the Qwen3.5-9B shape."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Servers(folder, [], False, "Qwen3.5-9B")) as servers,
    ):
        return asyncio.run(chat(servers.port_of("hybrid")))


def main() -> None:
    asked = {*sys.argv} & {*OUR_ROWS, "pooled", "repeatable", "turns", "hybrid", "peer"} or {*OUR_ROWS, "pooled"}
    ours = ["routed"] * bool(asked & {*OUR_ROWS, "repeatable"}) + sorted(asked & {"pooled", "repeatable"})
    ours = ours or ["mixture by turn", "pool by turn"]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Servers(folder, ours, "turns" in asked)) as servers,
    ):
        sections: dict[str, Callable[[], dict[str, Any]]] = {
            name: functools.partial(servers.measure, "routed", load, ["auto"]) for name, load in OUR_ROWS.items()
        }
        sections["pooled"] = lambda: servers.measure("pooled", Load(32), POOLED)
        sections["repeatable"] = lambda: {
            str(clients): {way: servers.measure(way, Load(clients), ["auto"]) for way in ("routed", "repeatable")}
            for clients in (32, 128)
        }
        sections["hybrid"] = hybrid
        sections["turns"] = lambda: {
            "mixture": servers.by_turn("mixture by turn", ROUTED[:8]),
            "pool": servers.by_turn("pool by turn", POOLED),
        }
        sections["peer"] = lambda: {
            name: servers.measure("peer", load, [servers.base], slowness=2) for name, load in ROWS.items()
        }
        harness.run_sections(__doc__, sections, "serve.json")


if __name__ == "__main__":
    main()
