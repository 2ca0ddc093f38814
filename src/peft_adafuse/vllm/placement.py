"""Finds the place of each of an adapter's layers among vLLM's, which are renamed, joined and split across ranks."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import linear
from vllm.model_executor.models.interfaces import supports_lora
from vllm.model_executor.utils import get_packed_modules_mapping

from ..tuner.keys import bare
from .adapter import Adapter
from .layer import Banks

_KNOWN = (
    *(linear.QKVParallelLinear, linear.MergedColumnParallelLinear, linear.ColumnParallelLinear),
    *(linear.RowParallelLinear, linear.ReplicatedLinear),
)
"""Their subclasses aren't known: some split their weights otherwise."""
_DECODERS = ("model.", "model.language_model.", "language_model.model.")
"""Where a checkpoint's text class and its multimodal class keep the decoder. An adapter may be for either."""
_SAME_INPUT = {"in_proj_qkvz": "in_proj_ba"}
"""vLLM may run the second before the first, and on another stream. So if the first has the router, both run it."""


@dataclass
class Site:
    """One of vLLM's linear layers, and the share of it that this rank holds.

    Attributes:
        sizes: Of the sections of the whole output, such as q, k and v.
        rows: For each of this rank's outputs, its index in the whole output. They ascend.
        columns: This rank's inputs.
        parts: The adapter's layers that lie here, by name, with the range of each in the whole output.
        routes: Whether the router reads this layer's input.
    """

    name: str
    layer: Any
    sizes: list[int]
    rows: Tensor
    columns: slice
    parts: dict[str, range] = field(default_factory=dict)
    routes: bool = False

    @classmethod
    def of(cls, name: str, layer: Any) -> "Site":
        if type(layer) not in _KNOWN:
            raise ValueError(f"vLLM runs `{name}` as a {type(layer).__name__}, which the plug-in can't adapt.")
        shares, columns = list(layer.output_partition_sizes), slice(0, layer.input_size)
        sizes, turns = shares, [0] * len(shares)
        if type(layer) is linear.RowParallelLinear:
            width = layer.input_size_per_partition
            columns = slice(layer.tp_rank * width, (layer.tp_rank + 1) * width)
        elif type(layer) is not linear.ReplicatedLinear:
            # With fewer heads of keys than ranks, several ranks hold the same head.
            copies = (
                [1, *[layer.num_kv_head_replicas] * 2] if type(layer) is linear.QKVParallelLinear else [1] * len(shares)
            )
            sizes = [share * layer.tp_size // count for share, count in zip(shares, copies, strict=True)]
            turns = [layer.tp_rank // count for count in copies]
        sections = zip(itertools.accumulate([0, *sizes]), turns, shares, strict=False)
        rows = torch.cat([torch.arange(share, device="cpu") + start + turn * share for start, turn, share in sections])
        return cls(name, layer, sizes, rows, columns)

    def check_inputs(self, name: str, inputs: int) -> None:
        if inputs != self.layer.input_size:
            raise _another_base(f"it gives `{name}` {inputs} inputs, and this one has {self.layer.input_size}")

    def add_part(self, name: str, outputs: int, index: int, count: int) -> None:
        """`name` is number `index` of the `count` layers that vLLM has joined. One may fill several sections."""
        bounds = list(itertools.accumulate([0, *self.sizes]))
        if count == len(self.sizes):
            start, stop = bounds[index : index + 2]
        else:
            start = 0 if index == 0 else bounds[-1] - outputs
            stop = bounds[-1] if index == count - 1 else outputs
        if stop - start != outputs or not {start, stop} <= set(bounds):
            raise _another_base(f"it gives `{name}` {outputs} outputs, and this one's `{self.name}` has {self.sizes}")
        self.parts[name] = range(start, stop)

    def share(self, part: str) -> tuple[slice, Tensor]:
        """Where `part` lies among this rank's outputs, and which of its own outputs those are."""
        span = self.parts[part]
        local = slice(int((self.rows < span.start).sum()), int((self.rows < span.stop).sum()))
        return local, self.rows[local] - span.start

    def sharded(self, banks: dict[str, Banks]) -> list[Banks]:
        """This rank's banks side by side, with blanks for the parts that have no experts.

        Where ranks split the inputs, each adds `B A x` for its own. The layer's sum over ranks then completes it.
        """
        experts, inputs = len(banks[next(iter(self.parts))].a), self.columns.stop - self.columns.start
        pieces, filled = [], 0
        for part in sorted(self.parts, key=lambda part: self.parts[part].start):
            (local, own), (a, b, ranks) = self.share(part), banks[part]
            pieces += [
                Banks.blank(experts, inputs, local.start - filled),
                Banks(a[..., self.columns], b[..., own], ranks),
            ]
            filled = local.stop
        pieces.append(Banks.blank(experts, inputs, len(self.rows) - filled))
        return [piece for piece in pieces if piece.b.shape[-1]]


class Placement:
    """The sites of an adapter in one of vLLM's models."""

    def __init__(self, model: nn.Module, adapter: Adapter) -> None:
        self.sites: dict[str, Site] = {}
        self._model, self._modules = model, dict(model.named_modules(remove_duplicate=False))
        self._joined = get_packed_modules_mapping(model)
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._rename: Callable[[str], str] = str if mapper is None else mapper.get_rename_mapper().map_name
        self._parts: dict[str, tuple[Site, str]] = {}
        self._samples: dict[str, Tensor] = {}
        for name, (a, b, _) in adapter.banks.items():
            site, *position = self._find(name, a.shape[-1])
            site.add_part(name, b.shape[-1], *position)
            self._parts[self._renamed(name)] = site, name
        if adapter.router is not None and adapter.router_module is not None:
            site = self._find(adapter.router_module, adapter.router.weight.shape[1])[0]
            parent, _, leaf = site.name.rpartition(".")
            site.routes = True
            if (beside := self.sites.get(f"{parent}.{_SAME_INPUT.get(leaf)}")) is not None:
                beside.routes = True

    def sample(self, key: str, tensor: Tensor) -> None:
        """Keep the first column of a checkpoint's tensor, if it is the weight of a layer with experts."""
        name, _, kind = self._rename(key).rpartition(".")
        if name in self._parts and kind in ("weight", "weight_packed") and tensor.ndim == 2:
            site, part = self._parts[name]
            if len(tensor) == len(site.parts[part]) and site.columns.start == 0:
                self._samples[f"{name}.{kind}"] = tensor[:, 0].to("cpu", copy=True)

    def check_rows(self) -> None:
        """Some models reorder a weight's rows as they load it, and the experts would then add to the wrong outputs.

        So the samples must be where the experts will go. Without samples, we rely on a model's support for LoRA.
        """
        unchecked = {name: part for name, (site, part) in self._parts.items() if site.columns.start == 0}
        for key, column in self._samples.items():
            name, _, kind = key.rpartition(".")
            site, part = self._parts[name]
            loaded: Any = getattr(site.layer, kind, None)
            if _comparable(site.layer, loaded, column):
                local, own = site.share(part)
                if not torch.equal(loaded[local, 0].cpu().double(), column.to(loaded.dtype).double()[own]):
                    raise ValueError(
                        f"vLLM rearranges the weight of `{part}` as it loads it, so its experts don't fit."
                    )
                unchecked.pop(name, None)
        # Llama 4 takes LoRAs, and yet reorders q and k with this method.
        reorders = any(hasattr(module, "permute_qk_weight_for_rotary") for module in self._modules.values())
        for part in unchecked.values():
            if not supports_lora(self._model) or (reorders and part.endswith(("q_proj", "k_proj"))):
                raise ValueError(
                    f"vLLM's {type(self._model).__name__} may rearrange the weight of `{part}` as it loads it, and "
                    "that can't be checked against this checkpoint."
                )

    def _renamed(self, name: str) -> str:
        """vLLM's name for the layer, were it not joined with others."""
        spellings = (name, *(decoder + bare(name) for decoder in _DECODERS))
        renamed = [self._rename(f"{spelling}.weight").removesuffix(".weight") for spelling in spellings]
        return next((one for one in renamed if one.rpartition(".")[0] in self._modules), renamed[0])

    def _find(self, name: str, inputs: int) -> tuple[Site, int, int]:
        """The site that holds the layer `name`, its index among the layers joined there, and their number."""
        parent, _, leaf = self._renamed(name).rpartition(".")
        for joined, leaves in [(leaf, [leaf]), *self._joined.items()]:
            if leaf in leaves and (path := f"{parent}.{joined}") in self._modules:
                if path not in self.sites:
                    self.sites[path] = Site.of(path, self._modules[path])
                self.sites[path].check_inputs(name, inputs)
                return self.sites[path], leaves.index(leaf), len(leaves)
        raise _another_base(f"vLLM's {type(self._model).__name__} has no linear layer `{name}`")


def _comparable(layer: Any, loaded: Any, column: Tensor) -> bool:
    """Whether a parameter holds the checkpoint's values, at most in another precision: vLLM doesn't quantize it."""
    if layer.quant_method.uses_meta_device or not isinstance(loaded, Tensor) or loaded.ndim != 2:
        return False
    return loaded.dtype == column.dtype or all(t.is_floating_point() and t.itemsize > 1 for t in (loaded, column))


def _another_base(evidence: str) -> ValueError:
    return ValueError(f"It is for another base model: {evidence}.")
