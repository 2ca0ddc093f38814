"""Finds out whether a model's attention can run on a paged cache, and what each layer keeps there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._compat import generation
from ..tuner.state import State
from .cache import LayerLayout
from .twin import twin_of

_PROBE_TOKENS = 2
_KNOWN_TENSORS = {"position_ids", "cache_position"}


class Layout(NamedTuple):
    """A model's cache. Its windows are those of Transformers' own cache, which decide what a decoding step sees.

    Attributes:
        prompt_limit: Set if the cache slides where the attention doesn't, as with a stray `sliding_window` in a Llama's
            configuration. A longer prompt then sees more than a decoding step does, so the stock model must read it.
    """

    layers: tuple[LayerLayout, ...]
    prompt_limit: int | None


class _Unpageable(Exception):
    """Carries the reason out of the model's forward pass."""


def windows_of(cache: Any) -> list[int | None]:
    return [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]


def why_not_plain(cache: Any) -> str | None:
    """A plain cache holds keys and values, and nothing else."""
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}"
    return None


def why_rotary_varies(model: Any) -> str | None:
    rotary = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    return "its rotary embedding changes with the length" if "'dynamic'" in rotary or "'longrope'" in rotary else None


def has_chunked_attention(model: Any) -> bool:
    return "chunked_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ())


def find_layout(state: State) -> Layout | str:
    """The layout, or why there is none. It runs the model on two tokens, and watches what its attention is given."""
    model = state.model
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    if objection := why_not_plain(cache) or why_rotary_varies(model):
        return objection
    if has_chunked_attention(model):
        return "its attention works in chunks"
    if not model.is_backend_compatible() or not generation.takes(model, "position_ids"):
        return f"{type(model).__name__} has an attention of its own"
    try:
        seen = _watch_attention(state)
    except _Unpageable as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # models differ in what they expect of a cache, a mask and their inputs
        return f"{type(model).__name__} can't run with another attention ({type(error).__name__}: {error})"
    windows = windows_of(cache)
    if not seen or len(seen) != len(windows):
        return "its attention layers don't each have a layer of the cache"
    differing = [(own.window, window) for own, window in zip(seen, windows, strict=True) if own.window != window]
    if any(own is not None for own, _ in differing):
        return "its attention's window differs from its cache's"
    layers = tuple(layer._replace(window=window) for layer, window in zip(seen, windows, strict=True))
    return Layout(layers, min((window for _, window in differing if window), default=None))


class _NoExperts:
    """A pass that runs the base layers alone."""

    def linear(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return layer.base_layer(x, *args, **kwargs)


def _watch_attention(state: State) -> list[LayerLayout]:
    seen: list[LayerLayout] = []

    def note(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        extras = [name for name, value in options.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]
        if mask is not None or extras:
            raise _Unpageable(f"its attention takes {f'`{extras[0]}`' if extras else 'a mask of its own'}")
        if k.shape != v.shape or len(k) != _PROBE_TOKENS or q.shape[1] % k.shape[1]:
            raise _Unpageable("its keys and values differ in shape")
        seen.append(LayerLayout(k.shape[1], k.shape[2], v.dtype, options.get("sliding_window") or None))
        return torch.zeros_like(q, dtype=v.dtype)

    tokens = torch.arange(_PROBE_TOKENS, device=state.model.device)[None]
    with torch.no_grad(), state.channel.driving(_NoExperts()):
        twin_of(state.model, note)(input_ids=tokens, position_ids=tokens, use_cache=False)
    return seen
