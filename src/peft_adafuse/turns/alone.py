"""Loads no more of a base model than the turn router reads, for a process that doesn't run the rest."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..routing.channel import Channel
from ..tuner.kept import Kept
from ..tuner.targeting.targets import find_blocks, find_decoder
from .trunk import DEPTH, Trunk


def load_trunk(load: Callable[[Callable[[type], type]], Any]) -> Trunk:
    """`load` loads the base, as the class that its argument makes of the checkpoint's."""
    prefix, blocks = find_blocks(model := load(_shortened))
    return Trunk(model, find_decoder(model, prefix), blocks, Channel(), Kept(), lambda: None)


def _shortened(kind: Any) -> type:
    """Transformers builds a model without memory, and then reads only the weights that it has a place for."""
    if not issubclass(kind, PreTrainedModel):
        warnings.warn("This base isn't one of Transformers' own classes, so all of it is loaded.", stacklevel=1)
        return kind

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__(model, *args, **kwargs)
        del find_blocks(model)[1][DEPTH:]
        if not model.all_tied_weights_keys:
            model.set_output_embeddings(nn.Identity())
        model._keys_to_ignore_on_load_unexpected = {".*"}

    return type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})
