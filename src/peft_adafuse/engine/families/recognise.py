"""Decides whether a model is made of the parts that the fused step replaces."""

import importlib
from typing import Any

import torch
from torch import nn

from ..._compat import generation
from ...ops import loader
from ...tuner.layer import AdaFuseLinear
from ..weights import is_kernel_linear
from .description import Attention, Block, Decoder, GatedMlp, Norm

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
"""Model types that share one block, and the prefix of their class names."""


def _why_not_fused(model: Any, adapter: str | None, dtype: torch.dtype, cache_dtype: torch.dtype) -> str | None:
    """`dtype` is the one that the model computes in."""
    family = model.config.model_type
    if family not in FAMILIES:
        return f"the fused step covers {', '.join(FAMILIES.values())}, and this is {family}"
    if cache_dtype != dtype:
        return f"its cache is in {cache_dtype}, not {dtype}"
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")

    def is_stock(module: nn.Module, kind: str) -> bool:
        unchanged = generation.replaced_forward(module) is None and type(module).forward.__module__ == source.__name__
        same_class = type(module).__module__ == source.__name__ and type(module).__name__ == FAMILIES[family] + kind
        return same_class and (unchanged or kind in ("ForCausalLM", "DecoderLayer"))

    if not is_stock(model, "ForCausalLM") or len(model.model.layers) != model.config.num_hidden_layers:
        return f"{type(model).__name__} isn't the stock model"
    decoder = model.model
    parts = [(decoder, "Model"), (decoder.rotary_emb, "RotaryEmbedding"), (decoder.norm, "RMSNorm")]
    for block in decoder.layers:
        if not is_stock(block, "DecoderLayer") or generation.replaced_forward(block) is not None:
            return f"{type(block).__name__} isn't the stock block"
        parts += [(block.self_attn, "Attention"), (block.mlp, "MLP")]
        parts += [(norm, "RMSNorm") for norm in (block.input_layernorm, block.post_attention_layernorm)]
        parts += [(norm, "RMSNorm") for name, norm in block.self_attn.named_children() if name.endswith("_norm")]
    for module, kind in parts:
        if not is_stock(module, kind):
            return f"a {type(module).__name__} stands in for, or changes, the stock {kind}"
        if kind == "RMSNorm" and module.weight.dtype != dtype:
            return f"its norms are in {module.weight.dtype}, not {dtype}"
    return next(filter(None, (_why_block_differs(block, adapter, dtype) for block in decoder.layers)), None)


def _why_block_differs(block: Any, adapter: str | None, dtype: torch.dtype) -> str | None:
    attention, mlp = block.self_attn, block.mlp
    if type(mlp.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
        return f"its activation is {type(mlp.act_fn).__name__}, not SiLU"
    if attention.head_dim % 8 or attention.head_dim > 256:
        return f"its heads have {attention.head_dim} dimensions, which isn't a multiple of 8 up to 256"
    groups = ((attention.q_proj, attention.k_proj, attention.v_proj), (mlp.gate_proj, mlp.up_proj))
    for group in (*groups, (attention.o_proj,), (mlp.down_proj,)):
        adapted = [layer for layer in group if isinstance(layer, AdaFuseLinear)]
        for layer in group:
            if not is_kernel_linear(
                base := layer.base_layer if layer in adapted else layer, loader.load_package(), dtype
            ):
                return f"its blocks have a {type(base).__name__} that isn't a plain linear layer in {dtype}"
        if any(layer.router(adapter) is not None for layer in adapted if layer is not group[0]):
            return "its router reads in the middle of a group of layers that would be fused"
        if any(adapter in layer.bottlenecks for layer in adapted):
            return "its experts are bottlenecks, which the fused step doesn't cover"
        if len({layer.banks(adapter)[0].weight.dtype for layer in adapted if layer.acts(adapter)}) > 1:
            return "its experts are stored in several dtypes"
    return None


def describe(model: Any, adapter: str | None, dtype: torch.dtype, cache_dtype: torch.dtype) -> Decoder | str:
    """The description, or why there is none. `dtype` is the one that the model computes in."""
    if objection := _why_not_fused(model, adapter, dtype, cache_dtype):
        return objection
    decoder = model.model
    rotary = (decoder.rotary_emb.inv_freq, decoder.rotary_emb.attention_scaling)
    blocks = []
    for block in decoder.layers:
        own, mlp = block.self_attn, block.mlp
        norms = (_norm(own.q_norm), _norm(own.k_norm)) if hasattr(own, "q_norm") else None
        qkv = (own.q_proj, own.k_proj, own.v_proj)
        attention = Attention(_norm(block.input_layernorm), qkv, own.o_proj, own.scaling, rotary, norms)
        gated = GatedMlp(_norm(block.post_attention_layernorm), (mlp.gate_proj, mlp.up_proj), mlp.down_proj)
        blocks.append(Block(attention, gated))
    return Decoder(decoder.embed_tokens, blocks, _norm(decoder.norm), model.lm_head)


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)
