"""benchmarks/tables.py, which writes the docs' tables of speeds."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("tables")


def test_the_pages_show_the_figures_of_the_data_file(tables):
    pages = {page.name: page.read_text() for page in tables.PAGES}
    assert tables.TABLE.search(pages["README.md"]) and tables.TABLE.search(pages["performance.md"])
    assert [name for name, text in pages.items() if tables.with_tables(text) != text] == []


def test_a_new_result_replaces_its_section_and_its_table(tables, tmp_path, monkeypatch):
    before = json.loads(tables.FIGURES.read_text())
    monkeypatch.setattr(tables, "FIGURES", shutil.copyfile(tables.FIGURES, tmp_path / "figures.json"))
    monkeypatch.setattr(tables, "PAGES", [page := tmp_path / "page.md"])
    page.write_text("Before.\n\n<!-- table: each -->\n\n| Old |\n|---|\n| 1 |\n\nAfter.\n")
    section = {"machine": {"device": "NVIDIA L40S"}, "five calls": 1250.4, "forward_each": 62.52}
    (result := tmp_path / "adapters.json").write_text(json.dumps({"each": section}))
    monkeypatch.setattr(sys, "argv", ["tables.py", str(result)])

    tables.main()

    table = "| Five calls, L40S | `forward_each` | Ratio |\n|---|---|---|\n| 1,250 ms | 62.5 ms | 0.05 |\n"
    assert page.read_text() == f"Before.\n\n<!-- table: each -->\n\n{table}\nAfter.\n"
    assert json.loads(tables.FIGURES.read_text()) == before | {"adapters": before["adapters"] | {"each": section}}


def test_a_table_that_is_partly_measured_again_names_both_runs(tables, tmp_path, monkeypatch):
    figures = json.loads(tables.FIGURES.read_text())
    figures["engine"]["requests"] = {"machine": {"device": "NVIDIA L40S"}, "routed": 2, "pooled": 1}
    figures["engine"]["stock_requests"] = {"machine": {"device": "NVIDIA A10"}, "commit": "abc1234", "base": 1}
    monkeypatch.setattr(tables, "FIGURES", tmp_path / "figures.json")
    tables.FIGURES.write_text(json.dumps(figures))
    assert "| L40S and A10 at abc1234 |" in tables.with_tables("<!-- table: requests -->\n\n")
