"""The options that several commands share."""

import argparse
from dataclasses import fields
from typing import Any

from ..loading import Loading
from .data import read_examples

BASE_HELP = "the base model, a folder or org/repo[@revision]; by default the one that the adapter names"
ADAPTER_HELP = "an AdaFuse adapter: a folder, or org/repo[/subfolder][@revision]"


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--device", default="auto", help="such as cpu or cuda:0 (%(default)s)")
    add("--dtype", default="auto", help="such as bfloat16 or float32 (that of the weights)")
    add("--attn-implementation", help="such as sdpa, for a model that can't use the paged cache")
    add("--quantization", choices=("bnb-4bit", "bnb-8bit"), help="of the base model")
    add("--trust-remote-code", action="store_true", help="run the code in the base model's repository")


def read_loading(options: argparse.Namespace) -> Loading:
    return Loading(**{field.name: getattr(options, field.name) for field in fields(Loading)})


def add_fit_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_named(add, "--examples", "FILE", "an expert's examples. One without any writes its own")
    add("--general", metavar="FILE", help="examples that should go to no expert")
    add("--abstain", action=argparse.BooleanOptionalAction, help="send what no expert covers to the base (by turn: on)")
    add("--remove", nargs="+", action="extend", default=[], metavar="NAME", help="experts to take out; repeatable")


def read_example_files(options: argparse.Namespace, parser: argparse.ArgumentParser) -> dict[str | None, Any]:
    """The rows of `--examples` by name, and those of `--general` under `None`."""
    files = [*read_named(parser, "--examples", "FILE", options.examples).items(), (None, options.general)]
    return {name: read_examples(file) for name, file in files if file}


def add_named(add: Any, flag: str, value: str, help: str) -> None:
    add(flag, nargs="+", action="extend", default=[], metavar=f"NAME={value}", help=f"{help}; repeatable")


def read_named(parser: argparse.ArgumentParser, flag: str, value: str, entries: list[str]) -> dict[str, str]:
    """The entries of an option that `add_named` added."""
    named: dict[str, str] = {}
    for entry in entries:
        name, _, given = entry.partition("=")
        if not name or not given:
            parser.error(f"{flag} takes NAME={value}; got {entry!r}")
        if name in named:
            parser.error(f"{flag}: the name {name!r} is taken")
        named[name] = given
    return named
