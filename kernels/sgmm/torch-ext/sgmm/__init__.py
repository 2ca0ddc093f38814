"""SGMM: CUDA kernels for token-routed LoRA experts, in bf16 and fp16, on compute capability 8.0 and later.

Every function launches on PyTorch's current stream, reads its route from device memory, and can be captured in a CUDA
graph. With `chained=True` a kernel may start before the one ahead of it ends (sm_90 on), and read weights, banks, the
route and the cache meanwhile: so the first launch after anything that writes those must not be chained.
"""

from .attend import attend
from .delta import gated_delta
from .driver import KernelError, check_device
from .grouped import group_tokens, sgmm_expand, sgmm_shrink
from .linear import sgmm_linear
from .merge import SegmentTable, sgmm_merge
from .mixture import mixture
from .norm import rms_norm
from .operands import new_counters
from .packed import unpack
from .route import route

__all__ = [
    "KernelError",
    "SegmentTable",
    "attend",
    "check_device",
    "gated_delta",
    "group_tokens",
    "mixture",
    "new_counters",
    "rms_norm",
    "route",
    "sgmm_expand",
    "sgmm_linear",
    "sgmm_merge",
    "sgmm_shrink",
    "unpack",
]
