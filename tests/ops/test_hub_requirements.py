"""The Hub's requirements for a kernel, as far as they can be checked without Nix.

They are in `docs/source/kernel-requirements.md` of github.com/huggingface/kernels.
"""

import ast
import base64
import hashlib
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest

from peft_adafuse.ops import build

CHECKOUT = Path(__file__).parents[2]
KERNEL = CHECKOUT / "kernels" / "sgmm"
PACKAGE = KERNEL / "torch-ext" / "sgmm"
SETTINGS = tomllib.loads((KERNEL / "build.toml").read_text())


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: path.name)
def test_a_module_imports_only_torch_the_standard_library_and_its_neighbours(path):
    imported = set()
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names <= {"torch"}


def test_no_call_needs_python_3_10():
    """Ruff checks the syntax and the annotations against 3.9, but not these."""
    for path in PACKAGE.rglob("*.py"):
        assert not re.search(r"strict=|slots=|kw_only=|isinstance\([^()]* \| |pairwise|bit_count", path.read_text()), (
            path
        )


def test_all_lists_what_the_package_exports(sgmm):
    exported = {name for name, value in vars(sgmm).items() if callable(value) and not name.startswith("_")}
    assert exported == set(sgmm.__all__)


def test_the_builder_ships_the_files_and_metadata_that_the_wheel_does(tmp_path):
    variant = build.build(tmp_path)
    metadata, general = json.loads((variant / "metadata.json").read_text()), SETTINGS["general"]
    for key in ("name", "version", "license"):
        assert metadata[key] == general[key]
    assert metadata["id"].isidentifier() and [metadata["backend"]["type"]] == general["backends"]

    files = [path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.suffix[1:] for path in files} == set(SETTINGS["torch-noarch"]["pyext"])
    digests = {path.relative_to(PACKAGE).as_posix(): hashlib.sha256(path.read_bytes()).digest() for path in files}
    assert {name: base64.b64decode(digest) for name, digest in metadata["digest"]["files"].items()} == digests


def test_the_builders_own_parser_accepts_the_settings():
    rust = pytest.importorskip("kernels._rust", reason="`kernels` has the builder's parser from 0.17 on")
    assert rust.Build.open(KERNEL).general.backends == [rust.Backend.CUDA]


def test_all_that_runs_beside_the_token_is_pinned():
    workflow = (CHECKOUT / ".github" / "workflows" / "publish-kernel.yml").read_text()
    actions = re.findall(r"uses: (\S+)", workflow)
    assert actions and all(re.fullmatch(r".+@[0-9a-f]{40}", action) for action in actions)
    (builder,) = set(re.findall(r"github:[\w/.-]+", workflow + (KERNEL / "flake.nix").read_text()))
    assert re.fullmatch(r"github:huggingface/kernels/[0-9a-f]{40}", builder)
