"""A tiny model of each family that has the fused step, beyond those in tiny.py."""

import torch
from published import unsettle
from tiny import VOCAB, adapt
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1}
COMMON |= {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.5] * 6, "long_factor": [9.0] * 6}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

ROWS = {
    "gemma3_text": {**SLIDING, "query_pre_attn_scalar": 9, "final_logit_softcapping": 2.0},
    "gemma4_text": {
        **{"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "sliding_window": 6},
        **{"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 2.0},
        **{"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB},
    },
    "gemma4_unified_text": {
        **SLIDING,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64, "max_position_embeddings": 256},
    "granite": {
        **{"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 4.0},
        "vocab_size": VOCAB + 3,
    },
    "olmo2": {},
    "olmo3": SLIDING,
    "smollm3": {"no_rope_layers": [1, 0]},
    "ministral3": {"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.7}, "max_position_embeddings": 32},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **MIXTURE, "shared_expert_intermediate_size": 96},
    "qwen3_moe": {**MIXTURE, "norm_topk_prob": True},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 8, "sliding_window": 6},
}


def model_of(family, device, **overrides):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | ROWS[family] | overrides))
    unsettle(base)
    for parameter in (*base.parameters(), *(buffer for name, buffer in base.named_buffers() if "freq" not in name)):
        parameter.data = parameter.data.bfloat16()
    return adapt(base.to(device))
