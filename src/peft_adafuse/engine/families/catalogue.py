"""The families that get the fused step, by the `model_type` of their text model."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    """What a block's modules don't tell by themselves. The defaults are Llama's.

    Attributes:
        norms: The block's norms before and after its mixer, and before and after its feed-forward part.
        gain_offset: 1 where a norm multiplies by `1 + weight`.
        wide_norms: Whether `q_norm` and `k_norm` span all heads, rather than each.
        gated: Whether `q_proj` also gives gates for the attention's output.
        boosted: Whether queries grow with the position, by `llama_4_scaling_beta`.
        multipliers: Whether the embeddings, the parts and the logits have Granite's factors.
        caps_logits: Whether `final_logit_softcapping` applies.
    """

    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    gain_offset: int = 0
    wide_norms: bool = False
    gated: bool = False
    boosted: bool = False
    multipliers: bool = False
    caps_logits: bool = False

    def logit_form(self, config: Any) -> tuple[float, float | None]:
        """The factor on the logits and their cap, by the text model's configuration."""
        factor = 1 / config.logits_scaling if self.multipliers else 1.0
        return factor, config.final_logit_softcapping if self.caps_logits else None


_AROUND = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
_AFTER = (None, "post_attention_layernorm", None, "post_feedforward_layernorm")

FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3", "mixtral", "qwen3_moe"), Family()),
    **dict.fromkeys(("olmo2", "olmo3"), Family(_AFTER, wide_norms=True)),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Family(gain_offset=1, gated=True)),
    "gemma3_text": Family(_AROUND, gain_offset=1, caps_logits=True),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), Family(_AROUND, caps_logits=True)),
    "granite": Family(multipliers=True),
    "ministral3": Family(boosted=True),
    "olmoe": Family(wide_norms=True),
}

MULTIMODAL = {
    **dict.fromkeys(("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe"), ()),
    **dict.fromkeys(("gemma4", "gemma4_unified"), ("image_token_id", "video_token_id", "audio_token_id")),
}
"""Classes that hand text to one of those, and the settings that name tokens which they embed as padding."""


def family_name(config: Any) -> str:
    return config.get_text_config().model_type if config.model_type in MULTIMODAL else config.model_type
