"""A turn router apart from any adapter, for a pool or a fleet."""

import os
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from peft.utils import CONFIG_NAME

from ..routing.turn_fit import TurnFit
from ..saving.save import staging
from ..saving.turn_file import TURNS_NAME, read_turn_fit, write_turn_fit
from .importing.sources import HubPath, Source


def check_router_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} isn't a folder.")
    if (folder / CONFIG_NAME).exists():
        raise ValueError(f"{folder} holds an adapter, which would take this router for its own. Choose another folder.")


def save_turn_fit(fit: TurnFit, folder: Path) -> None:
    check_router_folder(folder)
    with staging(folder) as staged:
        write_turn_fit(fit, staged)


def find_turn_fit(source: Source, token: str | bool | None = None) -> TurnFit:
    """A mixture's folder will do too."""
    if not HubPath.may_be(source):
        if not (file := Path(source, TURNS_NAME)).is_file():
            raise ValueError(f"{source} isn't a folder with a {TURNS_NAME}. `peft-adafuse fit` makes one.")
        return read_turn_fit(file)
    repo, subfolder, revision = HubPath.parse(os.fspath(source))
    try:
        return read_turn_fit(
            Path(hf_hub_download(repo, TURNS_NAME, subfolder=subfolder, revision=revision, token=token))
        )
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
        raise ValueError(f"{source} isn't a folder, and the Hub has no {TURNS_NAME} there. {error}") from error
