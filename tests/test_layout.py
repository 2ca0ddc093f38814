"""What CONTRIBUTING.md and the site say about the package."""

import ast
import re
from collections import Counter
from pathlib import Path

import peft_adafuse

CHECKOUT = Path(__file__).parents[1]
PACKAGE = CHECKOUT / "src" / "peft_adafuse"


def test_imports_follow_the_map():
    table = (CHECKOUT / "CONTRIBUTING.md").read_text().partition("## The map")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    depth = {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for file in PACKAGE.rglob("[!_]*.py"):
        path = file.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(path):
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    assert depth[name.partition(".")[0]] >= depth[path[0]], f"{file} imports {name}"


def test_a_class_name_has_one_meaning():
    modules = (ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py"))
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_the_api_page_has_every_public_name():
    documented = re.findall(r"^::: peft_adafuse\.(\w+)", (CHECKOUT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(peft_adafuse.__all__)


def test_every_tutorial_includes_its_script():
    """The strict build misses a mistyped include, and shows it as code."""
    for page in sorted((CHECKOUT / "docs" / "tutorials").iterdir()):
        assert re.search(r'^```python title="(examples/\w+\.py)"\n--8<-- "\1"\n```', page.read_text(), re.M), page
