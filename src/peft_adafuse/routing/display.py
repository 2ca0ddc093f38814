"""Shows a record of routes: as coloured text, and as a chart."""

import colorsys
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.text import Text
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NO_EXPERT = -1
_LONGEST_CHARACTER = 4  # bytes of UTF-8, and so tokens
_MOST_TICKS = 32


def show(ids: Tensor, weights: Tensor, tokens: Tensor, names: list[str], tokenizer: Any) -> None:
    """Rich tells a terminal from a notebook, and escapes the text in a notebook's HTML."""
    console = Console(soft_wrap=True)
    coloured = console.is_jupyter or (console.color_system is not None and not console.no_color)
    _require_tokens(ids)
    heaviest = ids.gather(-1, weights.abs().argmax(-1, keepdim=True)).squeeze(-1)
    labels = {_NO_EXPERT: "no expert", **{index: printable(name) for index, name in enumerate(names)}}
    real = (tokens >= 0) | (heaviest >= 0)

    text = Text("Experts:")
    for expert, count in zip(*(part.tolist() for part in heaviest[real].unique(return_counts=True)), strict=True):
        text.append("  ").append(f"{labels[expert]} ({count / int(real.sum()):.0%})", _style(expert))
    for row in range(len(ids)):
        text.append("\n")
        pieces = zip(
            heaviest[row, real[row]].tolist(), _pieces(tokens[row, real[row]].tolist(), tokenizer), strict=True
        )
        for expert, run in groupby(pieces, key=lambda pair: pair[0]):
            words = printable("".join(piece for _, piece in run))
            text.append(words if coloured else f"{words}[{labels[expert]}]", _style(expert))
    console.print(text)


def plot(ids: Tensor, weights: Tensor, names: list[str], labels: Sequence[str] | None) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("`plot` needs matplotlib: pip install matplotlib.") from error
    _require_tokens(ids)
    if not names:
        raise ValueError("No adapter was active, so the record has no experts to plot.")
    labels = [f"row {row}" for row in range(len(ids))] if labels is None else labels
    if isinstance(labels, str) or len(labels) != len(ids):
        raise ValueError(f"`labels` must list one name for each of the record's {len(ids)} rows; got {labels!r}.")
    groups = list(dict.fromkeys(labels))
    by_row = torch.zeros(len(ids), len(names)).scatter_add(
        1, ids.clamp(min=0).flatten(1), weights.abs().flatten(1).float()
    )
    by_group = torch.zeros(len(groups), len(names)).index_add(0, torch.tensor(list(map(groups.index, labels))), by_row)
    shares = torch.nn.functional.normalize(by_group, p=1, dim=1)

    size = (3 + 0.4 * min(len(names), _MOST_TICKS), 1.6 + 0.35 * min(len(groups), _MOST_TICKS))
    figure, axes = pyplot.subplots(figsize=size, layout="constrained")
    figure.colorbar(axes.imshow(shares.numpy(), vmin=0, aspect="auto", cmap="Blues"), label="share of weight")
    axes.set_xticks(*_ticks(names), parse_math=False, rotation=45, ha="right")
    axes.set_yticks(*_ticks(groups), parse_math=False)
    axes.set_xlabel("expert")
    return figure


def _require_tokens(ids: Tensor) -> None:
    if not ids.numel():
        raise ValueError("The record is empty: run the model inside the `with record_routing(model)` block.")


def _ticks(names: list[str]) -> tuple[range, list[str]]:
    places = range(0, len(names), -(-len(names) // _MOST_TICKS))
    return places, [printable(str(names[place])) for place in places]


def _pieces(tokens: list[int], tokenizer: Any) -> Iterator[str]:
    """The text that each token adds. Alone, a token can lose its leading space, or be a part of a character."""
    context: list[int] = []
    pending: list[int] = []
    for position, token in enumerate(tokens, start=1):
        if token < 0:  # the model was given an embedding
            yield "·"
            continue
        pending.append(token)
        before, after = (
            tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (context, context + pending)
        )
        if after.endswith("\ufffd") and len(pending) < _LONGEST_CHARACTER and position < len(tokens):
            yield ""
        else:
            yield after[len(before) :]
            context, pending = pending, []


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _style(expert: int) -> str:
    """Black on a pale colour, legible on any theme. Steps of the golden ratio keep neighbouring hues apart."""
    if expert == _NO_EXPERT:
        return ""
    red, green, blue = (round(255 * part) for part in colorsys.hls_to_rgb(expert * 0.618 % 1, 0.75, 0.9))
    return f"#000000 on #{red:02x}{green:02x}{blue:02x}"
