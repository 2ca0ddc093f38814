"""`peft-adafuse evaluate`: prints a mixture's losses and routing on files of examples."""

import argparse

from ..experts.evaluation import evaluate_experts
from ..loading import Sources
from .data import read_examples
from .options import ADAPTER_HELP, BASE_HELP, add_model_options, add_named, read_loading, read_named

SUMMARY = "show an adapter's loss routed, under each expert and on the bare base, and where its requests go"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("adapter", nargs="?", metavar="ADAPTER", help=ADAPTER_HELP)
    add("--base", help=BASE_HELP)
    add_named(add, "--examples", "FILE", "sets of examples, under any names")
    add_model_options(parser)


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    files = read_named(parser, "--examples", "FILE", options.examples)
    if options.adapter is None or not files:
        parser.error("give one ADAPTER, and then --examples")
    sources = Sources.find(options.adapter, options.base, read_loading(options))
    examples: dict[str | None, object] = {name: read_examples(file) for name, file in files.items()}
    tokenizer = sources.load_tokenizer()
    print(evaluate_experts(sources.load_adapted(tokenizer), examples, tokenizer=tokenizer))
