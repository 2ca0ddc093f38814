"""Has a resumed run freeze the experts that its checkpoint froze, so that it makes the same optimizer."""

from pathlib import Path
from typing import Any

from peft import PeftConfig
from peft.utils import CONFIG_NAME

from ..config import AdaFuseConfig
from ..tuner.state import State


def note_frozen(state: State, adapter: str, checkpoint: str | Path) -> None:
    """FSDP's sharded checkpoints have no configuration."""
    config, folder = state.config(adapter), _folder(checkpoint, adapter)
    if config.frozen_experts and not (folder / CONFIG_NAME).exists():
        config.save_pretrained(str(folder))


def freeze_as_saved(state: State, adapter: str, checkpoint: str | Path) -> None:
    """Under FSDP and DeepSpeed, `Trainer` reads only the weights, and after it has made the optimizer."""
    if not ((folder := _folder(checkpoint, adapter)) / CONFIG_NAME).is_file():
        return
    live, saved = state.config(adapter), PeftConfig.from_pretrained(str(folder))
    if isinstance(saved, AdaFuseConfig) and saved._names == live._names and saved.expert_bits == live.expert_bits:
        state.freeze_like(adapter, saved)


def keep_in_optimizer(state: State, adapter: str, optimizer: Any) -> None:
    """An optimizer from before `freeze_experts` has the banks, so the one that resumes it must get them too."""
    config = state.config(adapter)
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    banks = (bank for layer in state.layers if layer.has_experts(adapter) for bank in layer.banks(adapter))
    if config.experts_frozen and any(id(bank.weight) in held for bank in banks):
        state.freeze(adapter, False, list(range(config.num_experts)))


def _folder(checkpoint: str | Path, adapter: str) -> Path:
    return Path(checkpoint) if adapter == "default" else Path(checkpoint, adapter)
