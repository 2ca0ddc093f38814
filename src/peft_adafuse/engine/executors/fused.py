"""The executor for the families that we can describe: our kernels over the model's tensors, and none of its code."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat import generation
from ...ops.reference import Operand
from ...tuner.layers.linear import AdaFuseLinear
from ..cache import PagedCache, PagedLayer
from ..families.description import (
    Architecture,
    Attention,
    GatedDelta,
    GatedMlp,
    LayerInput,
    Layers,
    Mixture,
    Norm,
    Part,
)
from ..graphs import DeviceConstants
from ..layout import Layout
from ..step import StepTensors
from ..storage.weights import is_kernel_linear
from .linears import SMALL_STEP, Linears


class FusedExecutor:
    """A small step of a Llama takes five launches a block. In a large one, `Linears` hands the products to cuBLAS."""

    fused = attends_on_kernels = True

    def __init__(self, decoder: Architecture, layout: Layout, linears: Linears, cache: PagedCache) -> None:
        self._decoder, self._layout, self._linears, self._cache = decoder, layout, linears, cache
        self._constants = DeviceConstants()
        bodies = [part.body for block in decoder.blocks for part in block.parts]
        rotaries = [body.options["rotary"] for body in bodies if isinstance(body, Attention)]
        self._frequencies = {rotary[0] for rotary in rotaries if rotary is not None}
        self._has_layer_inputs = any(isinstance(body, LayerInput) for body in bodies)
        # In fp32, a mixture's grouped product waits for the device.
        self.captures_prompts = not any(isinstance(one, Mixture) and one.down.dtype == torch.float32 for one in bodies)

    def run(self, step: StepTensors) -> Tensor:
        """The logits `[outputs, vocabulary]`."""
        decoder, linears = self._decoder, self._linears
        if decoder.copies is not None:
            decoder.copies.refresh()
        # `model.to(dtype)` narrows them. A cast inside a block would break the chain of its kernels.
        frequencies = {stored: stored.float() for stored in self._frequencies}
        with self._constants:
            embedded, for_blocks = self._embed(step.tokens[:, None])
        x = embedded[:, 0].to(decoder.norm.gain.dtype).contiguous()
        for index, block in enumerate(decoder.blocks):
            for part in block.parts:
                scalar = block.scalar if part is block.parts[-1] else None
                read, norm = self._unless_edited(x, part.before)
                if isinstance(part.body, Mixture):
                    x = self._mixture(part.body, norm, read, x)
                    continue
                inner, last = self._inner(part._replace(before=norm), read, step, index, for_blocks, frequencies)
                if part.after is None:
                    x = linears.fused(inner, last, residual=x, factor=part.factor)
                    continue
                added, norm = self._unless_edited(linears.fused(inner, last), part.after)
                if norm is None:
                    x = x.add(added, alpha=part.factor) * (1 if scalar is None else scalar)
                else:
                    x = linears.normalised(added, norm, residual=x, factor=part.factor, scalar=scalar)
        x, norm = self._unless_edited(x, decoder.norm)
        linears.outputs = step.outputs
        logits = self._head(x if step.outputs is None else torch.index_select(x, 0, step.outputs), norm)
        return logits if not decoder.logit_cap else (logits / decoder.logit_cap).tanh_().mul_(decoder.logit_cap)

    def _embed(self, tokens: Tensor) -> Any:
        """The inputs for the blocks take a product in cuBLAS, whose bits repeat only for one number of tokens."""
        if not (self._linears.repeatable and self._has_layer_inputs):
            return self._decoder.embed(tokens)
        pieces = functional.pad(tokens, (0, 0, 0, -len(tokens) % SMALL_STEP)).split(SMALL_STEP)
        return [torch.cat(parts)[: len(tokens)] for parts in zip(*map(self._decoder.embed, pieces), strict=True)]

    def _unless_edited(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
        """The kernels take one gain for all tokens. So a norm that some LoRA edits is applied here, by its module."""
        if norm is None or not self._linears.edits(module := self._decoder.norms[norm.gain]):
            return x, norm
        return module(x).to(x.dtype), None

    def _with_head_norms(self, qkv: Tensor, options: dict[str, Any], layer: PagedLayer) -> Tensor:
        """The same for the norms of the attention's heads. It takes them out of `options`."""
        modules = [self._decoder.norms[gain] for gain in (options.get("head_norm") or ())[:2]]
        if not any(map(self._linears.edits, modules)):
            return qkv
        size, parts = layer.key_heads * layer.dim, options["cached_parts"]
        if parts == 1:  # the values are the keys before their norm
            qkv, parts = torch.cat([qkv, qkv[:, -size:]], 1), 2
        queries, *cached = qkv.split([qkv.shape[1] - parts * size, *[size] * parts], 1)
        queries = queries.unflatten(1, (-1, layer.dim * (1 + options["gated"])))[..., : layer.dim]
        for module, heads in zip(
            modules, [queries, *(one.unflatten(1, (-1, layer.dim)) for one in cached)], strict=False
        ):
            heads.copy_(module(heads))
        options.update(head_norm=None, cached_parts=parts)
        return qkv

    def _inner(
        self, part: Part, x: Tensor, step: StepTensors, index: int, for_blocks: Tensor | None, frequencies: dict
    ) -> tuple[Tensor, Layers]:
        """A part up to its last linear layer: that layer's input, and the layer."""
        body, linears = part.body, self._linears
        if isinstance(body, Attention):
            qkv = linears.fused(x, body.qkv, norm=part.before)
            return self._attend(body, qkv, step, index, frequencies), (body.output,)
        if isinstance(body, GatedDelta):
            decay = tuple(tensor.float() for tensor in body.decay)  # ahead of the linears, to keep the chain whole
            inputs, memory = linears.fused(x, body.inputs, norm=part.before), self._cache.layers[index]
            where, options = (step.states, step.paging.indices, step.runs), {"taps": body.taps, "norm": body.norm[:2]}
            return linears.ops.gated_delta(inputs, memory, *where, decay=decay, chained=True, **options), (body.output,)
        if isinstance(body, GatedMlp):
            return linears.fused(x, body.gate_and_up, norm=part.before, glu=body.activation), (body.down,)
        assert isinstance(body, LayerInput) and for_blocks is not None
        return body.activation(linears.fused(x, (body.gate,))).mul_(for_blocks[:, 0, index]), (body.projection,)

    def _attend(self, body: Attention, qkv: Tensor, step: StepTensors, index: int, frequencies: dict) -> Tensor:
        start, options, source = 0, dict(body.options), self._layout.sources[index]
        for norm in body.wide_norms or ():
            own = qkv[:, start : (start := start + len(norm.gain))]
            normed, left = self._unless_edited(own, norm)
            own.copy_(normed) if left is None else self._linears.normalised(own, norm, in_place=True)
        layer = self._layout.paged(source)
        qkv = self._with_head_norms(qkv, options, layer) if self._linears.edited else qkv
        if (rotary := options["rotary"]) is not None:
            options |= {
                "rotary": (frequencies[rotary[0]], rotary[1]),
                "second_row": step.long if rotary[0].ndim > 1 else None,
            }
        cache, options["home"] = self._cache.layers[source], self._cache.home_of(source)
        paging = step.paging_for(layer.window)
        return self._linears.attend(qkv, cache, paging, window=layer.window, chained=True, **options)

    def _mixture(self, body: Mixture, norm: Norm | None, x: Tensor, residual: Tensor) -> Tensor:
        linears, shared = self._linears, None
        if (widened := body.down.dtype != x.dtype) or x is not residual:  # in fp32, or after an edited norm
            mode = generation.decoding_mode(linears.state.model) if widened and not linears.large else nullcontext()
            with mode, self._constants:
                return residual + body.module(linears.normalised(x, norm)[None].to(body.down.dtype))[0].to(x.dtype)
        if body.shared is not None:
            gated = linears.fused(x, body.shared.gate_and_up, norm=norm, glu=body.shared.activation)
            shared = linears.fused(gated, (body.shared.down,))
        if linears.large:
            logits = linears.normalised(x, norm) @ (torch.cat(body.gates) if shared is not None else body.gates[0]).T
        else:
            gates = [*map(Operand, body.gates)]
            logits = linears.ops.sgmm_linear(x, gates, None, linears.counters, norm=norm, chained=True)
        options = {"norm": norm, "top_k": body.top_k, "normalised": body.normalised, "shared": shared}
        return linears.ops.mixture(x, logits, body.gate_up, body.down, linears.counters, chained=True, **options)

    def _head(self, x: Tensor, norm: Norm | None) -> Tensor:
        decoder, linears = self._decoder, self._linears
        head = decoder.head.base_layer if isinstance(decoder.head, AdaFuseLinear) else decoder.head
        if is_kernel_linear(head, linears.ops, x.dtype) and not linears.edits(head):
            return linears.fused(x, (decoder.head,), norm=norm, factor=decoder.logit_factor)
        x = linears.normalised(x, norm)[:, None]
        with self._constants:
            logits = decoder.head(x if decoder.copies is None else x.float())[:, 0]
        return logits if decoder.logit_factor == 1 else logits * decoder.logit_factor
