"""Finds out whether a model's attention can run on a paged cache, and what each layer keeps there."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from .._compat import generation
from ..tuner.state import State
from .cache import PagedLayer, RecurrentLayer
from .executors.twin import twin_of

_PROBE_TOKENS = 2
_KNOWN_TENSORS = {"position_ids", "cache_position"}


class Layout(NamedTuple):
    """A model's cache, layer by layer as Transformers has it. Its windows decide what a decoding step sees.

    Attributes:
        sources: For each block, the layer that it reads. Blocks that share keys and values read an earlier one's.
        prompt_limit: Set if the cache slides where the attention doesn't, as with a stray `sliding_window` in a Llama's
            configuration. A longer prompt then sees more than a decoding step does, so the stock model must read it.
        rotary_limit: The length past which LongRoPE takes other frequencies, for which a sequence is read again.
        stock_dtype: That of Transformers' cache, if ours is narrower.
    """

    layers: tuple[PagedLayer | RecurrentLayer, ...]
    sources: tuple[int, ...]
    prompt_limit: int | None
    rotary_limit: int | None
    stock_dtype: torch.dtype | None = None

    @property
    def window(self) -> int | None:
        """The longest."""
        return max((layer.window for layer in self.layers if layer.window), default=None)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer, RecurrentLayer) for layer in self.layers)

    @property
    def needs_fusing(self) -> bool:
        """The stock modules would mix up packed sequences, or don't compute in the cache's dtype."""
        return self.is_recurrent or self.rotary_limit is not None or self.stock_dtype is not None

    def paged(self, index: int) -> PagedLayer:
        """A layer that is known to hold keys and values."""
        layer = self.layers[index]
        assert isinstance(layer, PagedLayer)
        return layer

    def narrowed(self, dtype: torch.dtype) -> "Layout":
        """For the fused step on a widened base."""
        layers = tuple(layer._replace(dtype=dtype) for layer in self.layers)
        return self._replace(layers=layers, stock_dtype=self.layers[0].dtype)


class _Unpageable(Exception):
    """Carries the reason out of the model's forward pass."""


def held_layers(cache: Any) -> list[Any]:
    """Without the stand-ins that follow them, for blocks that read an earlier block's keys and values."""
    stand_ins = itertools.takewhile(lambda layer: type(layer).__name__ == "DummyLayer", reversed(cache.layers))
    return cache.layers[: len(cache.layers) - len(list(stand_ins))]


def windows_of(cache: Any) -> list[int | None]:
    return [layer.sliding_window if getattr(layer, "is_sliding", False) else None for layer in held_layers(cache)]


def empty_cache(model: Any) -> DynamicCache:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def why_not_plain(cache: Any, recurrent: bool = False) -> str | None:
    """A plain cache holds keys and values and nothing else, or with `recurrent` also states and stand-ins."""
    for layer in held_layers(cache) if recurrent else cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, *[LinearAttentionLayer] * recurrent):
            return f"its cache has a {type(layer).__name__}"
    return None


def rotary_limit(model: Any) -> int | None:
    """The length past which LongRoPE takes other frequencies; `None` for a model without it."""
    rotary = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rotary["original_max_position_embeddings"] if rotary.get("rope_type") == "longrope" else None


def why_rotary_varies(model: Any) -> str | None:
    rotary = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    return "its rotary embedding changes with the length" if "'dynamic'" in rotary or "'longrope'" in rotary else None


def has_chunked_attention(model: Any) -> bool:
    return "chunked_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ())


def find_layout(state: State, described: bool) -> Layout | str:
    """The layout, or why there is none. It runs the model on two tokens, and watches what its attention is given.

    Args:
        described: Whether the fused executor knows the model, and so its recurrent layers and its LongRoPE.
    """
    model, cache = state.model, empty_cache(state.model)
    limit = rotary_limit(model) if described else None
    if objection := why_not_plain(cache, recurrent=described) or (None if limit else why_rotary_varies(model)):
        return objection
    if has_chunked_attention(model):
        return "its attention works in chunks"
    if not (described or model.is_backend_compatible()) or not generation.takes(model, "position_ids"):
        return f"{type(model).__name__} has an attention of its own"
    try:
        seen, calls = _watch_attention(state)
        states = _watch_states(state) if LinearAttentionLayer in map(type, cache.layers) else {}
    except _Unpageable as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # models differ in what they expect of a cache, a mask and their inputs
        return f"{type(model).__name__} can't run with another attention ({type(error).__name__}: {error})"
    windows = {index: window for index, window in enumerate(windows_of(cache)) if index not in states}
    if len(seen) != len(windows) or not cache.layers:
        return "its attention layers don't each have a layer of the cache"
    paged = dict(zip(windows, seen, strict=True))
    differing = [(paged[index].window, window) for index, window in windows.items() if paged[index].window != window]
    if any(own is not None for own, _ in differing):
        return "its attention's window differs from its cache's"
    layers = tuple(
        states.get(index) or paged[index]._replace(window=windows[index]) for index in range(len(held_layers(cache)))
    )
    sources = tuple(range(len(layers)) if states else calls)
    return Layout(layers, sources, min((window for _, window in differing if window), default=None), limit)


class _NoExperts:
    """A pass that runs the base layers alone."""

    def linear(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return layer.base_layer(x, *args, **kwargs)


def _watch_attention(state: State) -> tuple[list[PagedLayer], list[int]]:
    """The layers with keys of their own, and for each call of the attention the one among them that it reads."""
    seen: list[PagedLayer] = []
    keys: list[Tensor] = []
    calls: list[int] = []

    def note(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        extras = [name for name, value in options.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]
        if mask is not None or extras:
            raise _Unpageable(f"its attention takes {f'`{extras[0]}`' if extras else 'a mask of its own'}")
        if k.shape != v.shape or len(k) != _PROBE_TOKENS or q.shape[1] % k.shape[1]:
            raise _Unpageable("its keys and values differ in shape")
        calls.append(next((index for index, other in enumerate(keys) if other.data_ptr() == k.data_ptr()), len(keys)))
        if calls[-1] == len(keys):
            keys.append(k)
            seen.append(PagedLayer(k.shape[1], k.shape[2], v.dtype, options.get("sliding_window") or None))
        return torch.zeros_like(q, dtype=v.dtype)

    _probe(state, twin_of(state.model, note), use_cache=False)
    return seen, calls


def _watch_states(state: State) -> dict[int, RecurrentLayer]:
    layers = {}
    for index, layer in enumerate(_probe(state, state.model, use_cache=True)[generation.CACHE].layers):
        if isinstance(layer, LinearAttentionLayer):
            history, matrix = generation.states_of(layer)
            layers[index] = RecurrentLayer(*history.shape[1:], *matrix.shape[1:], history.dtype)  # type: ignore
    return layers


def _probe(state: State, model: Any, use_cache: bool) -> Any:
    tokens = torch.arange(_PROBE_TOKENS, device=state.model.device)[None]
    with torch.no_grad(), state.channel.driving(_NoExperts()):
        return model(input_ids=tokens, position_ids=tokens, use_cache=use_cache, return_dict=True)
