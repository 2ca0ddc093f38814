"""Finds and loads the model that a command line names."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download
from peft import PeftConfig, PeftModel
from peft.utils import CONFIG_NAME
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from .config import AdaFuseConfig
from .experts.importing.sources import HubPath
from .saving.locking import finish_stopped_save

_ADAPTER_FILES = (
    "adapter_*",
    "*router*.safetensors",
    "tokenizer*",
    "*.jinja",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
)
_QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "bnb-4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "bnb-8bit": {"load_in_8bit": True},
}


@dataclass(frozen=True)
class Loading:
    """How the base model is loaded."""

    device: str
    dtype: str
    attn_implementation: str | None
    quantization: str | None
    trust_remote_code: bool


class Sources(NamedTuple):
    """Where the base and the adapter are. `adapter` is a folder, if there is one.

    Attributes:
        named_base: What the adapter called its base, if `base` was taken from that.
    """

    base: str
    adapter: Path | None
    loading: Loading
    named_base: str | None = None

    @classmethod
    def find(cls, adapter: str | None, base: str | None, loading: Loading) -> "Sources":
        _dtype(loading.dtype)
        folder, named_base = None if adapter is None else _folder(adapter), None
        if folder is not None:
            config = read_adapter_config(folder, adapter)
            if base is None and (named_base := config.base_model_name_or_path):
                base = named_base + (f"@{config.revision}" if config.revision else "")
        if base is None:
            raise ValueError(f"{adapter} doesn't name its base model. Pass `--base`.")
        return cls(base, folder, loading, named_base)

    def load_tokenizer(self) -> Any:
        """The adapter's, if it has one. Never a processor, which would fetch the images that a request names."""
        repo, options = self._where(str(self.adapter) if self.has_own_tokenizer else self.base)
        return AutoTokenizer.from_pretrained(repo, **options)

    def load_adapted(self, tokenizer: Any) -> PeftModel:
        base = self.load_base()
        if self.has_own_tokenizer:
            _fit_to_tokenizer(base, tokenizer)
        model = PeftModel.from_pretrained(base, str(self.adapter)).eval()
        if self.named_base not in (None, now := model.active_peft_config.base_model_name_or_path):
            raise ValueError(
                f"{self.adapter} was saved anew for {now} while {self.base} loaded. Run the command again."
            )
        return model

    @property
    def has_own_tokenizer(self) -> bool:
        return self.adapter is not None and (self.adapter / "tokenizer_config.json").is_file()

    @property
    def base_revision(self) -> str | None:
        return self._where(self.base)[1].get("revision")

    def _where(self, source: str) -> tuple[str, dict[str, Any]]:
        """The arguments of `from_pretrained` for a folder or `org/repo[@revision]`, with an optional `:file.gguf`."""
        options: dict[str, Any] = {"trust_remote_code": self.loading.trust_remote_code}
        if source.endswith(".gguf") and ":" in source:
            source, _, options["gguf_file"] = source.rpartition(":")
        if "@" in source and not os.path.exists(source):
            source, _, options["revision"] = source.partition("@")
        return source, options

    def load_base(self, variant: Callable[[type], Any] = lambda kind: kind) -> Any:
        """As the class that it was saved from, which has every module that an adapter may change.

        `variant` may make a subclass of that.
        """
        loading, (repo, options) = self.loading, self._where(self.base)
        saved_as = AutoConfig.from_pretrained(repo, **options).architectures or [""]
        if loading.quantization is not None:
            options["quantization_config"] = BitsAndBytesConfig(**_QUANTIZATIONS[loading.quantization])
        model = variant(getattr(transformers, saved_as[0], AutoModelForCausalLM)).from_pretrained(
            repo,
            dtype=_dtype(loading.dtype),
            device_map=int(loading.device) if loading.device.isdigit() else loading.device,
            attn_implementation=loading.attn_implementation,
            **options,
        )
        if loading.quantization == "bnb-4bit":
            _compute_in_own_dtype(model)
        return model


def read_adapter_config(
    folder: Path, source: Any = None, advice: str = "Name a LoRA as in `--base BASE --lora NAME=SOURCE`."
) -> AdaFuseConfig:
    if not isinstance(config := PeftConfig.from_pretrained(str(folder)), AdaFuseConfig):
        raise ValueError(f"{source or folder} isn't an AdaFuse adapter. {advice}")
    return config


def end_tokens(value: int | list[int] | None) -> frozenset[int]:
    """From a generation config's `eos_token_id`."""
    return frozenset([value] if isinstance(value, int) else map(int, value or ()))


def _dtype(name: str) -> torch.dtype | str:
    if name != "auto" and not isinstance(getattr(torch, name, None), torch.dtype):
        raise ValueError(f"`--dtype` takes auto, or one of PyTorch's such as bfloat16; got {name!r}.")
    return getattr(torch, name, name)


def _compute_in_own_dtype(model: Any) -> None:
    """bitsandbytes computes in fp32 by default, and the dtype that `auto` stands for is known only after loading."""
    model.config.quantization_config.bnb_4bit_compute_dtype = model.dtype
    for layer in model.modules():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = model.dtype


def _folder(source: str) -> Path:
    if os.path.isdir(source):
        finish_stopped_save(folder := Path(source))
    elif not HubPath.may_be(source):
        raise ValueError(f"{source} isn't a folder.")
    else:
        repo, subfolder, revision = HubPath.parse(source)
        patterns = [Path(subfolder, pattern).as_posix() for pattern in _ADAPTER_FILES]
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=patterns), subfolder)
    if not (folder / CONFIG_NAME).is_file():
        raise ValueError(f"{source} has no {CONFIG_NAME}.")
    return folder


def _fit_to_tokenizer(model: Any, tokenizer: Any) -> None:
    """A chat template that was added in training may have brought tokens, and another one to end on."""
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    if (ends := end_tokens(model.generation_config.eos_token_id)) and tokenizer.eos_token_id is not None:
        model.generation_config.eos_token_id = sorted({*ends, tokenizer.eos_token_id})
