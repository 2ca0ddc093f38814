"""Reads a file of examples with `datasets`."""

import glob
import tempfile
from pathlib import Path
from typing import Any

from ..experts.examples import Example

_BUILDERS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
_BUILDERS |= {".parquet": "parquet", ".arrow": "arrow"}
_MOST_COLUMNS = 1024


def read_examples(source: str) -> list[dict[str, Any]]:
    """The checked rows of a file, or of the `train` split of a folder or a data set on the Hub, but for blank ones."""
    try:
        import datasets
    except ImportError as error:
        raise ValueError('Files of examples need an extra: pip install "peft-adafuse[data]"') from error
    path, options = Path(source), {}
    if path.is_file() or path.suffix.lower() in _BUILDERS:
        options = _options_for(path)
    datasets.disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory() as cache:  # no copy of the examples stays behind
            rows = datasets.load_dataset(**{"path": source, **options}, split="train", cache_dir=cache).to_list()
    except Exception as error:
        raise ValueError(f"{source} can't be read as a data set in UTF-8: {error.__cause__ or error}") from error
    filled = {number: row for number, row in enumerate(rows, start=1) if not _is_blank(row)}
    if options.get("path") == "csv" and filled:
        header = [cell.strip().lower() for cell in filled.pop(min(filled)).values()]
        filled = {number: dict(zip(header, row.values(), strict=True)) for number, row in filled.items()}
    if not filled:
        raise ValueError(f"{source} holds no examples.")
    for number, row in filled.items():
        try:
            Example.of(row)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}: can't use row {number}. {error}") from None
    return list(filled.values())


def _options_for(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path}: no such file.")
    if (builder := _BUILDERS.get(path.suffix.lower())) is None:
        raise ValueError(f"{path}: a file of examples ends in one of {', '.join(_BUILDERS)}.")
    if not path.stat().st_size:
        raise ValueError(f"{path} holds no examples.")
    options: dict[str, Any] = {"path": builder, "data_files": glob.escape(str(path))}
    if builder == "text":
        options["encoding"] = "utf-8-sig"
    if builder == "csv":  # every cell stays text, and with the header read as a row, a longer row is an error
        with path.open("rb") as lines:
            header = next(filter(bytes.strip, lines), b"")
        separator = "\t" if path.suffix.lower() == ".tsv" else chr(max(b",;\t", key=header.count))
        options |= {"sep": separator, "header": None, "skipinitialspace": f"{separator} ".encode() in header}
        options |= {"converters": dict.fromkeys(range(_MOST_COLUMNS), str), "na_filter": False}
    return options


def _is_blank(row: dict[str, Any]) -> bool:
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values())
