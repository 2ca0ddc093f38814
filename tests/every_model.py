"""Builds any causal language model of the installed Transformers at a tiny size, with random weights."""

import contextlib
import dataclasses

import torch
from tiny import VOCAB
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_NUMBERS = 40_000_000
"""A model is counted on the meta device first, so one that stays large takes no memory."""

_NAMES_BY_VALUE = {
    VOCAB: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim d_ff d_inner n_inner dff dim_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size feed_forward_size moe_shared_expert_intermediate_size",
    16: "head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim hidden_size_per_layer_input "
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size mamba_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads attention_heads decoder_attention_heads encoder_attention_heads num_key_value_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads "
    "linear_num_heads zero_expert_num index_num_heads swa_num_attention_heads swa_num_key_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_SIZES = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
_SPECIAL = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 16},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 1, "attn_layer_offset": 0},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


class Unbuildable(Exception):
    """Says why a type can't be made, or can't run by itself, at a tiny size."""


def build(model_type, **overrides):
    """A model in fp32 and eval mode, which has run once. The same arguments give the same weights."""
    try:
        settings = _shrunk(AutoConfig.for_model(model_type)) | _SPECIAL.get(model_type, {}) | overrides
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
        if (numbers := sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))) > MOST_NUMBERS:
            raise MemoryError(f"it still holds {numbers:,} numbers")
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), dtype=torch.float32)
        with torch.no_grad():
            model.eval()(input_ids=torch.tensor([[3, 4, 5]]), use_cache=False)
    except Exception as error:
        raise Unbuildable(f"{model_type}: {type(error).__name__}: {str(error).strip()[:200]}") from error
    return model


def _shrunk(default):
    """The settings that make `default`, and the configurations inside it, small."""
    names = [field.name for field in dataclasses.fields(default)]
    settings = {}
    for name in names:
        value = None
        with contextlib.suppress(Exception):  # some settings can only be read for one layer at a time
            value = getattr(default, name)
        if isinstance(value, PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **_shrunk(value)}
        elif name in _SIZES and (type(value) is int or name in ("num_key_value_heads", "pad_token_id")):
            settings[name] = _SIZES[name]
        elif name in ("eos_token_id", "forced_eos_token_id"):
            settings[name] = None
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings
