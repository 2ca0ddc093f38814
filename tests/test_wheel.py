"""What users install: a wheel built from the sdist, used outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from peft_adafuse.ops import loader

CHECKOUT = Path(__file__).parents[1]
LOAD = "from peft_adafuse.ops import build, loader; print(build.SOURCE); print(loader.load_package().__name__)"


@pytest.mark.slow
@pytest.mark.network
def test_the_wheel_brings_the_kernel_and_no_top_level_package_but_ours(tmp_path):
    pytest.importorskip("build")
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT], check=True, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["peft_adafuse"]
    assert (site / "peft_adafuse" / "py.typed").is_file()

    environment = {**os.environ, "PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", LOAD], cwd=tmp_path, env=environment, text=True)
    source, content_hashed_name = printed.splitlines()[-2:]
    assert Path(source).is_relative_to(site) and content_hashed_name == loader.load_package().__name__
