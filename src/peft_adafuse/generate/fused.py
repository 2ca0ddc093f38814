"""A decoding step of five launches a block, for the models that `recognise` accepts."""

from typing import Any

from torch import Tensor, nn

from .cache import SlotCache
from .gather import Gather
from .graph import DeviceConstants
from .recognise import is_kernel_linear, sliding_window


class FusedStep:
    """Reads the model's own tensors. Its embedding, and a head that isn't a plain linear, are simply called."""

    fused = True

    def __init__(self, model: Any) -> None:
        self._model = model
        self._constants = DeviceConstants()

    def __call__(self, engine: Gather, cache: SlotCache, tokens: Tensor, positions: Tensor) -> Tensor:
        decoder, head = self._model.model, self._model.lm_head
        with self._constants:
            x = decoder.embed_tokens(tokens[:, None])[:, 0].to(decoder.norm.weight.dtype).contiguous()
        rotary = (decoder.rotary_emb.inv_freq.float(), decoder.rotary_emb.attention_scaling)
        for block, slots in zip(decoder.layers, cache.layers, strict=True):
            attention, mlp = block.self_attn, block.mlp
            qkv = _linears(engine, x, (attention.q_proj, attention.k_proj, attention.v_proj), block.input_layernorm)
            q_norm, k_norm = getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)
            attended = engine.ops.attend(
                *(qkv, (slots.keys, slots.values), cache.mask, cache.length, positions, engine.counters),
                rotary=rotary,
                scale=attention.scaling,
                window=sliding_window(attention),
                head_norm=(q_norm.weight, k_norm.weight, q_norm.variance_epsilon) if q_norm and k_norm else None,
                chained=True,
            )
            x = _linears(engine, attended, (attention.o_proj,), residual=x)
            gated = _linears(engine, x, (mlp.gate_proj, mlp.up_proj), block.post_attention_layernorm, glu=True)
            x = _linears(engine, gated, (mlp.down_proj,), residual=x)
        if is_kernel_linear(head, x.dtype):
            return _linears(engine, x, (head,), decoder.norm)
        with self._constants:
            return head(decoder.norm(x[:, None]))[:, 0]


def _linears(engine: Gather, x: Tensor, layers: tuple[nn.Module, ...], norm: Any = None, **options: Any) -> Tensor:
    if layers[0] in engine.routers:
        engine.run_router(engine.routers[layers[0]], x if norm is None else norm(x))  # type: ignore[index]
    return engine.launch(x, layers, norm=None if norm is None else (norm.weight, norm.variance_epsilon), **options)
