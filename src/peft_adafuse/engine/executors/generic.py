"""The executor for any model that can be paged: its own modules, with our attention and our experts."""

import contextlib
import functools
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..._compat import generation
from ...ops.paged import PagedAttention
from ..cache import PagedCache, PagedLayer
from ..graphs import DeviceConstants
from ..layout import Layout
from ..step import StepTensors
from .linears import HALF_TYPES, SMALL_STEP, Linears
from .twin import twin_of

_HEAD_SIZES = (*range(8, 257, 8), 512)


def kernels_can_attend(layout: Layout) -> bool:
    return all(
        isinstance(layer, PagedLayer) and layer.dtype in HALF_TYPES and layer.dim in _HEAD_SIZES
        for layer in layout.layers
    )


class GenericExecutor:
    """Runs a step as one row of packed tokens. An adapted layer calls `linears`, and attention reads the pages.

    Attributes:
        attends_on_kernels: Whether attention runs on our kernels, rather than in PyTorch.
    """

    fused = False

    def __init__(self, model: Any, layout: Layout, linears: Linears, cache: PagedCache, captured: bool) -> None:
        self._model, self._layout, self._linears, self._cache = model, layout, linears, cache
        self._attention = _Attention(model, linears, on_kernels=linears.has_kernels and kernels_can_attend(layout))
        self._twin = twin_of(model, self._attention)
        self._picks_outputs = generation.takes(model, "logits_to_keep")
        self._constants = DeviceConstants() if captured else contextlib.nullcontext()
        self._mixture_waits = captured and generation.mixture_waits(model)
        self.attends_on_kernels = self._attention.on_kernels
        self.captures_prompts = self.attends_on_kernels and not self._mixture_waits

    def run(self, step: StepTensors) -> Tensor:
        """The logits `[outputs, vocabulary]`."""
        inputs = {"input_ids": step.tokens[None], "position_ids": step.paging.positions[None]}
        if picked := step.outputs is not None and self._picks_outputs:
            inputs["logits_to_keep"] = self._linears.outputs = step.outputs
        decodes = step.outputs is None and len(step.tokens) <= SMALL_STEP
        cache, layout = self._cache, self._layout
        self._attention.begin(step, [(layout.paged(at), cache.layers[at], cache.home_of(at)) for at in layout.sources])
        with contextlib.ExitStack() as modes, self._constants:
            if decodes and self._mixture_waits:
                for model in (self._twin, self._model):  # experts without submodules are shared, and so is their config
                    modes.enter_context(generation.decoding_mode(model))
            logits = self._twin(**inputs, use_cache=False, return_dict=True).logits[0]
        return logits if picked or step.outputs is None else logits[step.outputs]


class _Attention:
    """The twin's attention. The layers call it in order, and each gets its layer of the cache."""

    def __init__(self, model: Any, linears: Linears, on_kernels: bool) -> None:
        self._linears, self.on_kernels = linears, on_kernels
        stock = generation.attention_implementation(model.config.get_text_config())
        self._caps = stock != "sdpa"  # Transformers' `sdpa` ignores a model's soft cap

    def begin(self, step: StepTensors, layers: list[tuple[PagedLayer, Tensor, Tensor | None]]) -> None:
        self._step, self._layers = step, deque(layers)  # emptied by the pass, so that nothing here keeps the cache
        self._references = functools.cache(lambda window: PagedAttention(step.paging_for(window)))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: None, given: dict[str, Any]) -> Tensor:
        (layer, cache, home), scale = self._layers.popleft(), given.get("scaling")
        options = {"scale": layer.dim**-0.5 if scale is None else float(scale), "window": layer.window}
        options["cap"] = given.get("softcap") if self._caps else None
        if not self.on_kernels:
            return self._references(layer.window)(q, k, v, cache, **options).to(v.dtype)  # type: ignore[arg-type]
        qkv = torch.cat([q, k, v], 1).flatten(1).to(layer.dtype)
        return self._linears.attend(qkv, cache, self._step.paging_for(layer.window), home=home, **options).view(q.shape)
