"""The `peft-adafuse` command."""

import argparse

from . import serve
from .environment import describe


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="peft-adafuse", description="A mixture of LoRA experts for PEFT.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("env", help="print what a bug report needs")
    serve_parser = commands.add_parser("serve", help=serve.SUMMARY, description=serve.SUMMARY, allow_abbrev=False)
    serve.add_options(serve_parser)
    options = parser.parse_args(arguments)
    if options.command == "env":
        print(describe())
    else:
        serve.run(options, serve_parser)
