"""Milliseconds per token through `generate` for each family with a fused step, on random bf16 weights."""

import functools
from typing import Any

import harness
import torch
from harness import PROMPT, SHORT, TINY, adapted, base_model, generator, ms_per_token, our_ms_per_token

ROWS, LONG = (2, harness.LONG) if TINY else (32, 104)
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _shape(family: str, *sizes: int, vocabulary: int, **others: Any) -> tuple[str, dict[str, Any]]:
    return family, dict(zip(_NAMES, sizes, strict=True)) | {"vocab_size": vocabulary, **others}


_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
_GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 16.0}
_GRANITE |= {"attention_multiplier": 1 / 128}
_E4B = {"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0}
_A3B = {"head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128, "norm_topk_prob": True}
FAMILIES = {
    "Qwen3-8B": harness.SHAPES["Qwen3-8B"],
    "Gemma3-4B": _shape("gemma3_text", 2560, 10240, 34, 8, 4, vocabulary=262208, sliding_window=1024),
    "Gemma4-E4B": _shape("gemma4_text", 2560, 10240, 42, 8, 2, vocabulary=262144, **_E4B),
    "Phi-4-mini": _shape("phi3", 3072, 8192, 32, 24, 8, vocabulary=200064, rope_parameters=_LONGROPE),
    "Granite-8B": _shape("granite", 4096, 12800, 40, 32, 8, vocabulary=49159, **_GRANITE),
    "OLMo3-7B": _shape("olmo3", 4096, 11008, 32, 32, 32, vocabulary=100278),
    "SmolLM3-3B": _shape("smollm3", 2048, 11008, 36, 16, 4, vocabulary=128256),
    "Ministral3-8B": _shape("ministral3", 4096, 14336, 34, 32, 8, vocabulary=131072),
    "Qwen3.5-9B": _shape("qwen3_5_text", 4096, 12288, 32, 16, 4, vocabulary=248320),
    "OLMoE-1B-7B": _shape("olmoe", 2048, 1024, 16, 16, 16, vocabulary=50304),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 2048, 6144, 48, 32, 4, vocabulary=151936, **_A3B),
}
harness.SHAPES.update(FAMILIES)


def build(shape: str, **overrides: Any) -> Any:
    base = base_model(shape, **overrides | ({"num_hidden_layers": 4} if TINY else {}))
    for name, gain in base.named_parameters() if shape == "Gemma4-E4B" else ():
        if "k_norm" in name:  # its attention has no scale, so with gains of 1 rounding would decide the logits
            gain.data /= 16
    return base


def family(shape: str) -> dict[str, Any]:
    bandwidth, base = harness.copy_bandwidth(), build(shape)
    figures = {"blocks": base.config.num_hidden_layers, "floor": weight_bytes(base) / bandwidth}
    figures["base"] = ms_per_token(generator(base), SHORT + 8, 1)
    figures[f"{ROWS} rows' caches"] = ROWS * _cache_bytes(base) / bandwidth
    with adapted(base) as model, harness.keeping_every_cache():
        figures["AdaFuse"] = our_ms_per_token(model, long=LONG, repeats=3)
        figures[f"{ROWS} rows"] = our_ms_per_token(model, rows=ROWS, long=LONG, repeats=1)
    return figures


def weight_bytes(base: Any) -> float:
    """Of a mixture, one token reads the gate and the experts that it chose."""
    shares = {"mlp.gate.weight": 1.0}
    if chosen := getattr(base.config, "num_experts_per_tok", None):
        shares |= dict.fromkeys(("experts.gate_up_proj", "experts.down_proj"), chosen / base.config.num_experts)
    named = base.named_parameters()
    mixtures = sum(weight.nbytes * share for name, weight in named for end, share in shares.items() if end in name)
    return harness.weight_bytes(base) + mixtures


@torch.no_grad()
def _cache_bytes(base: Any) -> int:
    """What a step moves for one row halfway through the answer. A recurrent state is read and written."""
    tokens = torch.ones(1, PROMPT + (LONG + SHORT) // 2, dtype=torch.long, device=base.device)
    cache = next(value for value in base(tokens, use_cache=True).values() if hasattr(value, "layers"))
    keys = [layer.keys for layer in cache.layers if getattr(layer, "keys", None) is not None]
    states = [layer.recurrent_states[0] for layer in cache.layers if hasattr(layer, "recurrent_states")]
    return 2 * sum(tensor.nbytes for tensor in (*keys, *states))


if __name__ == "__main__":
    harness.run_sections(__doc__, {shape: functools.partial(family, shape) for shape in FAMILIES}, "families.json")
