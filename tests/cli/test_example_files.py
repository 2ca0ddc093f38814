"""Files of examples, as programs, Windows and spreadsheets save them."""

import gzip
import json

import pytest

from peft_adafuse.cli.data import read_examples
from peft_adafuse.experts.examples import Example

ROWS = [{"prompt": 'say "007", née', "completion": " None"}, {"prompt": "two\nlines", "completion": "007"}]
LINES = "\n".join(map(json.dumps, ROWS))
TABLE = 'prompt,completion\n"say ""007"", née", None\n"two\nlines",007\n'
VALUES = ["2024-01-05", "2024-01-05T10:00:00", '{"a": 1.50}', '"hello"', "42", "1e5", "null", "NA", "a\u2028b\x0cc"]


def read(path, contents=None):
    if contents is not None:
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return [Example.of(row) for row in read_examples(str(path))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("rows.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("rows.jsonl", json.dumps(ROWS)),
        ("rows.json", LINES),
        ("columns.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("pandas.json", json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]})),
        ("rows [1].JSON", "\ufeff" + json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("rows.csv", TABLE),
        ("hinted.csv", f"sep=,\n{TABLE}"),
        ("windows.csv", TABLE.replace("\n", "\r\n")),
        ("excel.csv", '\ufeff;;\r\nPrompt ;Answer;\r\n"say ""007"", née"; None;\r\n;;\r\n"two\nlines";007;\r\n'),
        ("pandas.csv", ',prompt,completion\n0,"say ""007"", née", None\n1,"two\nlines",007\n'),
        ("rows.tsv", 'prompt\tcompletion\n"say ""007"", née"\t None\n"two\nlines"\t007\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, contents):
    assert read(tmp_path / name, contents) == [Example(*row.values()) for row in ROWS]


def test_a_value_stays_the_text_that_the_file_holds(tmp_path):
    asked = {"role": "user", "content": [{"type": "text", "text": "Q"}]}
    rows = [{"prompt": "Q", "completion": value} for value in VALUES]
    rows += [{"messages": [asked, {"role": "assistant", "content": value}], "id": 1} for value in VALUES]
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert [one.answer for one in read(tmp_path / "x.jsonl", lines)] == VALUES * 2
    values = [*VALUES, "long " * 100_000]
    table = "".join(f'Q,"{value.replace(chr(34), 2 * chr(34))}"\n' for value in values)
    assert [one.answer for one in read(tmp_path / "x.csv", f"prompt,completion\n{table}")] == values
    assert [one.prompt for one in read(tmp_path / "x.txt", "\ufeff" + "\r\n\r\n".join(values))] == values


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_the_gaps_that_arrow_fills_reach_no_template(tmp_path, kind):
    datasets = pytest.importorskip("datasets")

    def row(name):
        call = {"function": {"name": name, "arguments": {name: "2024-01-05"}}}
        messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": messages, "tools": [{"name": name, "parameters": {name: {"type": "string"}}}]}

    rows, file = [row("day"), row("month")], tmp_path / f"rows [1].{kind}"
    if kind == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(file)
    else:
        datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
        next(tmp_path.glob("saved/*.arrow")).rename(file)
    assert read(file) == [*map(Example.of, rows)]


@pytest.mark.parametrize("name", ["train.jsonl", "train.jsonl.gz", "train.csv"])
def test_a_folder_gives_its_train_split_unchanged(tmp_path, name):
    pytest.importorskip("datasets")
    text = "prompt,completion\n007,2024-01-05\n" if "csv" in name else '{"prompt": "007", "completion": "2024-01-05"}'
    for split, contents in {"train": text.encode(), "test": text.replace("007", "other").encode()}.items():
        (tmp_path / name.replace("train", split)).write_bytes(gzip.compress(contents) if "gz" in name else contents)
    assert read(tmp_path) == [Example("007", "2024-01-05")]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("rows.jsonl", "", "no examples"),
        ("rows.csv", "prompt,completion\n", "no examples"),
        ("rows.csv", "\nfrage,antwort\na,b\n", r"line 2 must name the columns.*\['frage', 'antwort'\]"),
        ("rows.csv", "prompt,answer,Answer\na,b,c\n", "`answer` twice"),
        ("rows.csv", 'text\n"a\nb"\na,b\n', "line 4 has 2 cells for 1 columns"),
        ("rows.csv", "prompt,answer\na\n", "line 2 has 1 cells"),
        ("rows.csv", 'prompt,answer\na,b\n"c,d\ne,f\n', "line 3 has a quote"),
        ("rows.tsv", 'prompt\tanswer\n"To be\tA1\nQ2\tA2\nA 5" nail\tA3\n', "line 2 has a quote"),
        ("rows.tsv", 'prompt\tanswer\n"To be\tA1\nQ2\tA2\nA nail of 5"\tA3\n', "line 2 opens a quote.*line 4"),
        ("rows.csv", "text\nnée\n".encode("cp1252"), "line 2 isn't UTF-8"),
        ("rows.txt", "text".encode("utf-16"), "isn't UTF-8"),
        ("rows.txt", "text".encode("utf-16-le"), "UTF-8"),
        ("rows.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3 can't be read"),
        ("rows.jsonl", '{"text": "a", "text": "b"}', "`text` twice"),
        ("rows.jsonl", '{"prompt": "a", "completion": "b"}\n{"completion": "b"}\n', "line 2"),
        ("rows.json", '["a", 5]', "row 2"),
        ("rows.xlsx", "PK", "ends in one of"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, contents, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path / name, contents)
