"""Finds and reads a LoRA's two files, in a folder or on the Hub."""

import hashlib
import json
import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError
from torch import Tensor

from ...saving.files import parse_weights, read_together
from ...saving.locking import finish_stopped_save

Source = str | os.PathLike[str]
"""A folder, or `org/repo[/subfolder][@revision]` on the Hub."""

MLX_WEIGHTS_NAME = "adapters.safetensors"
_WEIGHTS_NAMES = (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME, MLX_WEIGHTS_NAME)
_GGUF = "It is in llama.cpp's GGUF format, which isn't read. Use the PEFT folder that it was converted from."
_MERGED = (
    f"The folder has no {CONFIG_NAME}. It holds a whole model, perhaps with a LoRA merged in, and a merged model can't "
    "be an expert. Use the folder of the LoRA itself."
)


class LoraError(ValueError):
    """A LoRA can't be found, read or used exactly."""


def check_source(name: Any, source: Any) -> None:
    if not (isinstance(name, str) and name and isinstance(source, str | os.PathLike)):
        raise TypeError(f"A LoRA needs a name and a folder or repository; got {name!r} and {source!r}.")


class HubPath(NamedTuple):
    """The parts of `org/repo[/subfolder][@revision]`."""

    repo: str
    subfolder: str
    revision: str | None

    @staticmethod
    def may_be(source: Source) -> bool:
        return not (isinstance(source, os.PathLike) or os.path.exists(source) or source.startswith((".", "/", "~")))

    @classmethod
    def parse(cls, source: str) -> "HubPath":
        path, _, revision = source.partition("@")
        parts = path.rstrip("/").split("/")
        return cls("/".join(parts[:2]), "/".join(parts[2:]), revision or None)


class LoraFiles(NamedTuple):
    """Where a LoRA's two files are on this machine, and their commit if they came from the Hub."""

    config: Path
    weights: Path
    commit: str | None

    @classmethod
    def find(cls, source: Source, token: str | bool | None = None) -> "LoraFiles":
        if os.path.isdir(source):
            return cls._in_folder(Path(source))
        if os.fspath(source).lower().endswith(".gguf"):
            raise LoraError(_GGUF)
        if not HubPath.may_be(source):
            raise LoraError("It isn't a folder.")
        try:
            return cls._on_hub(HubPath.parse(str(source)), token)
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
            raise LoraError(
                "It isn't a folder, and no LoRA could be fetched from the Hub under that name, as in "
                "`org/repo[/subfolder][@revision]`. A private repository needs `hf auth login` or `token=`, and one "
                f"with only GGUF files or a merged model holds no LoRA that can be read. {error}"
            ) from error

    @classmethod
    def _in_folder(cls, folder: Path) -> "LoraFiles":
        finish_stopped_save(folder)
        inner = sorted(str(file.parent) for file in folder.glob(f"*/{CONFIG_NAME}"))
        if not inner and not any((folder / name).is_file() for name in _WEIGHTS_NAMES):
            if any(folder.glob("*.gguf")):
                raise LoraError(_GGUF)
            if (folder / "config.json").is_file():
                raise LoraError(_MERGED)
        if not (folder / CONFIG_NAME).is_file():
            raise LoraError(f"The folder has no {CONFIG_NAME}." + (f" These do: {inner}." if inner else ""))
        for name in _WEIGHTS_NAMES:
            if (folder / name).is_file():
                return cls(folder / CONFIG_NAME, folder / name, None)
        raise LoraError(f"The folder has neither {' nor '.join(_WEIGHTS_NAMES)}.")

    @classmethod
    def _on_hub(cls, path: HubPath, token: str | bool | None) -> "LoraFiles":
        where: dict[str, Any] = {"repo_id": path.repo, "subfolder": path.subfolder, "token": token}
        config = Path(hf_hub_download(filename=CONFIG_NAME, revision=path.revision, **where))
        commit = config.parents[len(Path(path.subfolder).parts)].name  # a branch could move between the two downloads
        for name in _WEIGHTS_NAMES[:-1]:
            with suppress(EntryNotFoundError):
                return cls(config, Path(hf_hub_download(filename=name, revision=commit, **where)), commit)
        return cls(config, Path(hf_hub_download(filename=_WEIGHTS_NAMES[-1], revision=commit, **where)), commit)

    def read(self) -> "LoraContents":
        try:
            contents = read_together([self.config, self.weights])
        except OSError as error:
            raise LoraError(f"Its files can't be read: {error}") from error
        if len(contents) < 2:
            raise LoraError("Its files can't be read: one has been removed.")
        return LoraContents(self, contents[self.config], contents[self.weights])


class LoraContents(NamedTuple):
    """The bytes of a LoRA's files. Its version and its weights both come from these, whatever happens on the disk."""

    files: LoraFiles
    config: bytes
    weights: bytes

    def version(self) -> str:
        """The Hub's commit, or a hash of the two files."""
        if self.files.commit is not None:
            return self.files.commit
        digest = hashlib.sha256(self.config)
        digest.update(self.weights)
        return f"sha256:{digest.hexdigest()}"

    def parse_config(self) -> dict[str, Any]:
        try:
            config = json.loads(self.config)
        except ValueError as error:
            raise LoraError(f"{CONFIG_NAME} isn't valid JSON: {error}.") from error
        if not isinstance(config, dict):
            raise LoraError(f"{CONFIG_NAME} doesn't hold a JSON object.")
        return config

    def parse_weights(self) -> dict[str, Tensor]:
        name = self.files.weights.name
        try:
            weights = parse_weights(self.files.weights, self.weights)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError) as error:
            raise LoraError(
                f"{name} is truncated, is a Git LFS pointer, or holds objects other than tensors, which "
                "are never loaded."
            ) from error
        if not isinstance(weights, dict) or not all(isinstance(tensor, Tensor) for tensor in weights.values()):
            raise LoraError(f"{name} doesn't hold a dict of tensors.")
        return weights
