"""Which calls our loop, the merges and a CUDA graph can serve. Each `why_...` gives a reason against, or `None`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._compat import generation
from .._compat.torch import all_modules, forward_hooks, has_global_hooks, own_tensors
from ..tuner.layer import is_plain_linear
from . import graph
from .call import GenerateCall

_GRAPH_INPUTS = {"input_ids", "attention_mask", "position_ids", generation.CACHE, "use_cache", "logits_to_keep"}


def why_stock_loop(call: GenerateCall, arguments: dict[str, Any]) -> str | None:
    config, cache = arguments["generation_config"], arguments.get(generation.CACHE)
    if call.strategy == "off":
        return 'the call asked for `adafuse_strategy="off"`'
    if mode := generation.unserved_mode(config, arguments.get("assistant_model")):
        return f"it uses {mode}"
    if arguments.get("synced_gpus"):
        return "it uses `synced_gpus`"
    for option in ("output_attentions", "output_hidden_states"):
        if getattr(config, option):
            return f"it uses `{option}`"
    if cache is None or not config.use_cache:
        return "it uses no key-value cache"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"it uses {'an offloaded' if getattr(cache, 'offloading', False) else 'a'} {type(cache).__name__}"
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}"
    return _why_model_needs_stock_loop(call.state.model)


def _why_model_needs_stock_loop(model: nn.Module) -> str | None:
    if has_global_hooks():
        return "a global forward hook is registered"
    devices: set[torch.device] = set()
    for module in all_modules(model):
        if type(module) is nn.ModuleDict:  # never called, and nearly half of all modules
            continue
        tensors = own_tensors(module)
        if objection := _why_module_needs_stock_loop(module, tensors):
            name = next(name for name, other in model.named_modules() if other is module)
            return f"`{name or type(model).__name__}` {objection}"
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                devices.add(tensor.device)
    return "the model is spread over several devices" if len(devices) > 1 else None


def _why_module_needs_stock_loop(module: nn.Module, tensors: list[Tensor]) -> str | None:
    if _is_sharding_wrapper(type(module)):  # type: ignore[arg-type]
        return "has sharded weights"
    for tensor in tensors:
        if hasattr(tensor, "device_mesh") or hasattr(tensor, "ds_id"):
            return "has sharded weights"
    if generation.is_offloaded(module):
        return "has offloaded weights"
    for hook in forward_hooks(module):
        if not generation.is_library_code(hook):
            return "has a forward hook, which a CUDA graph would skip"
    if (forward := generation.replaced_forward(module)) is not None and not generation.is_library_code(forward):
        return "has had its `forward` replaced"
    return None


@functools.cache
def _is_sharding_wrapper(kind: type) -> bool:
    return hasattr(kind, "reshard") or kind.__name__ == "FullyShardedDataParallel"


def check_mergeable(call: GenerateCall) -> None:
    refusal = f'`adafuse_strategy="{call.strategy}"`'
    if call.adapter is not None:
        call.state.config(call.adapter)._require_lora(f"merged by {refusal}")
    if len(set(call.choice.mixes)) > 1:
        raise ValueError(f'{refusal} needs one route for the whole batch, but `experts` differs by row. Use "gather".')
    for layer in call.state.layers:
        if layer.acts(call.adapter) and not is_plain_linear(layer.base_layer):
            kinds = (
                f"{type(layer.base_layer).__name__} with a {type(getattr(layer.base_layer, 'weight', None)).__name__}"
            )
            raise ValueError(f'{refusal} can\'t merge into a quantized or sharded base layer ({kinds}). Use "auto".')


def why_no_graph(model: Any, inputs: dict[str, Any], device: torch.device) -> str | None:
    """`inputs` are those that the stock loop would give the model for the first decoding step."""
    if not graph.available(device):
        return f"CUDA graphs and kernels don't run on {device.type}"
    if extra := sorted(k for k, v in inputs.items() if k not in _GRAPH_INPUTS and v is not None and v is not False):
        return f"each step takes `{extra[0]}`"
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if any(part is not None and not (isinstance(part, Tensor) and part.ndim == 2) for part in (mask, positions)):
        return "its mask or positions aren't two-dimensional"
    layers = inputs[generation.CACHE].layers
    if not layers or len({layer.get_seq_length() for layer in layers}) > 1 or not layers[0].get_seq_length():
        return "its layers don't all cache every token"
    rotary = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    if "'dynamic'" in rotary or "'longrope'" in rotary:
        return "its rotary embedding changes with the length"
    return None


def why_no_generic_graph(model: Any) -> str | None:
    if not generation.takes_static_cache(model):
        return f"{type(model).__name__} doesn't support a static cache"
    if (attention := generation.attention_implementation(model.config.get_text_config())) not in ("sdpa", "eager"):
        return f'`attn_implementation="{attention}"` can\'t be captured with a padded cache'
    return None
