"""Writes an adapter beside its destination and then moves it in, so that a failed save leaves the last one whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from peft.utils import CONFIG_NAME
from torch import nn

from .._compat.patches import patch
from .._compat.transformers import before_upload
from .._compat.wrapping import PendingCall
from ..tuner.checks import check_unedited
from ..tuner.state import adafuse_configs, find_state
from .card import CARD_NAME, write_card
from .errors import naming_unwritten_file
from .locking import locked, scratch_folder
from .reading import ADAPTER_FILES
from .routers import write_routers
from .switching import files_in, replace_files

_staging: ContextVar[tuple[Path, Path] | None] = ContextVar("staging", default=None)
"""The destination and the staged folder of the save that is being written."""


def guard_savers() -> None:
    patch("peft:PeftModel.save_pretrained", _save)
    patch("transformers:PreTrainedModel.save_pretrained", _save)
    patch("peft:PeftModel.create_or_update_model_card", _update_card)
    before_upload(_write_hub_card)


def _save(call: PendingCall) -> Any:
    model = call["self"]
    if not adafuse_configs(model) or not call["is_main_process"] or os.path.isfile(call["save_directory"]):
        return call()
    for adapter in adafuse_configs(model):
        check_unedited(find_state(model), adapter)
    destination = Path(call["save_directory"])
    with staging(destination) as staged:
        if (destination / CARD_NAME).is_file():
            shutil.copy(destination / CARD_NAME, staged)
        result = call(save_directory=str(staged))
        write_card(model, staged, str(destination))
        write_routers(model, staged)
    return result


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """An empty folder, whose files all move to `destination` in one step if the block ends well.

    A save to `destination` within the block joins this one. The lock is taken only for the move, since the ranks of a
    distributed run wait for each other while they write.
    """
    folder = Path(os.path.realpath(destination))
    if (outer := _staging.get()) is not None and outer[0] == folder:
        yield outer[1]
        return
    with naming_unwritten_file(destination, folder), scratch_folder(folder) as scratch:
        staged = scratch / folder.name  # `push_to_hub=True` names the repo after the folder
        staged.mkdir()
        with naming_unwritten_file(destination, staged), ExitStack() as stack:
            stack.callback(_staging.reset, _staging.set((folder, staged)))
            yield staged
        names = files_in(staged)
        adapters = [name.parent for name in names if name.name == CONFIG_NAME]
        with ExitStack() as stack:
            for place in (Path(), *adapters):
                stack.enter_context(locked(folder / place))
            replace_files(folder, staged, {place / name for place in adapters for name in ADAPTER_FILES} - set(names))


def _update_card(call: PendingCall) -> None:
    call()
    write_card(call["self"], Path(call["output_dir"]), os.fspath(call["output_dir"]))


def _write_hub_card(pushed: Any, folder: str, repo: str, revision: str | None) -> None:
    if isinstance(pushed, nn.Module):
        write_card(pushed, Path(folder), repo, revision, on_hub=True)
