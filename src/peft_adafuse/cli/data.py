"""Reads files of examples. JSON and tables go through the standard library, which leaves every value as it is."""

import contextlib
import csv
import glob
import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..experts.examples.rows import KINDS, MAIN_COLUMNS, Example, column_name, is_blank
from ..experts.examples.sets import rows_of, without_gaps

Rows = Iterator[tuple[str, Any]]
"""Each row after its place, such as "line 3"."""

_SPACE = re.compile(r"\s*")
_EXCELS_HINT = re.compile(r"\Asep=.$", re.MULTILINE)
_LARGEST_CELL = 2**31 - 1


def read_examples(source: str) -> list[Any]:
    """The checked rows of a file, or of the `train` split of a folder or a data set on the Hub, but for blank ones."""
    rows = []
    try:
        for place, row in _rows(source):
            if not all(map(is_blank, row.values() if isinstance(row, dict) else [row])):
                _check(place, row)
                rows.append(row)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if not rows:
        raise ValueError(f"{source} holds no examples.")
    return rows


def _check(place: str, row: Any) -> None:
    try:
        Example.of(row)
    except (TypeError, ValueError) as error:
        raise ValueError(f"can't use {place}. {error}") from None


def _rows(source: str) -> Rows:
    path = Path(source)
    suffix = path.suffix.lower()
    if path.is_dir() or not (path.exists() or suffix in (*_READERS, *_BINARY)):
        return _data_set(source)
    if not path.is_file():
        raise ValueError("no such file.")
    if suffix in _BINARY:
        return _data_set(suffix[1:], data_files=glob.escape(source))
    if suffix not in _READERS:
        raise ValueError(f"a file of examples ends in one of {', '.join([*_READERS, *_BINARY])}.")
    return _READERS[suffix](_text_of(path))


def _text_of(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f'line {line} isn\'t UTF-8. Save the file as that; a spreadsheet calls it "CSV UTF-8".'
        ) from None
    if "\0" in text:
        raise ValueError("it holds zero bytes, so it isn't text in UTF-8. Save the file as that.")
    return text


def _lines(text: str) -> Rows:
    return ((f"line {number}", {"text": line}) for number, line in enumerate(text.split("\n"), start=1))


def _json(text: str) -> Rows:
    """One value after another. Each is a row, a list of rows or a dict of columns."""
    decoder, line, counted, end = json.JSONDecoder(object_pairs_hook=_dict_of), 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
            rows = value if isinstance(value, list) else rows_of(value) if isinstance(value, dict) else [value]
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the JSON that starts on line {line} can't be read. {error}") from None
        if len(rows) == 1:
            yield f"line {line}", rows[0]
        else:
            yield from ((f"row {number} of the list on line {line}", row) for number, row in enumerate(rows, start=1))


def _dict_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"It has the key `{Counter(key for key, _ in pairs).most_common(1)[0][0]}` twice.")
    return found


def _table(text: str, separators: str = ",;\t|") -> Rows:
    """The first line that isn't blank names the columns, and shows which of `separators` the file has."""
    records = _records(text, separators)
    line, header = next(records, (0, []))
    names = [name.strip() or ("" if number == 1 else f"column {number}") for number, name in enumerate(header, start=1)]
    if header and not MAIN_COLUMNS.intersection(map(column_name, names)):
        raise ValueError(f"line {line} must name the columns, and has {header!r:.200}. An example is {KINDS}.")
    if twice := [name for name, count in Counter(map(column_name, names)).items() if count > 1]:
        raise ValueError(f"line {line} names the column `{twice[0]}` twice.")
    least = max((number for number, name in enumerate(header, start=1) if name.strip()), default=0)
    for line, cells in records:
        if len(cells) < least or any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"line {line} has {len(cells)} cells for {len(names)} columns. A cell that holds the separator or a "
                "line break needs quotes around it."
            )
        yield f"line {line}", dict(zip(names, cells, strict=False))


def _records(text: str, separators: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record that isn't blank, after the number of its first line."""
    lines = io.StringIO(_EXCELS_HINT.sub("", text)).readlines()
    header = next((line for line in lines if line.strip().strip(separators)), "")
    separator = max(separators, key=header.count)
    csv.field_size_limit(_LARGEST_CELL)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=f"{separator} " in header)
    advice = "Put quotes around a cell that starts with a quote, and double those inside it."
    while (first := reader.line_num) < len(lines):
        try:
            cells = next(reader)
        except csv.Error as error:
            raise ValueError(f"line {first + 1} has a quote that doesn't enclose a cell ({error}). {advice}") from None
        own = [line for line in lines[first : reader.line_num] if line.strip()]
        if separator == "\t" and len(own) > 1 and {line.count("\t") for line in own} == {header.count("\t") or None}:
            raise ValueError(
                f"line {first + 1} opens a quote that ends on line {reader.line_num}, though each of those lines "
                f"looks like a row. {advice} If they are one cell, use JSON Lines."
            )
        if any(map(str.strip, cells)):
            yield first + 1, cells


def _data_set(path: str, **options: Any) -> Rows:
    """`datasets` finds the files of the `train` split, and reads those that aren't text."""
    try:
        import datasets
    except ImportError:
        raise ValueError('Parquet, Arrow, folders and the Hub need the extra `data`: pip install ".[data]"') from None
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:  # no copy of the examples stays behind
        with _failing_as_a_data_set():
            builder = datasets.load_dataset_builder(path, cache_dir=cache, **options)
            if (read := _reader_for(builder)) is None:
                builder.download_and_prepare()
                rows = builder.as_dataset("train").to_list()
            else:
                manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(cache_dir=cache))
                names = list(builder.config.data_files["train"])
                found = zip(names, manager.download_and_extract(names), strict=True)
                files = [(name, Path(file)) for name, local in found for file in manager.iter_files([local])]
        if read is None:
            yield from ((f"row {number}", without_gaps(row)) for number, row in enumerate(rows, start=1))
            return
        for name, file in files:
            try:
                yield from ((f"{place} of {Path(name).name}", row) for place, row in read(_text_of(file)))
            except ValueError as error:
                raise ValueError(f"in {Path(name).name}, {error}") from None


def _reader_for(builder: Any) -> Callable[[str], Rows] | None:
    """Ours, unless the data set's card says how its files must be read."""
    config = builder.config
    if any(getattr(config, name, None) for name in ("field", "names", "column_names", "skiprows")):
        return None
    if getattr(config, "sample_by", "line") != "line" or "train" not in (config.data_files or ()):
        return None
    return {"json": _json, "csv": _table, "text": _lines}.get(builder.name)


@contextlib.contextmanager
def _failing_as_a_data_set() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` and Arrow raise many kinds
        raise ValueError(f"it can't be read as a data set. {error.__cause__ or error}") from error


_READERS: dict[str, Callable[[str], Rows]] = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".txt": _lines}
_READERS |= {".csv": _table, ".tsv": lambda text: _table(text, "\t")}
_BINARY = (".parquet", ".arrow")
