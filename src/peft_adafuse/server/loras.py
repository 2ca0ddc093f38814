"""What a pooled LoRA's folder says besides its weights: whether it can be served, its chat template, its end tokens."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ..chats.rendering import named_templates
from ..experts.importing.lora_options import LoraOptions
from ..experts.importing.lora_reader import naming
from ..experts.importing.sources import HubPath, LoraContents, LoraError, LoraFiles
from ..loading import end_tokens
from .vocabulary import Vocabulary

_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_TOKENIZER, _SPECIAL, _GENERATION = "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conventions:
    """How a LoRA was trained to chat, where its folder says so. The empty one stands for the base's own.

    Attributes:
        chat_templates: By name: `"default"`, and perhaps `"tool_use"`.
        special_tokens: Variables of the chat template, such as `eos_token`.
    """

    chat_templates: dict[str, str] = field(default_factory=dict)
    response_template: dict[str, Any] | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()


def inspect_lora(name: str, source: str, vocabulary: Vocabulary, max_rank: int) -> Conventions:
    """Check a LoRA's config, and read its conventions. Its weights and its tokenizer's vocabulary aren't read."""
    with naming(name, source):
        try:
            files = LoraFiles.find(source)
            _check_config(LoraContents(files, files.config.read_bytes(), weights=b"").parse_config(), max_rank)
            if files.commit is not None:
                _download(HubPath.parse(source), files.commit)
            return _read(files.config.parent, vocabulary)
        except OSError as error:
            raise LoraError(f"Its files can't be read: {error}") from error


def _check_config(config: dict[str, Any], max_rank: int) -> None:
    """`rank_pattern` may give every module a lower rank than `r`. Only the weights can tell."""
    rank, _ = LoraOptions(config).rank_and_scale()
    ranks = [value for value in (config.get("rank_pattern") or {}).values() if isinstance(value, int)] or [rank]
    if max(ranks) > max_rank:
        raise LoraError(f"It has rank {max(ranks)}, and `--max-rank` is {max_rank}.")


def _download(path: HubPath, commit: str) -> None:
    """Put the files beside the LoRA's own, in the Hub's cache."""
    for name in (_TEMPLATE, f"{_MORE_TEMPLATES}/tool_use.jinja", _TOKENIZER, _SPECIAL, _GENERATION):
        try:
            hf_hub_download(path.repo, name, subfolder=path.subfolder, revision=commit)
        except LocalEntryNotFoundError as error:
            if not constants.HF_HUB_OFFLINE:
                raise LoraError(f"The Hub can't be asked whether it has a {name}. Try again.") from error
            logger.warning("The Hub is turned off, and no %s of %s is cached, so the base's applies.", name, path.repo)
        except EntryNotFoundError:
            pass


def _read(folder: Path, vocabulary: Vocabulary) -> Conventions:
    def load(name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((folder / name).read_bytes())) if (folder / name).is_file() else {}
        except (ValueError, TypeError) as error:
            raise LoraError(f"Its {name} isn't a valid JSON object: {error}.") from error

    config, generation = load(_SPECIAL) | load(_TOKENIZER), load(_GENERATION)
    files = {file.stem: file for file in folder.glob(f"{_MORE_TEMPLATES}/*.jinja")}
    if (folder / _TEMPLATE).is_file():
        files["default"] = folder / _TEMPLATE
    try:
        templates = {name: file.read_text("utf-8-sig") for name, file in files.items()}
        templates = templates or named_templates(config.get("chat_template"))
        tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        ends = end_tokens(generation.get("eos_token_id"))
    except (ValueError, TypeError, KeyError) as error:
        raise LoraError(f"Its chat template or its special tokens are malformed: {error!r}.") from error
    if end := tokens.get("eos_token"):
        if (token := vocabulary.core.token_to_id(end)) is None:
            raise LoraError(f"Its tokenizer ends on {end!r}, and the base has no such token.")
        ends |= {token}
    return Conventions(templates, config.get("response_template"), tokens, ends)
