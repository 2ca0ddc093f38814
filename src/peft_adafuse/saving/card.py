"""The model card's loading instructions. PEFT doesn't discover outside tuners, so they must show our import."""

import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from transformers import GenerationMixin
from transformers.models.auto import modeling_auto as auto

from ..config import AdaFuseConfig
from ..tuner.state import adafuse_configs, find_state

CARD_NAME = "README.md"
_START, _END = "<!-- peft-adafuse -->", "<!-- /peft-adafuse -->"
_SECTION = re.compile(rf"^{_START}\r?$.*?^{_END}\r?$", re.MULTILINE | re.DOTALL)


def write_card(model: Any, folder: Path, source: str, revision: str | None = None, *, on_hub: bool = False) -> None:
    """Add or refresh our section of the card in `folder`, for loading from `source`. The rest of the card is kept."""
    if not (configs := adafuse_configs(model)):
        return
    state = find_state(model)
    in_subfolders = [name for name in configs if (folder / name / CONFIG_NAME).is_file()]
    if in_subfolders and not (folder / CONFIG_NAME).is_file():
        adapter = subfolder = in_subfolders[0]
    else:  # PEFT puts "default" at the top, and Transformers the active adapter
        by_peft = model is not state.model and "default" in configs
        adapter, subfolder = "default" if by_peft else state.active_adapter() or next(iter(configs)), ""
    config = configs[adapter]
    vocabulary = state.model.get_input_embeddings().weight.shape[0] if _saves_more(folder / subfolder) else None
    arguments = _call_arguments(source, revision=revision, subfolder=subfolder)
    section = _section(config, _loader_of(state.model), arguments, vocabulary)

    path = folder / CARD_NAME
    card = ModelCard.load(path) if path.is_file() else ModelCard("---\nlibrary_name: peft\n---\n")
    card.data["library_name"] = "peft"
    card.data["tags"] = sorted({*(card.data.get("tags") or ()), "adafuse"})
    base = config.base_model_name_or_path or None
    card.data["base_model"] = None if on_hub and base and os.path.isdir(base) else base  # the Hub refuses a path
    text, replaced = _SECTION.subn(lambda _: section, card.text, count=1)
    card.text = text if replaced else f"\n{section}\n{text}"
    card.save(path)


def _loader_of(base: Any) -> str:
    """The name in `transformers` that loads the class of `base`. Remote code goes through `AutoModelForCausalLM`."""
    kinds = (kind for kind in type(base).__mro__ if kind.__module__.startswith("transformers.models."))
    name = next((kind.__name__ for kind in kinds if issubclass(kind, GenerationMixin)), None)
    if name is None or name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return "AutoModelForCausalLM"
    return "AutoModelForImageTextToText" if name in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values() else name


def _saves_more(folder: Path) -> bool:
    """Whether the weights go beyond experts and router, and so may hold embeddings that were resized."""
    if not (file := folder / SAFETENSORS_WEIGHTS_NAME).is_file():
        return False
    with file.open("rb") as stream:  # only the header: its length, then JSON
        keys = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
    return any(".adafuse_" not in key for key in keys.keys() - {"__metadata__"})


def _call_arguments(first: str, **keywords: str | None) -> str:
    """Users' text appears only as Python literals, which can't start a line, and so can't leave the code block."""
    return ", ".join([repr(first), *(f"{name}={value!r}" for name, value in keywords.items() if value)])


def _section(config: AdaFuseConfig, loader: str, adapter_arguments: str, vocabulary: int | None) -> str:
    base_arguments = _call_arguments(config.base_model_name_or_path or "path/to/base-model", revision=config.revision)
    kind = "LoRA" if config.expert_type == "lora" else "bottleneck"
    routing = f"one router picks {config.top_k} for each token"
    if config.route_by == "turn":
        routing = "a router picks one for each turn of a chat"
    lines = [
        _START,
        "## AdaFuse adapter",
        "",
        f"A mixture of {config.num_experts} {kind} experts, of which {routing}. "
        "Loading it needs the `peft-adafuse` package.",
        "",
        "```python",
        "import peft_adafuse  # registers the adapter type with PEFT",
        "from peft import PeftModel",
        f"from transformers import {loader}",
        "",
        f"base = {loader}.from_pretrained({base_arguments})",
        *([f"base.resize_token_embeddings({vocabulary})"] if vocabulary else []),
        f"model = PeftModel.from_pretrained(base, {adapter_arguments})",
        f"# To pin an expert: model.generate(..., experts={config._names[0]!r})",
        "```",
        _END,
    ]
    return "\n".join(lines)
