"""Reads a model's own modules as a description, or says which of them the fused step doesn't know."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..._compat import generation
from ...tuner.layers.linear import AdaFuseLinear
from ...tuner.state import State
from ..storage.weights import is_kernel_linear
from ..storage.widened import NarrowCopies, dtype_before_widening
from .catalogue import FAMILIES, MULTIMODAL, Family, family_name
from .description import Architecture, Attention, Block, GatedDelta, GatedMlp, LayerInput, Layers, Mixture, Norm, Part

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh", "PytorchGELUTanh": "gelu_tanh"}


class _Unknown(Exception):
    """Carries the reason out of the reader."""


def describe(state: State, ops: ModuleType, dtype: torch.dtype, in_place: bool = False) -> Architecture | str:
    """The description, or why there is none. `dtype` is the one that the model computes in.

    Args:
        in_place: Whether the caller reads tensors in fp32 where they lie, as the training pass does.
    """
    if (name := family_name(state.model.config)) not in FAMILIES:
        return f"the fused step doesn't cover {name} models"
    try:
        return _Reader(state, FAMILIES[name], ops, dtype, in_place).decoder()
    except _Unknown as reason:
        return str(reason)
    except AttributeError as error:
        return f"its modules aren't those that the fused step knows ({error})"


class _Reader:
    """Each method reads one kind of module. Every module that the fused step won't call must be the stock one."""

    def __init__(self, state: State, family: Family, ops: ModuleType, dtype: torch.dtype, in_place: bool) -> None:
        self._model, self._family, self._ops, self._dtype = state.model, family, ops, dtype
        self._adapter, self._text = state.active_adapter(), state.model.get_decoder()
        self._config = self._text.config
        self._norms: dict[Tensor, nn.Module] = {}
        self._copies = NarrowCopies(self._text, dtype) if not in_place and dtype_before_widening(state.model) else None
        self._weight_dtypes = (dtype, torch.float32) if in_place or self._copies else (dtype,)
        self._dtypes = self._weight_dtypes if in_place else (dtype,)

    def decoder(self) -> Architecture:
        model, text, config, family = self._model, self._stock(self._text), self._config, self._family
        if not type(model).__module__.startswith("transformers.models.") or not hasattr(model, "lm_head"):
            raise _Unknown(f"{type(model).__name__} isn't the stock model")
        if len(text.layers) != config.num_hidden_layers:
            raise _Unknown(f"it has {len(text.layers)} blocks, and its configuration {config.num_hidden_layers}")
        blanked = [getattr(model.config, name, None) for name in MULTIMODAL.get(model.config.model_type, ())]
        factor = config.embedding_multiplier if family.multipliers else 1
        return Architecture(
            functools.partial(_embed, text, factor, [token for token in blanked if token is not None]),
            [self._block(block, index) for index, block in enumerate(text.layers)],
            self._norm(text.norm),
            model.lm_head,
            self._norms,
            *family.logit_form(config),
            self._copies,
        )

    def _block(self, block: Any, index: int) -> Block:
        if type(block).__module__ != type(self._text).__module__ or generation.replaced_forward(block) is not None:
            raise _Unknown(f"{type(block).__name__} isn't the stock block")
        if getattr(block, "enable_moe_block", False):
            raise _Unknown("its blocks have a mixture of experts beside their MLP")
        norms = [None if name is None else self._norm(getattr(block, name)) for name in self._family.norms]
        factor = block.residual_multiplier if self._family.multipliers else 1.0
        mixer = (
            self._delta(block.linear_attn) if hasattr(block, "linear_attn") else self._attention(block.self_attn, index)
        )
        feed_forward = self._mixture(block.mlp) if hasattr(block.mlp, "experts") else self._mlp(block.mlp)
        parts = [Part(norms[0], mixer, norms[1], factor), Part(norms[2], feed_forward, norms[3], factor)]
        if getattr(block, "hidden_size_per_layer_input", 0):
            gate, projection = (
                self._linear(layer) for layer in (block.per_layer_input_gate, block.per_layer_projection)
            )
            parts.append(
                Part(None, LayerInput(gate, block.act_fn, projection), self._norm(block.post_per_layer_input_norm))
            )
        return Block(parts, self._tensor(block.layer_scalar, "scalars") if hasattr(block, "layer_scalar") else None)

    def _attention(self, module: Any, index: int) -> Attention:
        family, config, dim = self._family, self._config, self._stock(module).head_dim
        if dim % 8 or (dim > 256 and dim != 512):
            raise _Unknown(f"its heads have {dim} dimensions, which is neither a multiple of 8 up to 256 nor 512")
        if family.wide_norms and getattr(config, "clip_qkv", None) is not None:
            raise _Unknown("it clips its queries, keys and values")
        shares = getattr(module, "is_kv_shared_layer", False)
        names = (
            ("qkv_proj",) if hasattr(module, "qkv_proj") else ("q_proj",) if shares else ("q_proj", "k_proj", "v_proj")
        )
        qkv = self._group(*(layer for name in names if (layer := getattr(module, name)) is not None))
        options = {
            "scale": module.scaling,
            "gated": family.gated,
            "value_norm": hasattr(module, "v_norm") and not shares,
        }
        options["cached_parts"] = 2 if names == ("qkv_proj",) else len(qkv) - 1
        options["rotary"] = self._rotary(index) if getattr(module, "use_rope", True) else None
        if family.boosted:
            rotary = config.rope_parameters
            options["boost"] = (rotary["llama_4_scaling_beta"], rotary["original_max_position_embeddings"])
        wide_norms = None
        if hasattr(module, "q_norm"):
            query, key = self._norm(module.q_norm), self._norm(module.q_norm if shares else module.k_norm)
            wide_norms = (query, key) if family.wide_norms else None
            options["head_norm"] = None if family.wide_norms else (query.gain, key.gain, query.eps, query.offset)
        return Attention(qkv, self._linear(module.o_proj), wide_norms, options)

    def _rotary(self, index: int) -> tuple[Tensor, float]:
        """LongRoPE has a second row of frequencies, for sequences past its original length."""
        module = self._stock(self._text.rotary_emb)
        prefix = "" if hasattr(module, "inv_freq") else f"{self._config.layer_types[index]}_"
        if getattr(module, "rope_type", None) != "longrope":
            return getattr(module, f"{prefix}inv_freq"), getattr(module, f"{prefix}attention_scaling")
        length = self._config.rope_parameters["original_max_position_embeddings"] + 1
        long, _ = ROPE_INIT_FUNCTIONS["longrope"](self._config, self._model.device, seq_len=length)
        return torch.stack([module.original_inv_freq.to(long), long]), module.attention_scaling

    def _delta(self, module: Any) -> GatedDelta:
        key_dim, value_dim = self._stock(module).head_k_dim, module.head_v_dim
        if key_dim % 16 or value_dim % 8 or max(key_dim, value_dim) > 128 or module.activation != "silu":
            raise _Unknown(f"its DeltaNet has {module.activation} and heads of {key_dim} by {value_dim}")
        if type(module.conv1d) is not nn.Conv1d or module.conv1d.bias is not None:
            raise _Unknown("its DeltaNet's convolution isn't the stock one")
        inputs = self._group(module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
        taps, decay = self._tensor(module.conv1d.weight, "convolutions"), (module.A_log, module.dt_bias)
        return GatedDelta(inputs, self._linear(module.out_proj), taps, decay, self._norm(module.norm))

    def _mlp(self, module: Any) -> GatedMlp:
        if joined := hasattr(self._stock(module), "gate_up_proj"):
            if module.gate_up_proj.out_features % 16:
                raise _Unknown("its MLP's size isn't a multiple of 8")
            layers = self._group(module.gate_up_proj)
        else:
            layers = self._group(module.gate_proj, module.up_proj)
        activation = _activation(module.activation_fn if joined else module.act_fn)
        return GatedMlp(layers, self._linear(module.down_proj), activation)

    def _mixture(self, module: Any) -> Mixture:
        gate, experts = self._stock(self._stock(module).gate), module.experts
        if type(experts).__module__ != type(module).__module__ or _activation(experts.act_fn) != "silu":
            raise _Unknown(f"its experts are {type(experts).__name__}, with {type(experts.act_fn).__name__}")
        gate_up, down = (self._weight(part, "experts") for part in (experts.gate_up_proj, experts.down_proj))
        if any(size % 8 for size in down.shape[1:]) or gate.top_k > 32 or gate_up.shape[1] != 2 * down.shape[2]:
            raise _Unknown(f"it picks {gate.top_k} experts of the shape {list(down.shape[1:])}")
        gates, shared = [gate.weight], None
        if hasattr(module, "shared_expert"):
            gates, shared = [gate.weight, module.shared_expert_gate.weight], self._mlp(module.shared_expert)
        weights = tuple(self._weight(weight, "gates") for weight in gates)
        return Mixture(weights, gate_up, down, gate.top_k, getattr(gate, "norm_topk_prob", True), shared, module)

    def _norm(self, module: Any) -> Norm:
        eps = module.eps if hasattr(self._stock(module), "eps") else module.variance_epsilon
        self._norms[gain := self._tensor(module.weight, "norms")] = module
        return Norm(gain, eps, self._family.gain_offset)

    def _linear(self, layer: nn.Module) -> nn.Module:
        return self._group(layer)[0]

    def _group(self, *layers: nn.Module) -> Layers:
        adapter, adapted = self._adapter, [layer for layer in layers if isinstance(layer, AdaFuseLinear)]
        for layer in layers:
            base: Any = layer.base_layer if layer in adapted else layer
            if not any(is_kernel_linear(base, self._ops, dtype) for dtype in self._weight_dtypes):
                raise _Unknown(f"its blocks have a {type(base).__name__} that the kernels can't read in {self._dtype}")
        if any(layer.router(adapter) is not None for layer in adapted if layer is not layers[0]):
            raise _Unknown("its router reads in the middle of a group of layers that would be fused")
        if any(layer.setup(adapter).bottleneck for layer in adapted):
            raise _Unknown("its experts are bottlenecks, which the fused step doesn't cover")
        if len({layer.banks(adapter)[0].weight.dtype for layer in adapted if layer.acts(adapter)}) > 1:
            raise _Unknown("its experts are stored in several dtypes")
        return layers

    def _weight(self, tensor: Tensor, kind: str) -> Tensor:
        return tensor if self._copies and tensor.dtype == torch.float32 else self._tensor(tensor, kind)

    def _tensor(self, tensor: Tensor, kind: str) -> Tensor:
        tensor = tensor if self._copies is None else self._copies.of(tensor)
        if tensor.dtype not in self._dtypes:
            raise _Unknown(f"its {kind} are in {tensor.dtype}, not {self._dtype}")
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_contiguous():
            raise _Unknown(f"its {kind} aren't plain tensors")
        return tensor

    def _stock(self, module: Any) -> Any:
        source = type(self._text).__module__
        own = source.startswith("transformers.models.") and type(module).__module__ == source
        if not own or type(module).forward.__module__ != source or generation.replaced_forward(module) is not None:
            raise _Unknown(f"a {type(module).__name__} stands in for, or changes, a stock module")
        return module


def _activation(module: nn.Module) -> str:
    if (name := type(module).__name__) not in _ACTIVATIONS:
        raise _Unknown(f"its activation is {name}, which is neither SiLU nor GELU by tanh")
    return _ACTIVATIONS[name]


def _embed(text: Any, factor: float, blanked: list[int], ids: Tensor) -> tuple[Tensor, Tensor | None]:
    for token in blanked:
        ids = ids.masked_fill(ids == token, text.config.pad_token_id)
    x = text.embed_tokens(ids) if factor == 1 else text.embed_tokens(ids) * factor
    if not getattr(text, "hidden_size_per_layer_input", 0):
        return x, None
    return x, text.project_per_layer_inputs(x, text.get_per_layer_inputs(ids, x))
