"""Reads background.toml."""

import importlib.resources
import tomllib


def background() -> dict[str, list[list[str]]]:
    """The texts of each kind of `"requests"`, `"follow_ups"` and `"documents"`."""
    groups = tomllib.loads((importlib.resources.files(__package__) / "background.toml").read_text("utf-8"))
    return {group: [texts.strip().splitlines() for texts in kinds.values()] for group, kinds in groups.items()}
