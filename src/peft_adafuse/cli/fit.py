"""`peft-adafuse fit`: makes a turn router for a pool or a fleet, or teaches one more."""

import argparse
from pathlib import Path

from ..config import DEFAULT_SLOT_RANK
from ..experts.fitting.entry import fit_apart
from ..experts.router_folder import check_router_folder, find_turn_fit, save_turn_fit
from ..loading import Sources
from ..pool.expert_pool import ExpertPool
from ..saving.locking import locked
from ..tuner.state import find_state
from ..turns.pinning import trunk_of
from ..turns.router import TurnRouter
from .options import add_fit_options, add_model_options, add_named, read_example_files, read_loading, read_named

SUMMARY = "fit a router for a pool of LoRAs or a vLLM fleet, or teach one about more LoRAs"
SLOTS = 8
"""LoRAs without examples are told apart best in company."""


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base", help="the base model, a folder or org/repo[@revision]; by default that of --router")
    add("--router", metavar="FOLDER", help="the router to teach; it keeps what it knows of the other LoRAs")
    add_named(add, "--lora", "SOURCE", "LoRAs to route to. One is read only if it has no examples, and must write some")
    add("--max-rank", type=int, default=DEFAULT_SLOT_RANK, help="of a LoRA that is read (%(default)s)")
    add_fit_options(parser)
    add("-o", "--output", type=Path, metavar="FOLDER", help="where to save; by default the folder of --router")
    add_model_options(parser)


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Nothing is written until all has gone well."""
    loras, examples = read_named(parser, "--lora", "SOURCE", options.lora), read_example_files(options, parser)
    if options.router is None and (not (options.base and (loras or examples.keys() - {None})) or options.remove):
        parser.error("give --base with --examples or --lora, or --router with those or --remove")
    if loras and options.router is None and (unknown := examples.keys() - {*loras, None}):
        parser.error(f"--examples: there is no --lora {min(unknown)!r}")  # type: ignore[type-var]
    if options.output is None and not (options.router and Path(options.router).is_dir()):
        parser.error("-o is needed, unless --router is a folder")
    check_router_folder(output := options.output or Path(options.router))
    with locked(output):
        known = options.router and find_turn_fit(options.router)
        for name in options.remove:
            if name not in known.names:
                parser.error(f"--remove: there is no expert {name!r}")
            known = known.without(name)
        sources = Sources.find(None, options.base or known.base, read_loading(options))
        writers = [name for name in loras if name not in examples and not (known and name in known.taught)]
        rank = options.max_rank if writers else 1
        state = find_state(
            ExpertPool(sources.load_base(), loras, max_resident=min(len(writers), SLOTS) or 1, max_rank=rank)
        )
        if known:
            TurnRouter(trunk_of(state), known).check_base()
        abstain = None in examples or options.abstain
        fit, report = fit_apart(state, known, examples, writers, sources.load_tokenizer(), abstain)
        save_turn_fit(fit, output)
    print(f"Saved a router for {len(fit.names)} LoRA{'s' * (len(fit.names) != 1)} to {output}.")
    if report.confusion:
        print(f"\n{report}")
