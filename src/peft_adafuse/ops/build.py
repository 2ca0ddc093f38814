"""Lays the kernel's source out as a Hub build. `python -m peft_adafuse.ops.build FOLDER` makes a folder to try."""

import argparse
import base64
import hashlib
import json
from pathlib import Path

VERSION = 2
_IN_WHEEL = Path(__file__).parent / "_sgmm"
SOURCE = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "kernels" / "sgmm" / "torch-ext" / "sgmm"


def build(folder: Path) -> Path:
    """Write the one variant, `build/torch-cuda`, under `folder`, and return its path. Nothing needs compiling."""
    variant = folder / "build" / "torch-cuda"
    variant.mkdir(parents=True)
    digests = {}
    for path in sorted(SOURCE.rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh"):
            name, content = path.relative_to(SOURCE).as_posix(), path.read_bytes()
            (variant / name).parent.mkdir(exist_ok=True)
            (variant / name).write_bytes(content)
            digests[name] = base64.b64encode(hashlib.sha256(content).digest()).decode()
    metadata = {
        "name": "sgmm",
        "id": f"_sgmm_cuda_{hashlib.sha256(repr(digests).encode()).hexdigest()[:12]}",
        "version": VERSION,
        "license": "Apache-2.0",
        "python-depends": [],
        "backend": {"type": "cuda"},
        "digest": {"algorithm": "sha256", "files": digests},
    }
    (variant / "metadata.json").write_text(json.dumps(metadata, indent=2))
    return variant


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the SGMM kernel in the layout of a Hub kernel repository.")
    parser.add_argument("folder", type=Path, help="where to create build/torch-cuda, which must not exist yet")
    print(build(parser.parse_args().folder))
