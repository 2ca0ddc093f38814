"""examples/quickstart.py, on a tiny local model."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from tiny import base_model, word_tokenizer

datasets = pytest.importorskip("datasets")

ROWS = [{"prompt": f"w{index} w3", "completion": " w4 w5"} for index in range(10, 15)]
LINES = [json.dumps(row) for row in ROWS]


@pytest.fixture
def quickstart(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "quickstart.py"))


@pytest.fixture
def run(quickstart, tmp_path, capsys):
    base_model().save_pretrained(tmp_path / "base")
    word_tokenizer().save_pretrained(tmp_path / "base")

    def run(*arguments):
        quickstart["main"](["--model", f"{tmp_path}/base", "--output", f"{tmp_path}/out", "--steps", "8", *arguments])
        output = capsys.readouterr().out
        assert "Experts:" in output
        return {name: (float(a), float(b)) for name, a, b in re.findall(r"  (\S+): ([\d.]+) -> ([\d.]+)", output)}

    return run


def test_generated_tasks(run):
    losses = run()
    assert len(losses) == 3
    assert all(after < before for before, after in losses.values())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the example trains in bf16 on a GPU")
def test_the_printed_losses_are_those_of_the_base_and_the_saved_adapter(run, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(LINES))
    [(before, after)] = run("--data", f"{tmp_path}/rows.jsonl").values()
    models = base_model(), PeftModel.from_pretrained(base_model(), tmp_path / "out")
    labels = torch.tensor([[-100, -100, 4, 5, 2]])
    by_row = [[m(torch.tensor([[i, 3, 4, 5, 2]]), labels=labels).loss.item() for m in models] for i in range(10, 15)]
    assert pytest.approx([before, after], abs=1e-3) in by_row
    assert after < before - 0.5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", "\ufeff" + "\n".join(LINES)),
        ("windows [1].jsonl", "\r\n".join(LINES) + "\r\n\r\n"),
        ("blank.jsonl", "\n\n".join(LINES)),
        ("extra.jsonl", "\n".join(json.dumps({**row, "id": 1}) for row in ROWS)),
        (
            "excel.CSV",
            "\ufeffid,Prompt,Completion\r\n\r\n" + "".join(f'1,{r["prompt"]}," w4 w5"\r\n,,\r\n' for r in ROWS),
        ),
        ("spaced.csv", "prompt, completion\n" + "".join(f'{r["prompt"]}, " w4 w5"\n' for r in ROWS)),
        ("spaced-too.csv", "completion, prompt\n" + "".join(f'" w4 w5", {r["prompt"]}\n' for r in ROWS)),
        ("german.csv", "prompt;completion\n  \n" + "".join(f"{r['prompt']}; w4 w5\n" for r in ROWS)),
        ("tabs.tsv", "prompt\tcompletion\n" + "".join(f"{r['prompt']}\t w4 w5\n" for r in ROWS)),
        ("array.json", json.dumps(ROWS, indent=2)),
    ],
    ids=lambda value: value[:14],
)
def test_files_as_people_save_them(quickstart, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert quickstart["read_task"](str(tmp_path / name)) == ROWS


@pytest.mark.parametrize("text", ["007", "None", "1e3", "true", "[1]", 'a, "b"\nc'])
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.json"])
def test_text_that_looks_like_something_else_stays_text(quickstart, tmp_path, name, text):
    rows, cell = [{"prompt": text, "completion": text}], text.replace('"', '""')
    contents = {"csv": f'prompt,completion\n"{cell}","{cell}"', "jsonl": json.dumps(rows[0]), "json": json.dumps(rows)}
    (tmp_path / name).write_text(contents[name.partition(".")[2]])
    assert quickstart["read_task"](str(tmp_path / name)) == rows


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"prompt,completion\na,b, and c", "2 fields in line 2"),
        (b"prompt,completion\n\na", "row 3, `completion`"),
        (b"Title\nprompt,completion\na,b", "starts with its header"),
        (b"prompt,completion\ncaf\xe9,b", "line 2 isn't UTF-8"),
    ],
)
def test_bad_tables_name_the_cause(quickstart, tmp_path, content, cause):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=f"bad.csv.*{cause}"):
        quickstart["read_task"](str(tmp_path / "bad.csv"))


def test_a_broken_array_names_the_line(quickstart, tmp_path):
    (tmp_path / "bad.json").write_text(f"[\n{LINES[0]}\n{LINES[1]}\n]")
    with pytest.raises(SystemExit, match="line 3 isn't JSON"):
        quickstart["read_task"](str(tmp_path / "bad.json"))


def test_a_data_set_by_name(quickstart, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_text("\n".join(LINES))
    assert quickstart["read_task"](str(tmp_path / "set")) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ("", "empty"),
        ('{"prompt": "w3", "completion": "2024-01-02"}', "is a date"),
        (LINES[0] + "\n" + LINES[1][:20], "line 2 isn't JSON"),
        ("prompt,completion\nw3,w4", "line 1 isn't JSON"),
        ('{"question": "a", "answer": "b"}', "question"),
        (LINES[0] + '\n\n{"prompt": "w3"}', "line 3, `completion`"),
        ('{"prompt": [{"role": "user"}], "completion": "w3"}', "line 1, `prompt`"),
    ],
)
def test_bad_files_name_the_cause(quickstart, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.jsonl").write_text(content)
    with pytest.raises(SystemExit, match=f"bad.jsonl.*{cause}"):
        quickstart["read_task"](str(tmp_path / "bad.jsonl"))
