"""Has a model with LongRoPE, such as Phi-3, read its text again when its rotary frequencies change.

Keys that were cached before the change don't fit the queries after it. Transformers 5.17 drops them and goes on from
the last token alone. Later releases read again, but count padding and miss a prompt of embeddings.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.generation import CACHE
from ..engine.layout import rotary_limit


class Rereading:
    """Stands in for `prepare_inputs_for_generation` on the base model, so that every decoding loop gets it."""

    def __init__(self, model: Any, replaced: Callable[..., Any] | None) -> None:
        self.model, self.replaced = model, replaced

    def __call__(self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any) -> dict[str, Any]:
        model = self.model
        prepare = self.replaced or functools.partial(type(model).prepare_inputs_for_generation, model)
        inputs = prepare(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        positions, held = kwargs.get("position_ids"), 0 if kwargs.get(CACHE) is None else kwargs[CACHE].get_seq_length()
        if not held or not (inputs.get(CACHE) is None or self._frequencies_change(positions, held)):
            return inputs
        length = input_ids.shape[1] if positions is None else positions.shape[-1]
        if inputs_embeds is not None:
            added = input_ids[:, input_ids.shape[1] - (length - inputs_embeds.shape[1]) :]
            inputs_embeds = torch.cat([inputs_embeds, model.get_input_embeddings()(added)], 1)
        elif input_ids.shape[1] < length:
            raise ValueError(
                "This text grows past the model's `original_max_position_embeddings`, where it must be read again. "
                "Pass all of it as `input_ids`, also the part that the cache holds."
            )
        anew = {CACHE: None, "next_sequence_length": None, "is_first_iteration": True}
        return prepare(input_ids, inputs_embeds=inputs_embeds, **kwargs | anew)

    def _frequencies_change(self, positions: Tensor | None, held: int) -> bool:
        if (limit := rotary_limit(self.model)) is None or positions is None or positions.shape[-1] <= held:
            return False
        return bool(positions[..., :held].max() < limit <= positions.max())


def install_rereading(model: Any) -> None:
    """Phi-3's class drops its cache at the original length even without LongRoPE."""
    if rotary_limit(model) is not None or hasattr(model.config, "original_max_position_embeddings"):
        model.prepare_inputs_for_generation = Rereading(model, vars(model).get("prepare_inputs_for_generation"))


def remove_rereading(model: Any) -> None:
    if isinstance(ours := vars(model).get("prepare_inputs_for_generation"), Rereading):
        del model.prepare_inputs_for_generation
        if ours.replaced is not None:
            model.prepare_inputs_for_generation = ours.replaced
