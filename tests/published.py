"""Tiny checkpoints whose config.json is shaped like a published one: its class, its nesting and its way of spelling.

Sizes, token ids and lengths are shrunk. The comment over each entry names the model that it follows.
"""

import copy
import json

import torch
import transformers
from tiny import VOCAB
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

IMAGE = VOCAB + 1  # past the ids that `batch` draws
_TEXT = {"vocab_size": VOCAB + 8, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_OLD = {**_TEXT, "torch_dtype": "bfloat16", "tie_word_embeddings": False, "rope_theta": 1e6}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_UNUSED_WINDOW = {"use_sliding_window": False, "max_window_layers": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

_MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
_QWEN35 = {
    **_TEXT,
    **{"dtype": "bfloat16", "head_dim": 32, "attn_output_gate": True, "mlp_only_layers": []},
    **{"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 4},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"},
    "rope_parameters": {**_MROPE, "rope_type": "default", "rope_theta": 10000000},
}
_QWEN35_MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN35_MIXTURE |= {"shared_expert_intermediate_size": 64}
_QWEN35_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_QWEN35_TOWER |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
_QWEN35_TOKENS = {"image_token_id": IMAGE, "video_token_id": VOCAB + 2, "tie_word_embeddings": False}
_QWEN35_TOKENS |= {"vision_start_token_id": VOCAB + 3, "vision_end_token_id": VOCAB + 4}

_GEMMA3 = {**_TEXT, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 6, "sliding_window_pattern": 2}
_GEMMA4 = {
    **_TEXT,
    **_SLIDING,
    **{"dtype": "bfloat16", "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 30.0},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0},
    **{"enable_moe_block": False, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}
_GEMMA4_TOKENS = {"image_token_id": IMAGE, "video_token_id": VOCAB + 2, "audio_token_id": VOCAB + 3}
_GEMMA4_TOKENS |= {"dtype": "bfloat16", "tie_word_embeddings": True}
_MISTRAL3 = {"dtype": "bfloat16", "image_token_index": IMAGE, "spatial_merge_size": 2, "tie_word_embeddings": False}
_MISTRAL3 |= {"vision_config": {**_TOWER, "model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}}


def _config(architecture, model_type, settings, **more):
    return {"architectures": [architecture], "model_type": model_type, **settings, **more}


PUBLISHED = {
    # Llama 3.1 8B
    "llama": _config(
        "LlamaForCausalLM", "llama", _OLD, rope_scaling={**_LLAMA3, "original_max_position_embeddings": 64}
    ),
    # Mistral 7B v0.3
    "mistral": _config("MistralForCausalLM", "mistral", _OLD, sliding_window=None, is_decoder=False),
    # Qwen2.5 7B, which names a window and doesn't use it
    "qwen2": _config("Qwen2ForCausalLM", "qwen2", _OLD | _UNUSED_WINDOW, sliding_window=6),
    # Qwen3 8B
    "qwen3": _config("Qwen3ForCausalLM", "qwen3", _OLD | _UNUSED_WINDOW, head_dim=32, rope_scaling=None),
    # Phi-4-mini, which has the class and the LongRoPE of Phi-3
    "phi3": _config(
        *("Phi3ForCausalLM", "phi3", _OLD | {"tie_word_embeddings": True, "partial_rotary_factor": 0.75}),
        rope_scaling={"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 2.0, 4.0, 9.0, 20.0, 40.0]},
        **{"original_max_position_embeddings": 64, "sliding_window": 1024, "rope_theta": 1e4},
    ),
    # SmolLM3 3B
    "smollm3": _config(
        *("SmolLM3ForCausalLM", "smollm3", _OLD | _UNUSED_WINDOW | {"tie_word_embeddings": True}),
        **{"no_rope_layers": [1, 0], "no_rope_layer_interval": 2, "pretraining_tp": 2, "use_cache": False},
    ),
    # Granite 3.3 2B, whose vocabulary is odd
    "granite": _config(
        *("GraniteForCausalLM", "granite", _OLD | {"tie_word_embeddings": True, "vocab_size": VOCAB + 7}),
        **{"attention_multiplier": 0.0625, "embedding_multiplier": 12.0},
        **{"residual_multiplier": 0.22, "logits_scaling": 8.0},
    ),
    # OLMo 2 7B, which is in fp32
    "olmo2": _config("Olmo2ForCausalLM", "olmo2", _OLD, torch_dtype="float32", num_key_value_heads=4),
    # Olmo 3.1 32B
    "olmo3": _config(
        "Olmo3ForCausalLM", "olmo3", _OLD | _SLIDING, rope_scaling={**_YARN, "attention_factor": 1.2}, use_cache=False
    ),
    # OLMoE 1B-7B
    "olmoe": _config(
        *("OlmoeForCausalLM", "olmoe", _OLD | {"num_key_value_heads": 4, "clip_qkv": None}),
        **{"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": False},
    ),
    # Mixtral 8x7B
    "mixtral": _config(
        "MixtralForCausalLM", "mixtral", _OLD, num_local_experts=8, num_experts_per_tok=2, sliding_window=None
    ),
    # Qwen3 30B-A3B
    "qwen3_moe": _config(
        *("Qwen3MoeForCausalLM", "qwen3_moe", _OLD | _UNUSED_WINDOW | {"head_dim": 32, "mlp_only_layers": []}),
        **{"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    # Qwen3.5 9B
    "qwen3_5": _config(
        *("Qwen3_5ForConditionalGeneration", "qwen3_5", _QWEN35_TOKENS),
        text_config={**_QWEN35, "model_type": "qwen3_5_text"},
        vision_config={**_QWEN35_TOWER, "model_type": "qwen3_5"},
    ),
    # Qwen3.5 122B-A10B
    "qwen3_5_moe": _config(
        *("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", _QWEN35_TOKENS),
        text_config={**_QWEN35, **_QWEN35_MIXTURE, "model_type": "qwen3_5_moe_text"},
        vision_config={**_QWEN35_TOWER, "model_type": "qwen3_5_moe"},
    ),
    # Gemma 3 1B
    "gemma3_text": _config(
        *("Gemma3ForCausalLM", "gemma3_text", _GEMMA3 | {"torch_dtype": "bfloat16", "num_key_value_heads": 1}),
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "cache_implementation": "hybrid"},
    ),
    # Gemma 3 4B
    "gemma3": _config(
        *("Gemma3ForConditionalGeneration", "gemma3", {"torch_dtype": "bfloat16", "mm_tokens_per_image": 4}),
        **{"image_token_index": IMAGE, "boi_token_index": VOCAB + 2, "eoi_token_index": VOCAB + 3},
        text_config={**_GEMMA3, "model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        vision_config={**_TOWER, "model_type": "siglip_vision_model", "image_size": 16, "patch_size": 8},
    ),
    # Gemma 4 31B
    "gemma4": _config(
        *("Gemma4ForConditionalGeneration", "gemma4", _GEMMA4_TOKENS | {"audio_config": None}),
        text_config={**_GEMMA4, "model_type": "gemma4_text", "vocab_size_per_layer_input": VOCAB + 8},
        vision_config={**_TOWER, "model_type": "gemma4_vision", "head_dim": 16, "position_embedding_size": 16},
    ),
    # Gemma 4 12B
    "gemma4_unified": _config(
        *("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", _GEMMA4_TOKENS),
        text_config={**_GEMMA4, "model_type": "gemma4_unified_text"},
        vision_config={"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 8},
        audio_config={"audio_embed_dim": 16},
    ),
    # Mistral Small 3.1
    "mistral3": _config(
        *("Mistral3ForConditionalGeneration", "mistral3", _MISTRAL3),
        text_config={**_TEXT, "model_type": "mistral", "head_dim": 32, "rope_theta": 1e9, "sliding_window": None},
    ),
    # Devstral Small 2, which has Ministral 3's blocks
    "ministral3": _config(
        *("Mistral3ForConditionalGeneration", "mistral3", _MISTRAL3),
        text_config={
            **{**_TEXT, "model_type": "ministral3", "head_dim": 32, "sliding_window": None},
            "rope_parameters": {**_YARN, "type": "yarn", "rope_theta": 1e8, "llama_4_scaling_beta": 0.1},
        },
    ),
}


def save_published(name, folder, **text):
    """Random weights and a tokenizer beside that config.json. `text` changes the settings of the text model."""
    settings = copy.deepcopy(PUBLISHED[name])
    settings.get("text_config", settings).update(text)
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / "config.json").write_text(json.dumps(settings))
    config = AutoConfig.from_pretrained(folder)
    dtype = config.dtype or config.get_text_config().dtype
    torch.manual_seed(0)
    model = getattr(transformers, settings["architectures"][0])._from_config(config, dtype=torch.float32)
    unsettle(model)
    model.generation_config = GenerationConfig(bos_token_id=1, pad_token_id=0)
    model.to(dtype).save_pretrained(folder)
    file.write_text(json.dumps(settings))
    _tokenizer().save_pretrained(folder)
    return str(folder)


def _tokenizer():
    """Of single bytes. For a Qwen, `AutoTokenizer` would read any other kind as this one."""
    tokens = ["<pad>", "<s>", "</s>", "Ġ", "Ċ", *map(chr, range(ord("!"), ord("~") + 1))][:VOCAB]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def unsettle(model):
    """Gains and scalars start at 0 or 1, which would hide a step that dropped them."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn(tensor.shape)
        elif name.endswith("mlp.gate.weight"):
            tensor.normal_(std=0.3)
        if name.endswith("A_log"):
            tensor -= 3  # so that a state lasts
        if name.endswith("experts.down_proj"):
            tensor *= 0.3  # rounding flips some of the base's own choices
