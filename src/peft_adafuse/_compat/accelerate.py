"""Accelerate's private names."""

from typing import Any

import torch
from accelerate.utils import has_offloaded_params


def offloaded_execution_device(module: Any) -> torch.device | None:
    """Where `module` runs, if its weights are offloaded."""
    return torch.device(module._hf_hook.execution_device) if has_offloaded_params(module) else None
