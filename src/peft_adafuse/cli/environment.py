"""`peft-adafuse env`: what a bug report needs."""

import importlib.metadata
import platform

import torch

from ..ops import loader

_PACKAGES = (
    *("peft-adafuse", "torch", "transformers", "peft", "accelerate", "kernels", "huggingface-hub", "safetensors"),
    *("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "cuda-bindings", "bitsandbytes", "torchao", "trl"),
)


def describe() -> str:
    facts = {"Platform": platform.platform(), "Python": platform.python_version()}
    facts |= {name: _version(name) for name in _PACKAGES}
    facts |= {"CUDA of torch": torch.version.cuda or "none", "Kernel source": loader.origin()}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        facts[f"GPU {index}"] = (
            f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        )
        facts[f"Kernels on GPU {index}"] = _kernels(torch.device("cuda", index))
    if not torch.cuda.is_available():
        facts |= {"GPU": "none that torch can use through CUDA", "Kernels": _kernels(torch.device("cpu"))}
    return "\n".join(f"- {name}: {value}" for name, value in facts.items())


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _kernels(device: torch.device) -> str:
    found = loader.kernels_for(device)
    return f"can't run: {found}" if isinstance(found, str) else f"can run ({found.__name__})"
