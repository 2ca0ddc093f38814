"""The `peft-adafuse` command."""

import argparse
import sys

from . import combine, evaluate, export, fit, serve
from .environment import describe

_COMMANDS = {"combine": combine, "fit": fit, "evaluate": evaluate, "export": export, "serve": serve}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="peft-adafuse", description="A mixture of LoRA experts for PEFT.")
    commands, parsers = parser.add_subparsers(dest="command", required=True), {}
    commands.add_parser("env", help="print what a bug report needs")
    for name, command in _COMMANDS.items():
        parsers[name] = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False)
        command.add_options(parsers[name])
    options = parser.parse_args(arguments)
    if options.command == "env":
        return print(describe())
    try:
        _COMMANDS[options.command].run(options, parsers[options.command])
    except (ValueError, OSError) as error:
        sys.exit(f"peft-adafuse {options.command}: {error}")
