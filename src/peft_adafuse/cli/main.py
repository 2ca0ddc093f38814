"""The `peft-adafuse` command."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from ..config import DEFAULT_SLOT_RANK, MAX_EXPERTS, MAX_RANK
from ..server.settings import Settings
from .environment import describe

DEFAULT_SLOTS = 8


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="peft-adafuse", description="A mixture of LoRA experts for PEFT.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("env", help="print what a bug report needs")
    summary = "serve an adapter, or a pool of LoRAs, behind an OpenAI-compatible endpoint"
    serve_parser = commands.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    _add_serve_options(serve_parser)
    options = parser.parse_args(arguments)
    if options.command == "env":
        print(describe())
    else:
        _serve(_settings(options, serve_parser))


def _serve(settings: Settings) -> None:
    try:
        from ..server.app import serve
    except ImportError as error:
        sys.exit(f'peft-adafuse serve needs its extra: pip install "peft-adafuse[serve]" ({error})')
    try:
        serve(settings)
    except (ValueError, OSError) as error:
        sys.exit(f"peft-adafuse serve: {error}")


def _add_serve_options(parser: argparse.ArgumentParser) -> None:
    switch, count = argparse.BooleanOptionalAction, _between(1, sys.maxsize)
    add = parser.add_argument_group("what to serve").add_argument
    add(
        "adapter", nargs="?", metavar="ADAPTER", help="an AdaFuse adapter: a folder, or org/repo[/subfolder][@revision]"
    )
    add("--base", help="the base model, a folder or org/repo[@revision]; by default the one that the adapter names")
    add("--lora", nargs="+", action="extend", default=[], metavar="NAME=SOURCE", help="LoRAs for a pool; repeatable")
    add("--max-resident", type=_between(1, MAX_EXPERTS), help=f"the pool's slots (one a LoRA, up to {DEFAULT_SLOTS})")
    add("--max-rank", type=_between(1, MAX_RANK), help=f"the largest rank that a slot holds ({DEFAULT_SLOT_RANK})")

    add = parser.add_argument_group("HTTP", "Set ADAFUSE_API_KEY to require a bearer token.").add_argument
    add("--host", default="127.0.0.1", help="(%(default)s)")
    add("--port", type=_between(0, 65535), default=8000, help="0 takes a free one (%(default)s)")
    add("--max-body-bytes", type=count, default=1 << 20, help="(%(default)s)")
    add("--max-requests", type=count, default=256, help="running and waiting together (%(default)s)")
    add("--max-model-len", type=count, help="tokens of a request, prompt and answer (the model's context)")

    add = parser.add_argument_group("the model, as in `transformers serve`").add_argument
    add("--device", default="auto", help="such as cpu or cuda:0 (%(default)s)")
    add("--dtype", default="auto", help="such as bfloat16 or float32 (that of the weights)")
    add("--attn-implementation", help="such as sdpa (a batch switches to flash attention if it can)")
    add("--quantization", choices=("bnb-4bit", "bnb-8bit"), help="of the base model")
    add("--trust-remote-code", action="store_true", help="run the code in the base model's repository")
    add("--continuous-batching", action=switch, help="off, answers are repeatable (on where the model allows it)")
    add("--cb-block-size", dest="cb_page_size", type=count, help="tokens in a block of the batch's cache")
    add("--cb-num-blocks", type=count, help="blocks in the batch's cache")
    add("--cb-max-batch-tokens", type=count, help="tokens in a step")
    add("--cb-max-memory-percent", type=_between(0, 1, float), help="the cache's share of free memory, from 0 to 1")
    add("--cb-use-cuda-graph", action=switch, help="the kernels need it (on with CUDA)")


def _between(least: float, most: float, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be {f'at least {least}' if value < least else f'at most {most}'}")
        return value

    return number


def _settings(options: argparse.Namespace, parser: argparse.ArgumentParser) -> Settings:
    loras: dict[str, str] = {}
    for entry in options.lora:
        name, _, source = entry.partition("=")
        if not name or not source:
            parser.error(f"--lora takes NAME=SOURCE; got {entry!r}")
        if name in ("auto", "base", *loras):
            parser.error(f"--lora: the name {name!r} is taken")
        loras[name] = source
    if (options.adapter is None) != bool(loras) or (loras and options.base is None):
        parser.error("give either ADAPTER, or --base with --lora")
    if not loras and (options.max_resident or options.max_rank):
        parser.error("--max-resident and --max-rank go with --lora")
    given = vars(options)
    batching = {name[3:]: value for name, value in given.items() if name.startswith("cb_") and value is not None}
    if batching and options.continuous_batching is False:
        parser.error("the --cb options need continuous batching")
    loading = ("device", "dtype", "attn_implementation", "quantization", "trust_remote_code")
    same = ("adapter", "base", "continuous_batching", "host", "port", "max_model_len", "max_body_bytes", "max_requests")
    return Settings(
        loras=loras,
        max_resident=options.max_resident or min(len(loras), DEFAULT_SLOTS),
        max_rank=options.max_rank or DEFAULT_SLOT_RANK,
        loading={name: given[name] for name in loading},
        batching=batching,
        **{name: given[name] for name in same},
    )
