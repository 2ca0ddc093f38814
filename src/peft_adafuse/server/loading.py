"""Finds and loads what the operator named. Nothing else is ever loaded."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from peft import PeftConfig, PeftModel
from peft.utils import CONFIG_NAME

from .._compat.server import TextLoader
from ..config import AdaFuseConfig
from ..experts.sources import HubPath
from ..pool.expert_pool import ExpertPool
from .settings import Settings

_ADAPTER_FILES = ("adapter_*", "tokenizer*", "*.jinja", "*tokens*.json", "vocab.*", "merges.txt")


class Sources(NamedTuple):
    """`adapter` is a folder, or `None` for a pool. `loader` reads the adapter's tokenizer, if it has one."""

    base: str
    adapter: Path | None
    loader: TextLoader

    @classmethod
    def find(cls, settings: Settings) -> "Sources":
        folder = None if settings.adapter is None else _folder(settings.adapter)
        base = settings.base
        if folder is not None:
            if not isinstance(config := PeftConfig.from_pretrained(str(folder)), AdaFuseConfig):
                raise ValueError(
                    f"{settings.adapter} isn't an AdaFuse adapter. Serve a LoRA with `--base BASE --lora NAME=SOURCE`."
                )
            if base is None and config.base_model_name_or_path:
                base = config.base_model_name_or_path + (f"@{config.revision}" if config.revision else "")
        if base is None:
            raise ValueError(f"{settings.adapter} doesn't name its base model. Pass `--base`.")
        return cls(base, folder, TextLoader(_own_tokenizer(folder), **settings.loading))

    def load(self, settings: Settings) -> tuple[Any, Any]:
        """The Transformers model with its adapter or pool, and the tokenizer."""
        model, tokenizer = self.loader.load_model_and_processor(self.base)
        if self.adapter is None:
            ExpertPool(model, settings.loras, max_resident=settings.max_resident, max_rank=settings.max_rank)
            return model, tokenizer
        if _own_tokenizer(self.adapter):
            _fit_to_tokenizer(model, tokenizer)
        PeftModel.from_pretrained(model, str(self.adapter))
        return model.eval(), tokenizer


def _folder(source: str) -> Path:
    if os.path.isdir(source):
        folder = Path(source)
    elif not HubPath.may_be(source):
        raise ValueError(f"{source} isn't a folder.")
    else:
        repo, subfolder, revision = HubPath.parse(source)
        patterns = [Path(subfolder, pattern).as_posix() for pattern in _ADAPTER_FILES]
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=patterns), subfolder)
    if not (folder / CONFIG_NAME).is_file():
        raise ValueError(f"{source} has no {CONFIG_NAME}.")
    return folder


def _own_tokenizer(adapter: Path | None) -> Path | None:
    return adapter if adapter is not None and (adapter / "tokenizer_config.json").is_file() else None


def _fit_to_tokenizer(model: Any, tokenizer: Any) -> None:
    """A chat template that was added in training may have brought tokens, and another one to end on."""
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    if (ends := end_tokens(model.generation_config)) and tokenizer.eos_token_id not in (None, *ends):
        model.generation_config.eos_token_id = [*ends, tokenizer.eos_token_id]


def end_tokens(config: Any) -> list[int]:
    ends = config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
