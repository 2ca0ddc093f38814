"""Reads what a LoRA's file holds beside its factors: biases, whole modules and token rows."""

import re

import torch
from torch import Tensor

from ...ops.edits import Edit
from ...tuner.layers.tensor_parallel import whole
from .base_view import BaseView, check_values
from .lora_options import LoraOptions
from .sources import LoraError

_STORED_AS = re.compile(r"\.(token_adapter|base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
_TOKEN_ROWS = re.compile(r"(?P<module>.+?)(\.token_adapter)?\.trainable_tokens_delta(\.[^.]+)?")


class Replacements:
    """The base's tensors that one LoRA replaces. Those that it saved unchanged are left out.

    Attributes:
        edits: By module, and parameter or `"rows"`.
        skipped: The keys that PEFT would skip.
    """

    def __init__(self, base: BaseView, options: LoraOptions) -> None:
        self._base, self._options = base, options
        self.edits: dict[tuple[str, str], Edit] = {}
        self.skipped: list[str] = []

    def read(self, key: str, tensor: Tensor, adapted: set[str]) -> None:
        """A tensor of the base model's own, or token rows. PEFT often saves the embeddings, changed or not."""
        base = self._base
        if match := _TOKEN_ROWS.fullmatch(key):
            return self._read_rows(key, base.place(match["module"]), tensor)
        alias, _, leaf = _STORED_AS.sub("", key).rpartition(".")
        name = base.place(alias) or ""
        if not isinstance(own := getattr(base.modules[name], leaf, None), Tensor) or not name:
            return self.skipped.append(key)
        if own.is_meta:
            raise LoraError(f"It holds `{key}`, which can't be compared with the base's, as that is offloaded.")
        ends = {base.embedding, base.head or ""}
        if own.shape != tensor.shape and name in ends and own.shape[1:] == tensor.shape[1:]:
            self._base.check_vocabulary(key, len(tensor))
        narrower = min(own.dtype, tensor.dtype, key=lambda dtype: dtype.itemsize)
        if torch.equal(whole(own).detach().cpu().to(narrower), tensor.to(narrower)):
            return None
        if ".token_adapter." not in key and (".base_layer." in key) != (name in adapted):
            return self.skipped.append(key)
        if self._base.editable(name, leaf).shape != tensor.shape:
            raise LoraError(
                f"Its `{key}` has shape {list(tensor.shape)}, not {list(own.shape)}: it is for another base."
            )
        check_values(key, tensor)

        sharing = ends if base.tied and name in ends and leaf == "weight" else {name}
        copies = {one for one in sharing if self._options.saves_whole(one)}
        copies = sharing if copies and self._options.ties else copies
        if name in copies and ".original_module." not in key:  # PEFT loads it into its copy of the module
            changed = sharing if self._options.ties else {name}
        else:
            changed = sharing - copies
        for one in sorted(changed):
            if leaf == "bias" and one not in copies:
                change = tensor.to(base.dtype) - own.detach().cpu()
                self.edits[one, leaf] = Edit("offset", one, leaf, {"values": change})
            else:
                self.edits[one, leaf] = Edit("whole", one, leaf, {"values": tensor.to(own.dtype)})

    def _read_rows(self, key: str, name: str | None, tensor: Tensor) -> None:
        base = self._base
        if name is None or (indices := self._options.token_indices(name, name == base.embedding)) is None:
            return None if name == base.head and base.tied else self.skipped.append(key)
        weight = self._base.editable(name, "weight")
        if max(indices, default=0) >= len(weight):
            self._base.check_vocabulary(key, max(indices) + 1)
        if not indices or max(indices) >= len(weight) or tensor.shape != (len(indices), weight.shape[1]):
            raise LoraError(f"`{key}` has shape {list(tensor.shape)}, against its `trainable_token_indices`.")
        check_values(key, tensor)
        names = [name]
        if name == base.embedding and base.tied and base.head:
            names += [base.head] if self._options.token_indices(base.head, False) in (None, indices) else []
        for one in names:
            tensors = {"indices": torch.tensor(indices, device="cpu"), "values": tensor.to(weight.dtype)}
            self.edits[one, "rows"] = Edit("rows", one, "weight", tensors)
