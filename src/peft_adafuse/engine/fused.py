"""The executor for the families that we can describe: our kernels over the model's tensors, and none of its code."""

import torch
from torch import Tensor

from ..tuner.layer import AdaFuseLinear
from .cache import PagedCache
from .families.description import Attention, Decoder, GatedMlp
from .graphs import DeviceConstants
from .layout import Layout
from .linears import Linears
from .step import StepTensors
from .weights import is_kernel_linear


class FusedExecutor:
    """A small step takes five launches a block. In a large one, `Linears` hands the base products to cuBLAS."""

    fused = attends_on_kernels = True

    def __init__(self, decoder: Decoder, layout: Layout, linears: Linears, cache: PagedCache) -> None:
        self._decoder, self._layout, self._linears, self._cache = decoder, layout, linears, cache
        self._constants = DeviceConstants()

    def run(self, step: StepTensors) -> Tensor:
        """The logits `[outputs, vocabulary]`."""
        decoder = self._decoder
        with self._constants:
            x = decoder.embedding(step.tokens[:, None])[:, 0].to(decoder.norm.gain.dtype).contiguous()
        for block, layer, cache in zip(decoder.blocks, self._layout.layers, self._cache.layers, strict=True):
            x = self._feed_forward(block.feed_forward, self._attend(block.mixer, x, step, cache, layer.window))
        x = x if step.outputs is None else torch.index_select(x, 0, step.outputs)
        self._linears.outputs = step.outputs
        head = decoder.head.base_layer if isinstance(decoder.head, AdaFuseLinear) else decoder.head
        if is_kernel_linear(head, self._linears.ops, x.dtype):
            return self._linears.fused(x, (decoder.head,), norm=decoder.norm)
        with self._constants:
            return decoder.head(self._linears.normalised(x, decoder.norm)[:, None])[:, 0]

    def _attend(self, part: Attention, x: Tensor, step: StepTensors, cache: Tensor, window: int | None) -> Tensor:
        qkv, norms = self._linears.fused(x, part.qkv, norm=part.norm), part.head_norms
        attended = self._linears.attend(
            *(qkv, cache, step.paging),
            scale=part.scale,
            window=window,
            rotary=(part.rotary[0].float(), part.rotary[1]),
            head_norm=None if norms is None else (norms[0].gain, norms[1].gain, norms[0].eps),
            chained=part.rotary[0].dtype == torch.float32,
        )
        return self._linears.fused(attended, (part.output,), residual=x)

    def _feed_forward(self, part: GatedMlp, x: Tensor) -> Tensor:
        gated = self._linears.fused(x, part.gate_and_up, norm=part.norm, glu="silu")
        return self._linears.fused(gated, (part.down,), residual=x)
