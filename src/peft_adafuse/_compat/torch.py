"""PyTorch's private names, and the difference between its versions' CUDA graphs."""

import contextlib
import weakref
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import nn

from .patches import upstream


def forward_hooks(module: nn.Module) -> list[Any]:
    before, after = module._forward_pre_hooks, module._forward_hooks
    return [*before.values(), *after.values()] if before or after else []


def backward_hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The live dicts."""
    return [module._backward_pre_hooks, module._backward_hooks]


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Like `modules()`, but several times faster, and a shared module appears once for each parent."""
    found = [root]
    for module in found:
        if children := module._modules:
            found += [child for child in children.values() if child is not None]
    return found


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Like `parameters(recurse=False)` and `buffers(recurse=False)`, which are several times slower."""
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def registries(module: nn.Module, children_only: bool) -> list[dict[Any, Any]]:
    """The live dicts that hold a module's children and tensors. compressed-tensors wraps two of them."""
    if children_only:
        return [module._modules]
    tensors = (getattr(table, "offloaded_values", table) for table in (module._parameters, module._buffers))
    return [module._modules, *tensors]


def forward_hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def with_children(module: nn.Module, children: dict[str, nn.Module]) -> nn.Module:
    """A shallow copy of `module` in which these children are replaced."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules={**module._modules, **children}, _compiled_call_impl=None)
    return twin


def is_flattened(model: nn.Module) -> bool:
    """Whether FSDP1 or DeepSpeed has wrapped `model`, whose optimizer then gets shards or copies of its weights."""
    hooks = (hook for module in all_modules(model) for hook in forward_hooks(module))
    if any(getattr(hook, "__module__", "").startswith("deepspeed.") for hook in hooks):
        return True
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in ("_fsdp_flattened", "_hp_mapping"))


def clone_tensors(nested: Any) -> Any:
    return upstream("torch.utils._pytree:tree_map_only")(torch.Tensor, torch.clone, nested)


def add_each(left: list[torch.Tensor], right: list[torch.Tensor]) -> list[torch.Tensor]:
    """Several sums in one launch."""
    return [left[0] + right[0]] if len(left) == 1 else list(torch._foreach_add(left, right))


def flash_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, starts: torch.Tensor, longest: int, scale: float, window: Any
) -> torch.Tensor:
    """Causal, on `[tokens, heads, dim]`. `varlen_attn` calls the same operator, at more cost to the host."""
    sizes = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    operator = torch.ops.aten._flash_attention_forward.default
    return operator(q, k, v, starts, starts, longest, longest, 0.0, True, False, scale=scale, **sizes)[0]


class Graph(Protocol):
    def replay(self) -> None: ...

    def pool(self) -> Any:
        """The private memory pool that holds the graph's tensors."""


def capture(work: Callable[[], None], device: torch.device, sibling: Graph | None = None) -> Graph:
    """Record the kernels that `work` launches on the current stream.

    Before 2.13, `torch.cuda.CUDAGraph` marks the device's random generator as capturing. Every other thread that draws
    a number meanwhile fails, and after a failed capture all do, for good. So there we ask the driver ourselves.

    Args:
        sibling: A graph that never runs at the same time as this one. The two share their memory pool.
    """
    pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
    if torch.__version__ < "2.13" and torch.version.cuda and find_spec("cuda") and find_spec("cuda.bindings"):
        return _DriverGraph(work, device, pool)
    return _capture_with_torch(work, device, pool)


def _capture_with_torch(work: Callable[[], None], device: torch.device, pool: Any) -> Graph:
    graph = torch.cuda.CUDAGraph()
    try:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        work()
    except BaseException:
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        with contextlib.suppress(RuntimeError):  # `capture_end` skips this when the capture was invalid
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise
    graph.capture_end()
    return graph


class _DriverGraph:
    """A CUDA graph whose tensors live in a private pool of PyTorch's allocator, as those of its own graphs do."""

    def __init__(self, work: Callable[[], None], device: torch.device, pool: Any) -> None:
        from cuda.bindings import driver

        self.device, self._pool = device, pool
        stream = torch.cuda.current_stream(device).cuda_stream
        torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, device.index, pool).atexit = False
        try:
            _checked(*driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            work()
        finally:
            status, graph = driver.cuStreamEndCapture(stream)
            torch._C._cuda_endAllocateToPool(device.index, pool)
            if not int(status):
                weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        _checked(status)
        self.executable = _checked(*driver.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, driver.cuGraphExecDestroy, self.executable).atexit = False

    def pool(self) -> Any:
        return self._pool

    def replay(self) -> None:
        from cuda.bindings import driver

        with torch.cuda.device(self.device):
            _checked(*driver.cuGraphLaunch(self.executable, torch.cuda.current_stream().cuda_stream))


def _checked(status: Any, value: Any = None) -> Any:
    if int(status):
        raise RuntimeError(f"CUDA reported {status!r}")
    return value
