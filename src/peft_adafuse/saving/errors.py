"""Puts the file's name, and the true cause, into the error of a load or a save that fails."""

import errno
import io
import json
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError

from ..config import ConfigError
from .switching import SCRATCH

_OTHER_TYPE = re.compile(rb'"peft_type"\s*:\s*"(?!ADAFUSE")\w+"')
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class LoadError(ValueError):
    """A `ConfigError` or `WeightsError`, with the name of its file."""


def naming(folder: str | None, error: Exception) -> LoadError:
    files = [os.path.join(folder or "", name) for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME)]
    config, safetensors, pickled = files
    weights = pickled if os.path.exists(pickled) and not os.path.exists(safetensors) else safetensors
    cause = str(error)
    if isinstance(error, SafetensorError):
        cause = f"The file is truncated, or isn't in the safetensors format ({error})."
    elif isinstance(error, KeyError):  # PEFT looks up `modules_to_save` before our checks run
        cause = f"Some weights are missing: {error}."
    return LoadError(f"Can't load {config if isinstance(error, ConfigError) else weights}. {cause}")


@contextmanager
def naming_unreadable_config(folder: str | None) -> Iterator[None]:
    """Explain PEFT's failure on a configuration that tells no type. A file that names another type keeps its error."""
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        if (file := Path(folder or "", CONFIG_NAME)).is_file():
            contents = file.read_bytes()
        elif isinstance(error, json.JSONDecodeError):  # from the Hub
            contents = error.doc.encode()
        else:
            raise
        if _OTHER_TYPE.search(contents) or (cause := _why_unreadable(contents)) is None:
            raise
        raise naming(folder, ConfigError(cause)) from error


def check_config(file: Path, needs_base: bool) -> None:
    """Refuse what Transformers would trip over. A file that names another type keeps the error that it gets there."""
    if _OTHER_TYPE.search(contents := file.read_bytes()):
        return
    cause = _why_unreadable(contents)
    if cause is None and needs_base and not isinstance(json.loads(contents).get("base_model_name_or_path"), str):
        cause = "It has no `base_model_name_or_path`. Load the base model, and pass it to `PeftModel.from_pretrained`."
    if cause is not None:
        raise naming(str(file.parent), ConfigError(cause))


@contextmanager
def naming_unwritten_file(destination: Path, written: Path) -> Iterator[None]:
    """Turn a failure to write below `written` into an `OSError` with its cause and its file in `destination`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename is not None:
            file = Path(os.fsdecode(error.filename))
        else:
            file = _file_in_use(error, written)
        code = _error_code(error, file)
        if code is None or not file.is_relative_to(written) or (file == written and code not in _NO_ROOM):
            raise
        name = Path() if file.is_relative_to(written / SCRATCH.parts[0]) else file.relative_to(written)
        raise OSError(code, os.strerror(code), str(destination / name)) from error


def _file_in_use(error: Exception, folder: Path) -> Path:
    """No library's error for a failed write has the file's name. The innermost call that knows a file there does."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        values = list(frame.f_locals.values())
        values += [getattr(value, "name", None) for value in values if isinstance(value, io.IOBase)]
        for path in (Path(value) for value in reversed(values) if isinstance(value, str | Path)):
            if path.is_relative_to(folder) and not os.path.isdir(path):
                return path
    return folder


def _error_code(error: Exception, file: Path) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    if found := _RUST_ERROR.search(str(error)):  # safetensors and tokenizers
        return int(found[1])
    if isinstance(error, RuntimeError) and file.name == WEIGHTS_NAME:  # `torch.save` tells no cause, so meet it again
        try:
            with file.open("ab") as stream:
                stream.write(bytes(2**20))
        except OSError as again:
            return again.errno
    return None


def _why_unreadable(contents: bytes) -> str | None:
    try:
        config = json.loads(contents.decode())
    except UnicodeDecodeError:
        return "The file isn't UTF-8. Save it as that, without a byte order mark."
    except json.JSONDecodeError as error:
        return f"The file isn't valid JSON: {error}." if contents.strip() else "The file is empty."
    if not isinstance(config, dict):
        return "The file doesn't hold a JSON object."
    return None if config.get("peft_type") == "ADAFUSE" else 'The file has no `peft_type`, such as "ADAFUSE".'
