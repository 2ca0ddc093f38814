"""`peft-adafuse combine`: makes a mixture of LoRAs, or updates one."""

import argparse
from pathlib import Path
from typing import Any

from peft.utils import CONFIG_NAME

from ..config import ROUTERS, AdaFuseConfig
from ..experts.fitting.entry import fit_router
from ..experts.importing.entry import from_loras
from ..experts.library import add_expert, remove_expert
from ..experts.reports import FitReport, Name
from ..loading import Sources, read_adapter_config
from ..saving.locking import locked
from ..saving.save import staging
from .options import (
    ADAPTER_HELP,
    BASE_HELP,
    add_fit_options,
    add_model_options,
    add_named,
    read_example_files,
    read_loading,
    read_named,
)

SUMMARY = "make a routed adapter from LoRAs, or add, replace and remove the experts of one"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base", help=BASE_HELP)
    add("--adapter", metavar="FOLDER", help=f"the mixture to update; {ADAPTER_HELP}")
    add_named(add, "--lora", "SOURCE", "LoRAs to import. One under the name of an expert replaces that")
    add_fit_options(parser)
    add("--route-by", choices=ROUTERS, help="decide once for each turn of a chat, or for each token (turn)")
    add("-o", "--output", type=Path, metavar="FOLDER", help="where to save; by default the folder of --adapter")
    add_model_options(parser)


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Nothing is written until all has gone well."""
    loras = read_named(parser, "--lora", "SOURCE", options.lora)
    if options.adapter is None and (not (options.base and loras) or options.remove):
        parser.error("give --base with --lora, or --adapter with --lora or --remove")
    if not (loras or options.remove or options.examples or options.general or options.route_by):
        parser.error("--adapter needs --lora, --remove, --examples or --route-by")
    if both := loras.keys() & set(options.remove):
        parser.error(f"{min(both)!r} is in both --lora and --remove; --lora alone replaces it")
    with locked(output := _output(options, parser)):
        count, report = _combine(options, parser, loras, output)
    print(f"Saved {count} expert{'s' * (count > 1)} to {output}." + ("" if report is None else f"\n\n{report}"))


def _combine(
    options: argparse.Namespace, parser: argparse.ArgumentParser, loras: dict[str, str], output: Path
) -> tuple[int, FitReport | None]:
    sources = Sources.find(options.adapter, options.base, read_loading(options))
    before = [] if sources.adapter is None else read_adapter_config(sources.adapter)._names
    names = [name for name in dict.fromkeys([*before, *loras]) if name not in options.remove]
    files = read_named(parser, "--examples", "FILE", options.examples)
    for flag, given, known in (("--remove", options.remove, before), ("--examples", files, names)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{flag}: there is no expert {unknown[0]!r}")
    anew = not before or files.keys() >= set(names)
    if not anew and (options.abstain is not None or options.general or files.keys() - loras.keys()):
        parser.error(
            "--abstain, --general, and --examples without its --lora fit the whole router again, so they need "
            "--examples for every expert"
        )
    examples, tokenizer, report = read_example_files(options, parser), sources.load_tokenizer(), None
    if sources.adapter is None:
        model = from_loras(sources.load_base(), loras, revision=sources.base_revision)
    else:
        model = sources.load_adapted(tokenizer)
        report = _update(model, loras, options.remove, examples, tokenizer)
    config = model.active_peft_config
    if anew:
        abstain = _abstains(config) if options.abstain is None else options.abstain
        report = fit_router(model, examples, tokenizer=tokenizer, abstain=abstain, route_by=options.route_by or "turn")
    elif options.route_by:
        config.route_by = options.route_by
    with staging(output) as staged:
        model.save_pretrained(output)
        if sources.has_own_tokenizer and sources.adapter is not None and sources.adapter.resolve() != output.resolve():
            tokenizer.save_pretrained(staged)
    return len(names), report


def _abstains(config: AdaFuseConfig) -> bool | None:
    """What an earlier fit was asked for."""
    return True if config.abstains else None if config._turn_fit is None or config._turn_fit.abstains else False


def _output(options: argparse.Namespace, parser: argparse.ArgumentParser) -> Path:
    if options.output is None and not Path(options.adapter or "/", CONFIG_NAME).is_file():
        parser.error("-o is needed, unless --adapter is a folder")
    output = options.output or Path(options.adapter)
    if output.exists() and not output.is_dir():
        parser.error(f"-o: {output} isn't a folder")
    if (output / CONFIG_NAME).exists():
        read_adapter_config(output, advice="Saving there would overwrite it, so choose another folder for -o.")
    elif (output / "config.json").exists():
        parser.error(f"-o: {output} holds a whole model, which would load with this adapter from then on")
    return output


def _update(
    model: Any, loras: dict[str, str], remove: list[str], examples: dict[Name, Any], tokenizer: Any
) -> FitReport | None:
    """Experts leave first, so that they take no requests from new ones; but an adapter always keeps one."""
    config, leaving, report = model.active_peft_config, list(dict.fromkeys(remove)), None
    while leaving and config.num_experts > 1:
        remove_expert(model, leaving.pop())
    for name, source in loras.items():
        options = {"examples": examples.get(name), "tokenizer": tokenizer, "replace": name in config._names}
        report = add_expert(model, name, source, **options) or report
    for name in leaving:
        remove_expert(model, name)
    return report
