"""Held-out loss by domain, for the ways to combine LoRAs, and for adapters trained from scratch and then shrunk.

    python benchmarks/quality.py --data DIR

DIR holds `<domain>.train.jsonl` and `<domain>.test.jsonl`, whose rows have a `prompt` and a `completion`. The section
`chats` also needs the files that study/chats.py describes. The study resumes where it stopped.
Copies of this command share the work, and two with `--threads 1` suit two cores best.
"""

import argparse
import statistics
from collections.abc import Iterable
from pathlib import Path

import datasets
import torch
import transformers
from study import chats, controls, fusion, guessing, imported, library, scratch, shrinking
from study.lab import Lab, Losses, mean


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def table(first: str, rows: dict[str, list[Losses]]) -> str:
    """Several losses in a row are seeds: it shows their mean, and in the last column their spread."""
    domains = list(next(iter(rows.values()))[0])
    lines = []
    for label, runs in rows.items():
        means = [mean(run) for run in runs]
        spread = f" ± {statistics.stdev(means):.3f}" if len(runs) > 1 else ""
        by_domain = [f"{statistics.fmean(run[domain] for run in runs):.3f}" for domain in domains]
        lines.append([label, *by_domain, f"{statistics.fmean(means):.3f}{spread}"])
    return markdown([first, *domains, "Mean"], lines)


def by_recipe(losses: dict[scratch.Recipe, Losses]) -> dict[str, list[Losses]]:
    rows: dict[str, list[Losses]] = {}
    for recipe, run in losses.items():
        rows.setdefault(recipe.name.partition(" seed")[0], []).append(run)
    return rows


def combining(lab: Lab) -> Iterable[str]:
    yield table("One LoRA for each domain", {label: [losses] for label, losses in imported.compare(lab).items()})
    yield f"fit_router took {imported.seconds_to_fit(lab):.1f} s of CPU time."


def as_a_library(lab: Lab) -> Iterable[str]:
    yield table("Prompts without templates", {label: [losses] for label, losses in library.compare(lab).items()})


def routed_chats(lab: Lab) -> Iterable[str]:
    for first, results, form in (("Reaching the right expert", chats.reached, ".1%"), ("Words", chats.answers, ".2f")):
        columns = results(lab)
        kinds = next(iter(columns.values()))
        yield markdown([first, *columns], [[k, *(format(own[k], form) for own in columns.values())] for k in kinds])


def fused(lab: Lab) -> Iterable[str]:
    yield table("One adapter for each domain", {label: [losses] for label, losses in fusion.compare(lab).items()})


def started(lab: Lab) -> Iterable[str]:
    runs = scratch.with_starts(lab, scratch.tune(lab)[0])
    for split in ("validation", "test"):
        yield table(f"Starts, on the {split} split", {name: [run[split] for run in own] for name, own in runs.items()})


def from_scratch(lab: Lab) -> Iterable[str]:
    best, lora, tried = scratch.tune(lab)
    yield table("Tuning, on the validation split", by_recipe(tried))
    test, validation = scratch.compare(lab, best, lora)
    yield table("The router's input, on the validation split", by_recipe(validation))
    yield table("From scratch", by_recipe(test))


def explaining(lab: Lab) -> Iterable[str]:
    results = controls.compare(lab, *scratch.tune(lab)[:2])
    yield table("Controls", {label: [losses] for label, losses in results.items()})


def bottlenecks(lab: Lab) -> Iterable[str]:
    yield table("Bottleneck experts", by_recipe(scratch.bottlenecks(lab, scratch.tune(lab)[0])))


def shrunk(lab: Lab) -> Iterable[str]:
    formats = (".4f", ".2f", "d", "d", ".0f", ".1f")
    outcomes = shrinking.compare(lab, scratch.tune(lab)[0])
    rows = [[label, *map(format, outcome, formats)] for label, outcome in outcomes.items()]
    yield markdown(["Adapter", "Loss", "MB", "Experts", "Dropped blocks", "Prefill, ms", "ms per token"], rows)


def guessed(lab: Lab) -> Iterable[str]:
    results = guessing.tokens_per_step(lab)
    rows = zip(guessing.PROMPTS, *results.values(), strict=True)
    cells = [[label, *(f"{value:.2f}" for value in (*own, statistics.fmean(own)))] for label, *own in rows]
    yield markdown(["Tokens a step", *results, "Mean"], cells)


SECTIONS = {
    "chats": routed_chats,
    "combining": combining,
    "library": as_a_library,
    "fusion": fused,
    "scratch": from_scratch,
    "starts": started,
    "controls": explaining,
    "bottlenecks": bottlenecks,
    "shrinking": shrunk,
    "guessing": guessed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("adafuse-quality"), help="for adapters and finished results")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--share", type=float, default=1.0, help="of each split's rows, for a shorter or longer study")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    lab = Lab(options.model, options.data, options.out, options.share)
    print(*[part for name in options.only for part in SECTIONS[name](lab)], sep="\n\n")


if __name__ == "__main__":
    main()
