"""Takes all of an adapter's files from one save, before PEFT and Transformers would read them one by one."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download, resolve_revision
from huggingface_hub.errors import EntryNotFoundError
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME

from .files import held, read_together, read_whole
from .locking import finish_stopped_save
from .turn_file import TURNS_NAME

SUMMARIES_NAME = "router_summaries.safetensors"
ADAPTER_FILES = (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME, SUMMARIES_NAME, TURNS_NAME)
HUB_OPTIONS = ("subfolder", "revision", "cache_dir", "token", "local_files_only", "force_download")


class Save(NamedTuple):
    """One save's files by name, whose contents `read_whole` gives. There are none for another type of adapter."""

    source: str
    files: dict[str, Path]

    def weights(self, asked: str) -> Path:
        """The file that a loader `asked` for, unless it saw a newer save in the other format."""
        for name in (Path(asked).name, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME):
            if name in self.files:
                return self.files[name]
        raise OSError(f"{self.source} changed while it was loaded, or the Hub didn't tell its commit. Try again.")


current_save: ContextVar[Save | None] = ContextVar("current_save", default=None)


def location(source: Any, subfolder: str | None) -> str:
    return os.path.join(source, subfolder) if subfolder else os.fspath(source)


@contextmanager
def one_save(source: Any, options: Mapping[str, Any] | None = None, is_ours: bool = False) -> Iterator[Save]:
    """Within the block, every load from `source` gets the save that is there now.

    Args:
        source: A folder or a repository.
        options: May have any of `HUB_OPTIONS`.
        is_ours: The files are for an AdaFuse adapter, whatever their configuration says.
    """
    given = {name: value for name in HUB_OPTIONS if (value := (options or {}).get(name)) is not None}
    where = location(source, given.get("subfolder"))
    if (save := current_save.get()) is not None and save.source == where:
        yield save
        return
    contents = _in_folder(Path(where), is_ours) if os.path.isdir(source) else _on_hub(str(source), given, is_ours)
    save = Save(where, {file.name: file for file in contents})
    outer_save, outer_files = current_save.set(save), held.set(contents)
    try:
        yield save
    finally:
        current_save.reset(outer_save)
        held.reset(outer_files)


def _in_folder(folder: Path, is_ours: bool) -> dict[Path, bytes]:
    finish_stopped_save(folder)
    if not (is_ours or _is_our_config(folder / CONFIG_NAME)):
        return {}
    return read_together([folder / name for name in ADAPTER_FILES])


def _on_hub(repo: str, options: dict[str, Any], is_ours: bool) -> dict[Path, bytes]:
    asking = {name: value for name, value in options.items() if name not in ("subfolder", "force_download")}
    try:
        options = options | {"revision": resolve_revision(repo, **asking)}  # a branch could move between downloads
        if not (is_ours or _is_our_config(Path(hf_hub_download(repo, CONFIG_NAME, **options)))):
            return {}
    except Exception:
        if is_ours:
            raise
        return {}  # the loader meets this too, and reports it in its own words
    files: dict[str, Path] = {}
    for name in ADAPTER_FILES:
        if name == WEIGHTS_NAME and SAFETENSORS_WEIGHTS_NAME in files:
            continue
        with suppress(EntryNotFoundError):
            files[name] = Path(hf_hub_download(repo, name, **options))
    return {file: read_whole(file) for file in files.values()}


def _is_our_config(file: Path) -> bool:
    try:
        return json.loads(file.read_bytes())["peft_type"] == "ADAFUSE"
    except (OSError, ValueError, KeyError, TypeError):
        return False
