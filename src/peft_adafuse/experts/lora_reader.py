"""Matches a LoRA's tensors to a base model. Every tensor is used, shown to change nothing, or named in an error."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..ops.mixing import Factors
from ..tuner.checks import is_finite, some
from ..tuner.keys import plain
from ..tuner.layer import linear_features
from ..tuner.targets import Survey
from ..tuner.tensor_parallel import whole
from .lora_options import LoraOptions
from .sources import LoraContents, LoraError, Source

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(\.[^.]+)?\.weight")
_STORED_AS = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
_CONTAINERS = re.compile(r"^((module|base_model|model|language_model|text_model|transformer|decoder)\.)*")
_NOT_LORA = {"lora_magnitude_vector": "DoRA", "lora_embedding_": "changed embeddings", ".lora_B.bias": "biases"}


@contextmanager
def naming(name: str, source: Source) -> Iterator[None]:
    """Say in a `LoraError` which LoRA it is about."""
    try:
        yield
    except LoraError as error:
        raise LoraError(f"Can't use the LoRA {name!r} from {source}. {error}") from error


class LoraReader:
    """Reads LoRAs for one base model. Make it before the model's layers are wrapped."""

    def __init__(self, base: Any, survey: Survey) -> None:
        self._base, self._survey = base, survey
        self._linears = {_bare(name): name for name in survey.linears}
        self._modules = {_bare(name): module for name, module in base.named_modules(remove_duplicate=False)}
        self._embeddings = (base.get_input_embeddings(), base.get_output_embeddings())

    def read(self, contents: LoraContents) -> dict[str, Factors]:
        """The LoRA by the base's module names, on the CPU, with its scales folded into `b`."""
        options = LoraOptions(contents.parse_config())
        pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in contents.parse_weights().items():
            if (match := _FACTOR.fullmatch(plain(key))) is None:
                self._check_unchanged(key, tensor)
            elif pairs[match["module"]].setdefault(match["factor"], tensor) is not tensor:
                raise LoraError(f"It holds several adapters' weights for one module, such as `{key}`.")
        lora: dict[str, Factors] = {}
        for module, pair in pairs.items():
            if (name := self._place(module, pair)) is None:
                continue
            if name in lora:
                raise LoraError(f"It holds weights for `{name}` twice, under different prefixes.")
            if not (options.targets(module) or options.targets(name)):
                raise LoraError(f"It holds weights for `{module}`, which its own `target_modules` leave out.")
            lora[name] = self._factors(module, name, pair, options)
        if not lora:
            raise LoraError("It holds no LoRA weights for the decoder blocks. Was it saved from a sharded model?")
        if options.names_targets and (
            missing := [n for n in self._survey.usable if options.targets(n) and n not in lora]
        ):
            raise LoraError(f"It targets {some(missing)}, but has no weights there. Is it for a smaller base model?")
        self._warn_about_name(options.base_name)
        return lora

    def _place(self, module: str, pair: dict[str, Tensor]) -> str | None:
        """The base's name for `module`; `None` for one outside the blocks that training never reached."""
        if len(pair) < 2:
            raise LoraError(f"`{module}.lora_{'B' if 'A' in pair else 'A'}.weight` is missing.")
        if (name := self._linears.get(_bare(module))) in self._survey.unfit:
            raise LoraError(f"It adapts `{module}`, which can't hold experts: {self._survey.unfit[name]}.")
        if name is not None:
            return name
        if self._is_embedding(module):
            raise LoraError(f"It adapts `{module}`. Changed embeddings or heads can't be imported: experts share them.")
        in_blocks = _bare(module).startswith(f"{_bare(self._survey.prefix)}.")
        if in_blocks or pair["B"].any():
            raise LoraError(f"It adapts `{module}`, which isn't a linear layer of this base model's decoder blocks.")
        return None

    def _factors(self, module: str, name: str, pair: dict[str, Tensor], options: LoraOptions) -> Factors:
        rank, scale = options.rank_and_scale(module, name)
        inputs, outputs = linear_features(self._survey.linears[name])  # type: ignore[misc]
        for factor, shape in (("A", [rank, inputs]), ("B", [outputs, rank])):
            key, tensor = f"{module}.lora_{factor}.weight", pair[factor]
            if list(tensor.shape) != shape:
                raise LoraError(
                    f"`{key}` has shape {list(tensor.shape)}, where this base model and the LoRA's rank, {rank}, need "
                    f"{shape}. It is for another base model, or its two files come from different saves."
                )
            if not tensor.is_floating_point() or not is_finite(tensor.float()):
                raise LoraError(f"`{key}` holds values that aren't finite floating-point numbers.")
        dtype = torch.promote_types(self._base.dtype, torch.float32)
        return Factors(pair["A"].to(dtype), pair["B"].T.to(dtype) * scale)

    def _check_unchanged(self, key: str, tensor: Tensor) -> None:
        """PEFT often saves embeddings and other modules whole. They are harmless if they are the base's own."""
        for mark, feature in _NOT_LORA.items():
            if mark in key:
                raise LoraError(f"It holds `{key}`, and {feature} can't be imported exactly.")
        module, _, leaf = _STORED_AS.sub("", plain(key)).rpartition(".")
        own = getattr(self._modules.get(_bare(module)), leaf, None)
        if not isinstance(own, Tensor):
            raise LoraError(f"It holds `{key}`, which is neither a LoRA weight nor a weight of this base model.")
        if own.is_meta:
            raise LoraError(f"It holds `{key}`, which can't be compared with the base's, as that is offloaded.")
        own = whole(own).detach().cpu()
        narrower = min(own.dtype, tensor.dtype, key=lambda dtype: dtype.itemsize)
        if not torch.equal(own.to(narrower), tensor.to(narrower)):
            what = "embeddings or heads" if self._is_embedding(module) else "biases" if leaf == "bias" else "modules"
            sizes = "" if own.shape == tensor.shape else f" (shape {list(tensor.shape)}, not {list(own.shape)})"
            raise LoraError(
                f"Its `{key}` differs from the base's{sizes}. Changed {what} can't be imported: experts share them."
            )

    def _is_embedding(self, module: str) -> bool:
        return (found := self._modules.get(_bare(module))) is not None and found in self._embeddings

    def _warn_about_name(self, theirs: Any) -> None:
        if theirs and (ours := self._base.name_or_path) and str(theirs).rstrip("/") != ours.rstrip("/"):
            warnings.warn(
                f"A LoRA names {theirs!r} as its base model, and this one is {ours!r}. Their shapes agree, so it is "
                "used; check that their weights are the same.",
                stacklevel=1,
            )


def _bare(name: str) -> str:
    """A module's name without the containers that model classes and Transformers releases put it in."""
    return _CONTAINERS.sub("", plain(name))
