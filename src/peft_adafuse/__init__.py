"""AdaFuse for PEFT: a mixture of LoRA experts that is routed once per token. Importing registers the tuner."""

from ._compat.peft import register_tuner
from .config import AdaFuseConfig
from .hooks.state import record_routing
from .model import AdaFuseModel

__all__ = ["AdaFuseConfig", "AdaFuseModel", "record_routing"]

register_tuner(AdaFuseConfig, AdaFuseModel)
