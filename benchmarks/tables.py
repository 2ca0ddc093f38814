"""Writes the docs' tables of speeds from figures.json, which holds each measured section with its card and versions.

    python benchmarks/tables.py [decode.json ...]

The sections of the files given, which the other scripts write, first replace those in figures.json.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import jinja2

HERE = Path(__file__).parent
FIGURES, PAGES = HERE / "figures.json", [HERE.parent / "README.md", *(HERE.parent / "docs").glob("*.md")]
TABLE = re.compile(r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*")


def number(value: float, decimals: int | None = None) -> str:
    """By default with three digits, or all those before the point."""
    return f"{value:,.{(value < 10) + (value < 100) if decimals is None else decimals}f}"


def card(*sections: dict[str, Any]) -> str:
    """Each card that the sections were measured on; with the commit, where that wasn't today's code."""
    names = [
        section["machine"]["device"].removeprefix("NVIDIA ").split()[0]
        + (f" at {section['commit']}" if "commit" in section else "")
        for section in sections
    ]
    return " and ".join(dict.fromkeys(names))


def rows(section: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, figures) for name, figures in section.items() if name not in ("machine", "commit")]


def with_tables(page: str) -> str:
    """Each table after a mark is replaced by the macro of that name in tables.jinja."""
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"n": number, "card": card, "rows": rows, "percent": lambda share: f"{share:.1%}"}
    macros = environment.from_string((HERE / "tables.jinja").read_text()).make_module(json.loads(FIGURES.read_text()))

    def table(mark: re.Match[str]) -> str:
        head, *body = (f"| {line} |\n" for line in getattr(macros, mark[2])().strip().splitlines())
        return "".join([mark[1], head, "|---" * (head.count("|") - 1), "|\n", *body])

    return TABLE.sub(table, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="*", type=Path, help="each with the name of the script that wrote it")
    figures = json.loads(FIGURES.read_text())
    for file in parser.parse_args().results:
        figures.setdefault(file.stem, {}).update(json.loads(file.read_text()))
    FIGURES.write_text(json.dumps(figures, indent=1, ensure_ascii=False) + "\n")
    for page in PAGES:
        page.write_text(with_tables(page.read_text()))


if __name__ == "__main__":
    main()
