"""A decoding step through the model's own modules, for any model that takes a static cache."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._compat import generation
from .cache import SlotCache
from .gather import Gather
from .graph import DeviceConstants

_MODES_WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class GenericStep:
    """
    Args:
        inputs: What the stock loop would give the model; only its keys and its constants matter.
        compile_options: Those of a `CompileConfig`, to have Inductor fuse the model's small kernels.
    """

    fused = False

    def __init__(self, model: Any, inputs: dict[str, Any], compile_options: dict[str, Any] | None) -> None:
        self._takes_positions = inputs.get("position_ids") is not None
        self._constants = {"logits_to_keep": 1} if "logits_to_keep" in inputs else {}
        self._forward = model.__call__
        self._mode: contextlib.AbstractContextManager = DeviceConstants()
        if compile_options is not None:
            mode = _MODES_WITHOUT_GRAPHS.get(compile_options["mode"], compile_options["mode"])  # the graph is ours
            options: dict[str, Any] = compile_options | {"mode": None if mode == "default" else mode}
            self._forward, self._mode = torch.compile(model.__call__, **options), contextlib.nullcontext()

    def __call__(self, engine: Gather, cache: SlotCache, tokens: Tensor, positions: Tensor) -> Tensor:
        for layer in cache.layers:
            layer.written = False
        inputs = {"input_ids": tokens[:, None], "attention_mask": cache.mask, generation.CACHE: cache}
        if self._takes_positions:
            inputs["position_ids"] = positions[:, None]
        with self._mode:
            return self._forward(**inputs, **self._constants, use_cache=True, return_dict=True).logits[:, -1]
