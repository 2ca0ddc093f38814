"""Matches a LoRA's tensors to a base model. Each is used, shown to change nothing, or named in a warning or error."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..._compat.peft import converted_lora_weights
from ...ops.edits import Edit
from ...ops.mixing import Factors
from ...tuner.checks import is_finite, some
from ...tuner.keys import KEY_PREFIX, plain
from ...tuner.layers.edits import lora_features
from ...tuner.layers.linear import linear_features
from ...tuner.layers.tensor_parallel import whole
from ...tuner.targeting.targets import Survey
from . import mlx
from .base_view import BaseView, check_values
from .lora_options import LoraOptions
from .replacements import Replacements
from .sources import LoraContents, LoraError, Source

_LORA_KEY = re.compile(
    r"(?P<module>.+?)(?P<depth>(\.base_layer)*)\.lora_(embedding_)?(?P<part>A|B|magnitude_vector)"
    r"(\.(?!weight$|bias$)[^.]+)?(\.weight|(?P<bias>\.bias))?"
)
Parts = dict[str, Tensor]
"""One module's LoRA tensors: `"A"`, `"B"`, and perhaps `"bias"` and `"magnitude_vector"`."""


class Lora(NamedTuple):
    """A LoRA by the base's module names, on the CPU, with its scales folded into `b`.

    Attributes:
        factors: Of the layers that can hold banks.
        vectors: Of some of those, by layer and kind: `"gains"` or `"biases"`.
        edits: Everything else.
    """

    factors: dict[str, Factors]
    vectors: dict[tuple[str, str], Tensor]
    edits: list[Edit]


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
        self._base = BaseView(base, survey)

    @torch.no_grad()
    def read(self, contents: LoraContents) -> Lora:
        options, weights = LoraOptions(contents.parse_config()), contents.parse_weights()
        if options.from_mlx:
            weights = mlx.peft_weights(weights)
        for match in filter(None, (_LORA_KEY.fullmatch(plain(key)) for key in weights)):
            self._base.check_block(match["module"])
        if not options.from_mlx:
            options.follow_conversion(self._base.model)
            weights = self._up_to_date(weights)
        lora, notes = _Reading(self._base, options).read(weights)
        if options.ignored:
            notes.append(f"its configuration has the unknown keys {some(options.ignored)}")
        if notes:
            where = contents.files.config.parent
            warnings.warn(f"The LoRA in {where} is used as PEFT uses it, though {'; and '.join(notes)}.", stacklevel=1)
        self._warn_about_name(options.base_name)
        return lora

    def _up_to_date(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Transformers has renamed some modules, and fused a mixture's experts, since some LoRAs were saved."""
        matches = {key: _LORA_KEY.fullmatch(plain(key)) for key in weights}
        stray = {key for key, match in matches.items() if match and self._base.place(match["module"]) is None}
        try:
            moved = stray and converted_lora_weights(
                self._base.model, {KEY_PREFIX + plain(k): weights[k] for k in stray}
            )
        except (ValueError, RuntimeError, KeyError) as error:
            raise LoraError(f"PEFT can't fit its weights for {some(stray)} to this base model: {error}") from error
        return {key: tensor for key, tensor in weights.items() if key not in stray} | (moved or {})

    def _warn_about_name(self, theirs: Any) -> None:
        if theirs and (ours := self._base.model.name_or_path) and str(theirs).rstrip("/") != ours.rstrip("/"):
            warnings.warn(
                f"A LoRA names {theirs!r} as its base model, and this one is {ours!r}. Their shapes agree, so it is "
                "used; check that their weights are the same.",
                stacklevel=1,
            )


class _Reading:
    """The reading of one LoRA. A tensor is used as PEFT would use it, or skipped if PEFT would skip it."""

    def __init__(self, base: BaseView, options: LoraOptions) -> None:
        self._base, self._options = base, options
        self._lora = Lora({}, {}, [])
        self._skipped: list[str] = []
        self._replaced = Replacements(base, options)

    def read(self, weights: dict[str, Tensor]) -> tuple[Lora, list[str]]:
        """The LoRA, and what to warn of."""
        base, options = self._base, self._options
        adapted, others = self._sort(weights)
        if options.from_mlx and self._skipped:
            raise LoraError(f"It is MLX's, and this base model has no place for {some(self._skipped)}.")
        if not adapted:
            raise LoraError(
                "It holds no LoRA weights that fit this base model and its own `target_modules`"
                + (f", only {some(self._skipped)}." if self._skipped else ". Was it saved from a sharded model?")
            )
        if options.ties and base.tied and base.head and (shared := adapted.get((base.embedding, 0))):
            if (base.head, 0) not in adapted and options.use_dora:
                raise LoraError("It has DoRA on tied embeddings, and no magnitudes for the head.")
            adapted.setdefault((base.head, 0), (shared[0], {"A": shared[1]["B"].t(), "B": shared[1]["A"].t()}))
        names = {name for name, _ in adapted}
        for key in sorted(others, key=lambda key: (base.head or "") in key):  # of tied weights, PEFT keeps the head's
            self._replaced.read(key, others[key], names)
        self._skipped += self._replaced.skipped
        for (name, depth), (alias, parts) in adapted.items():
            self._read_lora(name, depth, alias, parts)
        self._add_replaced()

        notes = [f"it holds {some(self._skipped)}, which have no place and are skipped"] if self._skipped else []
        expected = base.survey.usable if options.names_targets else ()
        if missing := [name for name in expected if name not in names and options.targets(name)]:
            if options.may_be_random:
                raise LoraError(
                    f"It targets {some(missing)}, but has no weights there. Is it for a smaller base model?"
                )
            notes.append(f"it has no weights for its targets {some(missing)}, as if it were for a smaller base model")
        return self._lora, notes

    def _sort(self, weights: dict[str, Tensor]) -> tuple[dict[tuple[str, int], tuple[str, Parts]], dict[str, Tensor]]:
        """LoRA tensors by module and depth of PEFT's wrappers, with the file's name for the module; and all others."""
        groups: dict[tuple[str, int], Parts] = defaultdict(dict)
        others = {}
        for key, tensor in weights.items():
            if (match := _LORA_KEY.fullmatch(plain(key))) is None:
                others[plain(key)] = tensor
                continue
            part, depth = "bias" if match["bias"] else match["part"], match["depth"].count(".")
            if not {"bias": self._options.lora_bias, "magnitude_vector": self._options.use_dora}.get(part, True):
                self._skipped.append(plain(key))
            elif groups[match["module"], depth].setdefault(part, tensor) is not tensor:
                raise LoraError(f"It holds several adapters' weights for one module, such as `{key}`.")
        adapted = {}
        for (alias, depth), parts in groups.items():
            if (name := self._base.place(alias)) is None or not self._is_target(name, depth, alias):
                self._skipped.append(alias)
            elif (name, depth) in adapted:
                raise LoraError(f"It holds weights for `{name}` twice, under different prefixes.")
            elif lacking := {"A", "B"} - parts.keys():
                raise LoraError(f"`{alias}.lora_{min(lacking)}.weight` is missing.")
            else:
                adapted[name, depth] = alias, parts
        return adapted, others

    def _is_target(self, name: str, depth: int, alias: str) -> bool:
        base, options, module = self._base, self._options, self._base.modules[name]
        if parameters := self._targeted_parameters(name):
            return depth < len(parameters)
        if depth or not (lora_features(module) or isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)):
            return False
        ends = [end for end in (base.embedding, base.head) if end]
        is_inner = name not in ends and linear_features(module) is not None
        names = (alias, name, *(ends if name in ends and options.ties and base.tied else ()))
        return any(options.targets(one, is_inner) for one in names)

    def _targeted_parameters(self, name: str) -> list[str]:
        """PEFT wraps the module once for each, so the last is at depth 0."""
        own = self._base.modules[name].named_parameters(recurse=False)
        return [leaf for leaf, _ in own if self._options.targets_parameter(f"{name}.{leaf}")][::-1]

    def _read_lora(self, name: str, depth: int, alias: str, parts: Parts) -> None:
        module, parameters = self._base.modules[name], self._targeted_parameters(name)
        leaf = parameters[depth] if parameters else "weight"
        rank, scale = self._options.rank_and_scale(*([f"{name}.{leaf}"] if parameters else [alias, name]))
        on_output = not parameters or (leaf == "weight" and name in self._base.banked)
        if not on_output or (features := lora_features(module)) is None:
            return self._read_product(name, leaf, rank, scale, parts)
        inputs, outputs = features
        shapes = {"A": [rank, inputs], "B": [outputs, rank]}
        shapes |= {"magnitude_vector": [outputs]} if self._options.use_dora else {}
        shapes |= {"bias": [outputs]} if "bias" in parts else {}
        parts = self._checked(name, rank, parts, shapes)
        a, b, vectors = parts["A"], parts["B"].T * scale, {}
        if "bias" in parts:
            vectors["biases"] = parts["bias"] * scale
        if "magnitude_vector" in parts:
            factor = parts["magnitude_vector"] / self._output_norms(name, a, b)
            if not is_finite(factor):
                raise LoraError(f"Its DoRA at `{name}` rescales an output whose weights are all zero.")
            b, vectors["gains"] = b * factor, factor - 1
        if name in self._base.banked:
            self._lora.factors[name] = Factors(a, b)
            self._lora.vectors.update({(name, kind): values for kind, values in vectors.items()})
        elif b.any() or any(values.any() for values in vectors.values()):  # else training never reached it
            if "Mamba" in (reason := self._base.survey.unfit.get(name, "")):
                raise LoraError(f"It adapts `{name}`, which can't hold experts: {reason}.")
            self._lora.edits.append(Edit("lora", name, None, {"a": a, "b": b, **vectors}))

    def _read_product(self, name: str, leaf: str, rank: int, scale: float, parts: Parts) -> None:
        """A LoRA on a matrix, on a stack of a mixture's matrices, or on a convolution."""
        module = self._base.modules[name]
        shape = list(self._base.editable(name, leaf).shape)
        if parts.keys() - {"A", "B"} or getattr(module, "groups", 1) != 1 or len(shape) < 2:
            raise LoraError(
                f"Its LoRA on `{name}.{leaf}` has DoRA, a bias or groups, which only linear layers may have."
            )
        if len(shape) == 3 and not isinstance(module, nn.Conv1d):
            count, transposed = shape[0], getattr(module, "is_transposed", False)
            inputs, outputs = shape[1:] if transposed else shape[:0:-1]
            parts = self._checked(name, rank, parts, {"A": [rank * count, inputs], "B": [outputs, rank * count]})
            a, b = parts["A"].reshape(count, rank, inputs), parts["B"].reshape(outputs, rank, count).permute(2, 1, 0)
            left, right = (a, b) if transposed else (b, a)
        else:
            shapes = {"A": [rank, *shape[1:]], "B": [shape[0], rank, *[1] * len(shape[2:])]}
            parts = self._checked(name, rank, parts, shapes)
            left, right = parts["B"].flatten(1).T, parts["A"].flatten(1)
        if left.any() and right.any():
            self._lora.edits.append(Edit("product", name, leaf, {"left": left * scale, "right": right}))

    def _checked(self, name: str, rank: int, parts: Parts, shapes: dict[str, list[int]]) -> Parts:
        for part, shape in shapes.items():
            key = f"{name}.lora_" + {"bias": "B.bias", "magnitude_vector": part}.get(part, f"{part}.weight")
            if (tensor := parts.get(part)) is None:
                raise LoraError(f"`{key}` is missing, which DoRA needs.")
            if list(tensor.shape) != shape:
                if (name, part) in ((self._base.embedding, "A"), (self._base.head, "B")) and rank in tensor.shape:
                    self._base.check_vocabulary(key, tensor.numel() // rank)
                raise LoraError(
                    f"`{key}` has shape {list(tensor.shape)}, where this base model and the LoRA's rank, {rank}, need "
                    f"{shape}. It is for another base model, or its two files come from different saves."
                )
            check_values(key, tensor)
        return {part: parts[part].to(self._base.dtype) for part in shapes}

    def _output_norms(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        """Of the adapted weight, for DoRA."""
        module, replaced = self._base.modules[name], self._replaced.edits.get((name, "weight"))
        if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
            raise LoraError(f"DoRA needs the weight of `{name}`, which bitsandbytes has repacked for this CPU.")
        weight = replaced.tensors["values"] if replaced else whole(dequantize_module_weight(module))
        weight = weight.T if isinstance(module, Conv1D | nn.Embedding) else weight
        if weight.is_meta or weight.element_size() < 2 or weight.shape != (b.shape[1], a.shape[1]):
            raise LoraError(f"DoRA needs the weight of `{name}`, which is offloaded, or which PEFT can't dequantize.")
        with torch.autocast(weight.device.type, enabled=False):
            return torch.addmm(weight.to(a.dtype), b.T.to(weight.device), a.to(weight.device)).norm(dim=1).cpu()

    def _add_replaced(self) -> None:
        """A trained bias joins its layer's bank, where it can. The kernels read vectors only of experts with a rank."""
        lora = self._lora
        for edit in self._replaced.edits.values():
            if edit.kind != "offset" or edit.module not in self._base.banked:
                lora.edits.append(edit)
                continue
            change, key = edit.tensors["values"], (edit.module, "biases")
            zeros = (change.new_zeros(1, size) for size in lora_features(self._base.modules[edit.module]) or ())
            lora.factors.setdefault(edit.module, Factors(*zeros))
            lora.vectors[key] = change + lora.vectors.get(key, 0)
