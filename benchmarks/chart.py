"""Draws the chart of docs/performance.md from the output of decode.py."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

OURS, OTHERS = "#d9480f", "#868e96"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="with the sections headline, shapes, paper and alternatives")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    headline, others, llama = results["headline"], results["alternatives"], results["shapes"]["Llama2-7B, batch 1"]
    bars = {name: others[name] for name in ("PEFT X-LoRA", "PEFT Arrow", "PEFT LoRA")} | {
        "Base model": headline["base"]["ms/token"],
        "A router in every layer, in a CUDA graph": results["paper"]["router in every layer, graph"],
        "Base model with Inductor": min(llama["base, stock compiled"], llama["base, our graph compiled"]),
        "AdaFuse": headline["AdaFuse"]["ms/token"],
        "Base model in our engine": headline["base, our loop"]["ms/token"],
    }

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), list(bars.values()), color=[OURS if name == "AdaFuse" else OTHERS for name in bars])
    axes.bar_label(drawn, fmt="%.3g", padding=3)
    axes.set(xscale="log", xlim=(1, 2 * max(bars.values())), xlabel="ms per token (logarithmic; less is better)")
    axes.set_title(f"Llama2-7B shape, batch 1, {headline['machine']['device']}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
