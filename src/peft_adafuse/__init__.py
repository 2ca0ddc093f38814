"""AdaFuse for PEFT: a mixture of LoRA experts that is routed once per token. Importing registers the tuner."""

from ._compat.peft import register_tuner
from .config import AdaFuseConfig
from .experts.compression import prune_experts, quantize_experts
from .experts.dropping import adapter_drop
from .experts.evaluation import evaluate_experts
from .experts.export import export_lora
from .experts.fitting.entry import fit_router
from .experts.freezing import add_fusion, freeze_experts
from .experts.importing.entry import from_loras
from .experts.judging import choose_experts
from .experts.library import add_expert, remove_expert, rename_expert
from .generate.batch.entry import patch_batching
from .generate.hook import last_decode, release_caches
from .model import AdaFuseModel
from .pool.expert_pool import ExpertPool
from .routing.choice import Fuse, Stack
from .saving.load import guard_loaders
from .saving.save import guard_savers
from .training.attaching import hook_trainers
from .training.fused.hooks import last_training_pass, set_fused_training
from .training.mixin import AdaFuseTrainerMixin
from .tuner.passes.each import forward_each
from .tuner.passes.recording import record_routing

__all__ = [
    "AdaFuseConfig",
    "AdaFuseModel",
    "AdaFuseTrainerMixin",
    "ExpertPool",
    "Fuse",
    "Stack",
    "adapter_drop",
    "add_expert",
    "add_fusion",
    "choose_experts",
    "evaluate_experts",
    "export_lora",
    "fit_router",
    "forward_each",
    "freeze_experts",
    "from_loras",
    "last_decode",
    "last_training_pass",
    "prune_experts",
    "quantize_experts",
    "record_routing",
    "release_caches",
    "remove_expert",
    "rename_expert",
    "set_fused_training",
]

register_tuner(AdaFuseConfig, AdaFuseModel)
guard_loaders()
guard_savers()
patch_batching()
hook_trainers()
