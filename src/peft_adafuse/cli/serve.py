"""`peft-adafuse serve`: its options."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config import DEFAULT_SLOT_RANK, MAX_EXPERTS, MAX_RANK
from ..schedule.request import Limits
from ..server.origins import read_origin
from ..server.settings import AUTO, BASE, Settings
from .options import ADAPTER_HELP, BASE_HELP, add_model_options, add_named, read_loading, read_named

SUMMARY = "serve an adapter, or a pool of LoRAs, behind an OpenAI-compatible endpoint"
DEFAULT_SLOTS = 8
BLOCK = 256
"""Tokens in one of `--cb-num-blocks`, as in `transformers serve`."""


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    settings = read_settings(options, parser)
    try:
        from ..server.app import serve
    except ImportError as error:
        sys.exit(f'peft-adafuse serve needs its extra. In the clone, run: pip install ".[serve]" ({error})')
    serve(settings)


def add_options(parser: argparse.ArgumentParser) -> None:
    switch, count = argparse.BooleanOptionalAction, _between(1, sys.maxsize)
    add = parser.add_argument_group("what to serve").add_argument
    add("adapter", nargs="?", metavar="ADAPTER", help=ADAPTER_HELP)
    add("--base", help=BASE_HELP)
    add_named(add, "--lora", "SOURCE", "LoRAs for a pool")
    add("--router", metavar="FOLDER", help="gives a pool the model `auto`; from `peft-adafuse fit`, or a mixture")
    add("--lora-root", type=Path, metavar="DIR", help="let requests load LoRAs from under this folder, and remove any")
    add(
        "--max-resident",
        type=_between(1, MAX_EXPERTS),
        help=f"the pool's slots ({DEFAULT_SLOTS}, or fewer if fewer LoRAs can come)",
    )
    add("--max-rank", type=_between(1, MAX_RANK), help=f"the largest rank that a slot holds ({DEFAULT_SLOT_RANK})")

    add = parser.add_argument_group("HTTP", "Set ADAFUSE_API_KEY to require a bearer token.").add_argument
    add("--host", default="127.0.0.1", help="(%(default)s)")
    add("--port", type=_between(0, 65535), default=8000, help="0 takes a free one (%(default)s)")
    add("--allow-origin", action="append", metavar="ORIGIN", help="let this site's pages call the server; repeatable")
    add("--max-body-bytes", type=count, default=1 << 20, help="(%(default)s)")
    add("--max-requests", type=count, default=256, help="running and waiting together (%(default)s)")
    add("--max-model-len", type=count, help="tokens of a request, prompt and answer (the model's context)")

    add_model_options(parser)

    add = parser.add_argument_group("batching").add_argument
    add("--continuous-batching", action=switch, help="off, requests wait their turn and answers are repeatable (on)")
    add("--cb-block-size", type=count, help="tokens in a page of the cache (16)")
    add("--cb-num-blocks", type=count, help=f"the cache's size, in blocks of --cb-block-size or else {BLOCK} tokens")
    add("--cb-max-batch-tokens", type=count, help=f"tokens in a step ({Limits.step_tokens})")
    add("--cb-max-memory-percent", type=_between(0, 1, float), help="the cache's share of free memory, from 0 to 1")
    add("--cb-use-cuda-graph", action=switch, help="replay steps from CUDA graphs (on)")
    add("--speculate", action="store_true", help="check guessed tokens while few requests run")
    add("--repeatable", action="store_true", help="give a greedy or seeded request the same bits in any batch")


def _between(least: float, most: float, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be {f'at least {least}' if value < least else f'at most {most}'}")
        return value

    return number


def read_settings(options: argparse.Namespace, parser: argparse.ArgumentParser) -> Settings:
    loras = read_named(parser, "--lora", "SOURCE", options.lora)
    for name in sorted(loras.keys() & {AUTO, BASE}):
        parser.error(f"--lora: the name {name!r} is taken")
    root, given = options.lora_root, vars(options)
    pooled = bool(loras) or root is not None
    if (options.adapter is None) != pooled or (pooled and options.base is None):
        parser.error("give either ADAPTER, or --base with --lora or --lora-root")
    if not pooled and (options.max_resident or options.max_rank or options.router):
        parser.error("--router, --max-resident and --max-rank go with --lora")
    if root is not None and not root.is_dir():
        parser.error(f"--lora-root: {root} isn't a folder")
    try:
        origins = tuple(map(read_origin, options.allow_origin or ()))
    except ValueError as error:
        parser.error(f"--allow-origin: {error}")
    return Settings(
        origins=origins,
        loras=loras,
        lora_root=root and root.resolve(),
        max_resident=options.max_resident or (DEFAULT_SLOTS if root else min(len(loras), DEFAULT_SLOTS)),
        max_rank=options.max_rank or DEFAULT_SLOT_RANK,
        loading=read_loading(options),
        limits=_limits(options),
        **{
            name: given[name]
            for name in ("adapter", "base", "router", "host", "port", "max_body_bytes", "max_requests")
        },
    )


def _limits(options: argparse.Namespace) -> Limits:
    pages = options.cb_num_blocks
    if pages is not None and options.cb_block_size is None:
        pages *= BLOCK // Limits.page_size
    given = {
        "page_size": options.cb_block_size,
        "pages": pages,
        "memory_share": options.cb_max_memory_percent,
        "context": options.max_model_len,
        "step_tokens": options.cb_max_batch_tokens,
        "graphs": options.cb_use_cuda_graph,
        "speculates": options.speculate,
        "repeatable": options.repeatable,
    }
    if options.continuous_batching is False:
        given |= {"running": 1, "reuses_prefixes": False}
    return Limits(**{name: value for name, value in given.items() if value is not None})
