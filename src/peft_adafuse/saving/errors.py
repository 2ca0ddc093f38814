"""Puts the file's name, and the true cause, into the error of a load that fails."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError

from ..config import ConfigError

_OTHER_TYPE = re.compile(rb'"peft_type"\s*:\s*"(?!ADAFUSE")\w+"')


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
