"""Writes an adapter beside its destination and then moves it in, so that a failed save leaves the last one whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from torch import nn

from .._compat.patches import patch
from .._compat.transformers import before_upload
from .._compat.wrapping import PendingCall
from ..tuner.checks import check_unedited
from ..tuner.state import adafuse_configs, find_state
from .card import CARD_NAME, write_card
from .routers import ROUTER_FILES, write_routers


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
    """An empty folder, whose files move to `destination` if the block ends well."""
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="_saving-", dir=destination) as scratch:
        staged = Path(scratch, destination.resolve().name)  # `push_to_hub=True` names the repo after the folder
        staged.mkdir()
        yield staged
        _move_files(staged, destination)


def _move_files(staged: Path, destination: Path) -> None:
    moves = {file: destination / file.relative_to(staged) for file in staged.rglob("*") if file.is_file()}
    for file, target in moves.items():
        target.parent.mkdir(exist_ok=True)
        with file.open("rb+") as written:
            os.fsync(written.fileno())
    for file, target in moves.items():
        file.replace(target)
        for name in ROUTER_FILES if target.name == CONFIG_NAME else ():
            if file.with_name(name) not in moves:
                target.with_name(name).unlink(missing_ok=True)  # an older save's
        if target.name == WEIGHTS_NAME:  # loaders would prefer an older save's safetensors
            target.with_name(SAFETENSORS_WEIGHTS_NAME).unlink(missing_ok=True)


def _update_card(call: PendingCall) -> None:
    call()
    write_card(call["self"], Path(call["output_dir"]), os.fspath(call["output_dir"]))


def _write_hub_card(pushed: Any, folder: str, repo: str, revision: str | None) -> None:
    if isinstance(pushed, nn.Module):
        write_card(pushed, Path(folder), repo, revision, on_hub=True)
