"""A view of a model whose attention is ours. The model itself stays as it is, for its other users and threads."""

import copy
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from ..._compat.generation import switch_attention
from ..._compat.torch import with_children

NAME = "adafuse_paged"
Attend = Callable[..., Tensor]
"""Takes queries, keys and values `[tokens, heads, dim]`, the mask and the model's options; gives the first's shape."""


def twin_of(model: Any, attend: Attend) -> Any:
    """Shallow copies of the modules from `model` down to each attention. All tensors and other modules are shared."""
    configs: dict[int, Any] = {}

    def visit(module: nn.Module) -> nn.Module:
        children = {name: visit(child) for name, child in module.named_children()}
        config = vars(module).get("config")
        unchanged = all(child is getattr(module, name) for name, child in children.items())
        if not children or (unchanged and not isinstance(config, PreTrainedConfig)):
            return module
        twin = with_children(module, children)
        if isinstance(config, PreTrainedConfig):
            vars(twin).update(config=copy.deepcopy(config, configs), adafuse_attend=attend)
            switch_attention(twin.config, NAME)
        forward = vars(twin).pop("forward", None)  # a library's wrapper would call the original module
        if isinstance(forward, types.MethodType) and not hasattr(forward, "__wrapped__"):
            twin.forward = types.MethodType(forward.__func__, twin)  # type: ignore[method-assign]
        return twin

    return visit(model)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    mask = args[0] if args else options.pop("attention_mask", None)
    return module.adafuse_attend(*(part[0].transpose(0, 1) for part in (query, key, value)), mask, options)[None], None


AttentionInterface.register(NAME, _attention)
