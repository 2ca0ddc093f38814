"""The names of an adapter's weights, in a model and in a file.

PEFT 0.21 finds them by module names, and so silently finds none once torch's checkpoint wrappers are in those names.
"""

import re
from collections.abc import Iterable

KEY_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_CONTAINERS = re.compile(r"^((module|base_model|model|language_model|text_model|transformer|decoder)\.)*")


def plain(key: str) -> str:
    """`key` as the bare base model would have it."""
    return _WRAPPERS.sub("", key).removeprefix(KEY_PREFIX)


def bare(name: str) -> str:
    """A module's name without the containers that model classes and Transformers releases put it in."""
    return _CONTAINERS.sub("", plain(name))


def own_keys(model_keys: Iterable[str], adapter: str) -> dict[str, str]:
    """The keys of all of `adapter`'s parts among `model_keys`, by their plain form without its name."""
    own = re.compile(rf"(.*\.adafuse_(?:A|B|router|edits|fusion))\.{re.escape(adapter)}(\.\w+)")
    return {plain(match[1] + match[2]): key for key in model_keys if (match := own.fullmatch(key))}
