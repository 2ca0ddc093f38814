"""The private parts of Transformers' `generate` that our decoding loop stands on."""

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.generation import GenerationMode

from .patches import patch, upstream
from .wrapping import PendingCall

_INPUT_NAMES = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _INPUT_NAMES else "past_key_values"
"""The keyword for a cache. It was renamed between Transformers 5.17 and 5.27."""

SWITCHES = {"_disable_adapters", "_active_adapter", "forward", "_old_forward", "_original_forward"}
"""The attributes through which PEFT, Accelerate and users change what a module computes."""

_LIBRARIES = ("peft_adafuse", "transformers", "peft", "accelerate", "trl", "kernels", "liger_kernel")


class _Diversion(threading.local):
    model: Any = None
    handler: Callable[..., Any] | None = None


_diversion = _Diversion()


@contextlib.contextmanager
def diverted(model: Any, handler: Callable[..., Any]) -> Iterator[None]:
    """Have this thread's `model.generate` call `handler(stock_loop, input_ids, **arguments)` once it is set up.

    `custom_generate=` is the public way to do this, but it drops the streamer, the tokenizer and the assistant.
    """
    previous = _diversion.model, _diversion.handler
    _diversion.model, _diversion.handler = model, handler
    try:
        yield
    finally:
        _diversion.model, _diversion.handler = previous


def _divert(call: PendingCall) -> Any:
    model, *args = call.args
    if _diversion.handler is None or _diversion.model is not model:
        return call()
    return _diversion.handler(functools.partial(call.function, model), *args, **call.kwargs)


for _loop in ("_sample", "_beam_search", "_assisted_decoding"):
    patch(f"transformers:GenerationMixin.{_loop}", _divert)


def has_own_sampling_loop(model: Any) -> bool:
    return type(model)._sample is not GenerationMixin._sample


def unserved_mode(generation_config: Any, assistant: Any) -> str | None:
    """The name of the decoding method, unless it is beam search, greedy search or sampling."""
    if generation_config.prompt_lookup_num_tokens is not None:
        generation_config = copy.copy(generation_config)
        generation_config.prompt_lookup_num_tokens = None
    mode = generation_config.get_generation_mode(assistant)
    if generation_config.is_assistant:
        mode = GenerationMode.ASSISTED_GENERATION
    served = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE
    return None if mode in served else mode.value.replace("_", " ")


def searches_beams(generation_config: Any) -> bool:
    return (generation_config.num_beams or 1) > 1


def has_own_beam_search(model: Any) -> bool:
    return type(model)._beam_search is not GenerationMixin._beam_search or hasattr(model, "_reorder_cache")


class BeamModel(Protocol):
    """What beam search asks of a model."""

    def logits_after(self, input_ids: Tensor) -> Tensor:
        """`[rows, vocabulary]`."""

    def reorder(self, parents: Tensor) -> Any:
        """Have each row go on from the text of the row with that index. Returns Transformers' cache."""


class _StandIn:
    """A model with some methods replaced, for Transformers' own code to call."""

    def __init__(self, model: Any, forward: Callable[..., Any], **methods: Callable[..., Any]) -> None:
        vars(self).update(methods, _model=model, _forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, return_dict: bool = True, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def search_beams(stock_loop: Any, input_ids: Tensor, arguments: dict[str, Any], beams: BeamModel) -> Any:
    """Transformers' own search, which `diverted` handed over as `stock_loop`, on other logits than the model's."""

    def forward(input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return SimpleNamespace(logits=beams.logits_after(input_ids)[:, None])

    stand_in = _StandIn(
        stock_loop.args[0],
        forward,
        _prefill=forward,
        prepare_inputs_for_generation=lambda input_ids, **_: {"input_ids": input_ids},
        _update_model_kwargs_for_generation=lambda outputs, model_kwargs, **_: model_kwargs,
        _reorder_cache=lambda cache, parents: beams.reorder(parents),
    )
    return stock_loop.func(stand_in, input_ids, **arguments)


def pad_token(generation_config: Any) -> Tensor:
    return generation_config._pad_token_tensor


def prefill(model: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, generation_config, model_kwargs)


def prompt_inputs(model: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    """What `prefill` would give the model, were it in one piece: without the tokens that the cache holds."""
    if generation_config.prefill_chunk_size is not None:
        generation_config = copy.copy(generation_config)
        generation_config.prefill_chunk_size = None
    return type(model)._prefill(_StandIn(model, dict), input_ids, generation_config, dict(model_kwargs))


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def starting_arguments(model: Any, input_ids: Tensor) -> dict[str, Any]:
    """The stock loop's for one prompt without padding. The model makes its own cache."""
    arguments = {"use_cache": True, "attention_mask": torch.ones_like(input_ids)}
    if takes(model, "position_ids"):
        arguments["position_ids"] = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    return arguments


def holds_cache(model_kwargs: dict[str, Any]) -> bool:
    """Transformers 5.17 has other keywords for the states of recurrent models."""
    return any(model_kwargs.get(name) is not None for name in (CACHE, "cache_params", "state"))


def states_of(layer: Any) -> tuple[Tensor, Tensor]:
    """A recurrent layer of Transformers' cache: its convolution's last inputs, and its matrices."""
    return layer.conv_states[0], layer.recurrent_states[0]


def set_states(layer: Any, history: Tensor, matrices: Tensor, length: int) -> None:
    """The reverse. Later releases also count the tokens."""
    layer.update_conv_state(history, conv_kernel_size=history.shape[-1])
    layer.update_recurrent_state(matrices)
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def first_inputs(model: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return model.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **model_kwargs)


def next_inputs(model: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs)


def advance(model: Any, model_kwargs: dict[str, Any], outputs: Any) -> dict[str, Any]:
    """Extend the mask and the positions by one token, and take over the cache in `outputs`, if they have one."""
    return model._update_model_kwargs_for_generation(outputs, model_kwargs)


def decoding_mode(model: Any) -> contextlib.AbstractContextManager:
    """Transformers 5.17 gives a mixture-of-experts base another implementation while it decodes."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def mixture_waits(model: Any) -> bool:
    """Whether the grouped product of the base's own experts waits for the device, which no graph can do.

    PyTorch has a kernel for it only in bf16, on Hopper and sm_100. The batched product, which `decoding_mode` or
    `"auto"` takes instead, copies an expert's weights for each token. So it suits only small steps.
    """
    if {"grouped_mm", "auto"}.isdisjoint(model.get_experts_implementation().values()):
        return False
    return model.dtype != torch.bfloat16 or (
        model.device.type == "cuda" and torch.cuda.get_device_capability(model.device)[0] not in (9, 10)
    )


def result(sequences: Tensor, scores: Any, logits: Any, cache: Any) -> Any:
    output = upstream("transformers.generation.utils:GenerateDecoderOnlyOutput")
    return output(sequences=sequences, scores=scores, logits=logits, **{CACHE: cache})


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def takes_static_cache(model: Any) -> bool:
    return model._can_compile_fullgraph


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def switch_attention(config: Any, name: str) -> None:
    """`set_attn_implementation` works on a whole model, and might ask the Hub for a kernel."""
    config._attn_implementation = name


def is_library_code(function: Any) -> bool:
    """Whether a hook or a replaced `forward` was left by a library that we know to keep no per-token state in it."""
    while isinstance(function, functools.partial):
        function = function.func
    package, inner = _package_of(function), getattr(function, "__wrapped__", None)
    if package == "compressed_tensors":  # it rounds around a layer's stock `forward`
        return inner is nn.Linear.forward
    return package in _LIBRARIES if inner is None else package in (*_LIBRARIES, "torch") and is_library_code(inner)


def is_offloaded(module: nn.Module) -> bool:
    if hasattr(held := module._parameters, "onload_device"):  # compressed-tensors wraps even what stays in place
        return held.onload_device != getattr(held, "offload_device", None)
    hook = vars(module).get("_hf_hook")
    return hook is not None and any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))


def replaced_forward(module: nn.Module) -> Any:
    """The `forward` set on this instance, if any, looking through Accelerate's and compressed-tensors' wrappers.

    A Hub kernel's doesn't count: it computes what the class does, and `from_pretrained` puts them in by default. Nor
    does ours for the edits that steps know of.
    """
    attributes = vars(module)
    if getattr(attributes.get("forward"), "fits_steps", False):
        attributes = attributes | {"forward": attributes["forward"].replaced}
    if attributes.get("forward") is None:
        return None
    wrapped = attributes.get("_old_forward") if "_hf_hook" in attributes else attributes.get("_original_forward")
    if (unbound := attributes.get("_original_forward_func")) is not None:
        wrapped = unbound.__get__(module)
    forward = wrapped or attributes["forward"]
    function = getattr(forward, "__func__", None)
    return None if function is type(module).forward or _is_hub_kernel(_package_of(function)) else forward


@functools.cache
def _is_hub_kernel(package: str) -> bool:
    import kernels

    return any(loaded.module.__name__ == package for loaded in kernels.get_loaded_kernels())


def _package_of(function: Any) -> str:
    """`functools.wraps` copies `__module__`, so ask where the code was written."""
    return (getattr(function, "__globals__", {}).get("__name__") or type(function).__module__).partition(".")[0]
