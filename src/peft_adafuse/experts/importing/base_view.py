"""What reading a LoRA needs to know of the base model."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ...tuner.checks import is_finite
from ...tuner.keys import bare
from ...tuner.layers.linear import AdaFuseLinear
from ...tuner.targeting.targets import Survey, find_head
from .sources import LoraError

_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


class BaseView:
    """A base model's modules under the names that a LoRA's file may have for them.

    Attributes:
        modules: The base's own modules, by name.
        banked: The layers that can hold banks.
        tied: Whether the head shares the embedding's weight.
    """

    def __init__(self, model: Any, survey: Survey) -> None:
        self.model, self.survey = model, survey
        self.modules: dict[str, Any] = {
            name: module.base_layer if isinstance(module, AdaFuseLinear) else module
            for name, module in model.named_modules(remove_duplicate=False)
        }
        self._names = {bare(name): name for name in self.modules}
        self.head = find_head(model)
        self.embedding = next(name for name, own in self.modules.items() if own is model.get_input_embeddings())
        self.banked = {*survey.usable, *([self.head] if self.head else ())}
        self.tied = self.head is not None and self.modules[self.head].weight is self.modules[self.embedding].weight
        self.dtype = torch.promote_types(model.dtype, torch.float32)

    def place(self, module: str) -> str | None:
        """The base's name for a module that a file names."""
        return module if module in self.modules else self._names.get(bare(module))

    def check_block(self, module: str) -> None:
        """Refuse a module of a decoder block past the last one. Checkpoints number their prediction layers on."""
        block = re.match(rf"{re.escape(bare(self.survey.prefix))}\.(\d+)\.", bare(module))
        count, config = len(self.modules[self.survey.prefix]), self.model.config.get_text_config()
        predicting = max(getattr(config, name, None) or 0 for name in _PREDICTION_LAYERS)
        if block and int(block[1]) >= count + predicting:
            raise LoraError(
                f"It has weights for `{module}`, and this base model's blocks are 0 to {count - 1}. It was trained for "
                "another model."
            )

    def check_vocabulary(self, key: str, needed: int) -> None:
        if needed != (size := self.modules[self.embedding].num_embeddings):
            raise LoraError(
                f"Its `{key}` needs a vocabulary of {needed} tokens, and the base has {size}. Call "
                f"`base.resize_token_embeddings({needed})` first, and use the LoRA's tokenizer."
            )

    def editable(self, name: str, leaf: str) -> Tensor:
        """The base's tensor, if running its module with another one in its place has the effect that PEFT's has."""
        module, survey = self.modules[name], self.survey
        own = getattr(module, leaf)
        if type(own) not in (nn.Parameter, Tensor) or own.is_meta or not own.is_floating_point() or own.itemsize < 2:
            raise LoraError(
                f"It changes `{name}.{leaf}` itself, which is quantized, sharded or offloaded in this base."
            )
        always_runs = name.startswith(f"{survey.prefix}.") and ".experts." not in name
        if always_runs and module not in survey.traced.called:
            raise LoraError(f"It changes `{name}.{leaf}`, and this base model doesn't call that module on text.")
        return own


def check_values(key: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point() or not is_finite(tensor.float()):
        raise LoraError(f"`{key}` holds values that aren't finite floating-point numbers.")
