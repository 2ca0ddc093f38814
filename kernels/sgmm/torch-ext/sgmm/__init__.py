"""SGMM: CUDA kernels for token-routed LoRA experts, in bf16 and fp16, on compute capability 8.0 and later.

Every function launches on PyTorch's current stream, reads its route from device memory, and can be captured in a CUDA
graph. With `chained=True` a kernel may start before the one ahead of it ends (sm_90 on), and read weights, banks, the
route and the cache meanwhile: so the first launch after anything that writes those must not be chained.
"""

from .attend import attend
from .delta import gated_delta
from .driver import KernelError, check_device
from .expand import sgmm_expand
from .gradients import expert_grads
from .groups import Groups, group_tokens
from .linear import sgmm_linear
from .merge import SegmentTable, sgmm_merge
from .mixture import mixture
from .norm import rms_norm, rms_norm_grad
from .operands import new_counters
from .packed import unpack
from .pick import pick_tokens
from .pointwise import cross_entropy, glu_grad, rotate_heads
from .route import route
from .shrink import hidden_shape, pack_again, sgmm_shrink
from .trees import find_likeliest, grow_trees, keep_paths, settle_trees

__all__ = [
    "Groups",
    "KernelError",
    "SegmentTable",
    "attend",
    "check_device",
    "cross_entropy",
    "expert_grads",
    "find_likeliest",
    "gated_delta",
    "glu_grad",
    "group_tokens",
    "grow_trees",
    "hidden_shape",
    "keep_paths",
    "mixture",
    "new_counters",
    "pack_again",
    "pick_tokens",
    "rms_norm",
    "rms_norm_grad",
    "rotate_heads",
    "route",
    "settle_trees",
    "sgmm_expand",
    "sgmm_linear",
    "sgmm_merge",
    "sgmm_shrink",
    "unpack",
]
