"""Draws the chart of docs/performance.md from figures.json."""

import json

from matplotlib.figure import Figure
from tables import FIGURES, HERE, card

OURS, OTHERS = "#d9480f", "#868e96"


def main() -> None:
    times = json.loads(FIGURES.read_text())["decode"]["alternatives"]
    bars = {name: times[name] for name in ("PEFT X-LoRA", "PEFT Arrow", "PEFT LoRA")}
    bars |= {"Base model": times["base"], "AdaFuse": times["AdaFuse"]}

    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), list(bars.values()), color=[OURS if name == "AdaFuse" else OTHERS for name in bars])
    axes.bar_label(drawn, fmt="%.3g", padding=3)
    axes.set(xscale="log", xlim=(1, 2 * max(bars.values())), xlabel="ms per token (logarithmic; less is better)")
    axes.set_title(f"Llama2-7B shape, batch 1, {card(times)}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs" / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
