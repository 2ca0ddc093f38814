"""Which calls our loop, the merges and each kind of cache can serve. A `why_...` gives a reason against, or `None`."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from .._compat import generation
from ..engine.families.catalogue import MULTIMODAL
from ..engine.layout import Layout, held_layers, why_not_plain, why_rotary_varies, windows_of
from ..engine.plan import Plan
from ..tuner.layers.linear import is_plain_linear
from .call import GenerateCall

_PLAIN_INPUTS = {"input_ids", "attention_mask", "position_ids", generation.CACHE, "use_cache", "logits_to_keep"}
_GIVE_POSITIONS = ("mm_token_type_ids", "image_grid_thw", "video_grid_thw")
"""In a step without pixels, Qwen3.5 would only work out positions from these."""
_STRAY_WINDOW = "its cache has a sliding window that its attention doesn't"


def why_stock_loop(call: GenerateCall, arguments: dict[str, Any]) -> str | None:
    config, cache = arguments["generation_config"], arguments.get(generation.CACHE)
    if call.strategy == "off":
        return 'the call asked for `adafuse_strategy="off"`'
    if mode := generation.unserved_mode(config, arguments.get("assistant_model")):
        return f"it uses {mode}"
    if generation.searches_beams(config) and call.speculates:
        return "beam search guesses nothing"
    if generation.searches_beams(config) and generation.has_own_beam_search(call.state.model):
        return "the model has a beam search of its own"
    if arguments.get("synced_gpus"):
        return "it uses `synced_gpus`"
    for option in ("output_attentions", "output_hidden_states"):
        if getattr(config, option):
            return f"it uses `{option}`"
    if objection := _why_not_dynamic(cache if config.use_cache else None):
        return objection
    if (call.speculates or config.prompt_lookup_num_tokens is not None) and (objection := _why_no_guesses(call)):
        return objection
    if call.inspection.objection or not (recurrent := why_not_plain(cache)):
        return call.inspection.objection
    return recurrent if Plan(call.state, call.inspection, call.strategy).layout is None else None


def _why_no_guesses(call: GenerateCall) -> str | None:
    if call.inspection.objection or call.merges:
        return call.inspection.objection or "merged weights hold one token's route, and each guess has its own"
    if (layout := (plan := Plan(call.state, call.inspection, call.strategy)).layout) is None:
        return f"guesses need a paged cache, and {plan.reasons[-1]}"
    return "a recurrent state can't take a wrong guess back" if layout.is_recurrent else None


def _why_not_dynamic(cache: Any) -> str | None:
    if cache is None:
        return "it uses no key-value cache"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"it uses {'an offloaded' if getattr(cache, 'offloading', False) else 'a'} {type(cache).__name__}"
    return why_not_plain(cache, recurrent=True)


def check_mergeable(call: GenerateCall) -> None:
    refusal = f'`adafuse_strategy="{call.strategy}"`'
    if call.adapter is not None:
        call.state.config(call.adapter)._require_lora(f"merged by {refusal}")
    if len(set(call.choice.mixes)) > 1:
        raise ValueError(f'{refusal} needs one route for the whole batch, but `experts` differs by row. Use "gather".')
    for layer in call.state.layers:
        if layer.acts(call.adapter) and not is_plain_linear(layer.base_layer):
            kinds = (
                f"{type(layer.base_layer).__name__} with a {type(getattr(layer.base_layer, 'weight', None)).__name__}"
            )
            raise ValueError(f'{refusal} can\'t merge into a quantized or sharded base layer ({kinds}). Use "auto".')


def as_text(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """A multimodal class's `inputs`, without what only says that their tokens are text."""
    if model.config.model_type not in MULTIMODAL:
        return inputs
    kinds = {name: inputs.get(name) for name in ("token_type_ids", "mm_token_type_ids")}
    inputs = inputs | {name: None for name, own in kinds.items() if own is not None and not own.any()}
    if not inputs.get("mm_encoder_outputs"):
        inputs["mm_encoder_outputs"] = None
    positions = inputs.get("position_ids")  # Qwen3.5's end with a time, a height and a width, which text has alike
    if positions is not None and positions.ndim == 3 and (positions[-3:] == positions[-1]).all():
        inputs |= {"position_ids": positions[-1], **dict.fromkeys(_GIVE_POSITIONS)}
    return inputs


def _why_not_plain_inputs(inputs: dict[str, Any]) -> str | None:
    """`inputs` are those that the stock loop would give the model."""
    if extra := sorted(k for k, v in inputs.items() if k not in _PLAIN_INPUTS and v is not None and v is not False):
        return f"each step takes `{extra[0]}`"
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if any(part is not None and not (isinstance(part, Tensor) and part.ndim == 2) for part in (mask, positions)):
        return "its mask or positions aren't two-dimensional"
    return _why_not_dynamic(inputs.get(generation.CACHE))


def why_own_cache(inputs: dict[str, Any], decoding: bool) -> str | None:
    """Why the step with these `inputs` must stay on Transformers' cache. Unless it is `decoding`, it has the prompt."""
    if objection := _why_not_plain_inputs(inputs):
        return objection
    cache, mask, new = inputs[generation.CACHE], inputs.get("attention_mask"), inputs["input_ids"].shape[1]
    lengths = {layer.get_seq_length() for layer in held_layers(cache) if hasattr(layer, "keys")}
    lengths |= {int(cache.get_seq_length()), *(() if mask is None else (mask.shape[1] - new,))}
    if len(lengths) != 1 or not new or (decoding and (new > 1 or 0 in lengths)):
        return "its layers don't all cache every token"
    return None


def why_not_paged(layout: Layout, inputs: dict[str, Any]) -> str | None:
    """A caller's cache may keep every token of a layer whose attention slides anyway."""
    if inputs.get("position_ids") is None:
        return "its steps take no positions"
    cache, new = inputs[generation.CACHE], inputs["input_ids"].shape[1]
    if layout.prompt_limit and new > 1 and cache.get_seq_length() + new > layout.prompt_limit:
        return _STRAY_WINDOW
    windows = windows_of(cache) or [None] * len(layout.layers)
    if windows != [layer.window for layer in layout.layers] and (any(windows) or layout.prompt_limit):
        return "its cache was made for another configuration"
    return None


def why_not_dense(model: Any, layout: Layout | None, cache: Any) -> str | None:
    """A dense cache keeps every token, and leaves the windows to the model's masks."""
    config = model.config.get_text_config()
    if objection := why_rotary_varies(model) or why_not_plain(cache):
        return objection
    if not generation.takes_static_cache(model):
        return f"{type(model).__name__} doesn't support a static cache"
    if (attention := generation.attention_implementation(config)) not in ("sdpa", "eager"):
        return f'`attn_implementation="{attention}"` can\'t be captured with a padded cache'
    masks_slide = getattr(config, "layer_types", None) if layout is None else layout.prompt_limit is None
    return _STRAY_WINDOW if any(windows_of(cache)) and not masks_slide else None
