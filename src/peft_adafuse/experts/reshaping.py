"""Changes which experts a live adapter has: in its banks, its edits, its router and its configuration."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from ..config import VECTORS, AdaFuseConfig
from ..ops.quantized import Quantized, Stacked
from ..routing.router import Router
from ..tuner.keys import plain
from ..tuner.layers.bank import Bank
from ..tuner.layers.edits import SavedEdits, hold_edits
from ..tuner.layers.linear import AdaFuseLinear
from ..tuner.snapshot import Snapshot
from ..tuner.state import State
from ..tuner.targeting.targets import Survey, find_head, plan
from .importing.lora_reader import Lora

Experts = Mapping[str, int | Lora]
"""By name, in their new order: the index of an expert that the adapter has, or a LoRA that it is to get."""


@contextmanager
def changing(state: State, adapter: str) -> Iterator[None]:
    """Have the model to oneself, and undo everything on a failure. Writes into tensors aren't undone."""
    with state.guard.hold(exclusive=True), torch.inference_mode(False):
        config = state.config(adapter)
        before, fields = Snapshot(state.model), dict(vars(config))
        try:
            yield
        except BaseException:
            before.restore()
            config._record(**fields)
            raise
        finally:
            state.kept.release()


def layers_of(state: State, adapter: str) -> dict[str, AdaFuseLinear]:
    """Those with the adapter's banks, by name. They must all be at hand."""
    modules = state.model.named_modules()
    layers = {plain(name): own for name, own in modules if isinstance(own, AdaFuseLinear) and own.has_experts(adapter)}
    for bank in (bank for layer in layers.values() for bank in layer.banks(adapter)):
        if isinstance(bank.weight, DTensor) or bank.weight.is_meta:
            raise ValueError("The experts are sharded or offloaded. Load the adapter in one process first.")
    return layers


@torch.no_grad()
def set_experts(state: State, adapter: str, experts: Experts) -> None:
    """Inside `changing`. The routers' rows go by name. A new name's are zero, and the caller must see to them."""
    config, sources = state.config(adapter), list(experts.values())
    places = {name: index for index, name in enumerate(experts)}
    moved = {index: places[name] for index, name in enumerate(config._names) if name in places}
    if (fit := state.turn_fit(adapter)) is not None:
        config._record(_turn_fit=fit.of_experts(list(experts)))
    _set_banks(state, adapter, sources)
    _set_edits(state, adapter, sources)
    top_k = AdaFuseConfig.top_k if config.num_experts == 1 else config.top_k  # a single expert had no choice
    config._record(expert_names=list(experts), num_experts=len(experts), top_k=min(top_k, len(experts)))
    config._record(shared_expert=config.shared_expert and moved.get(0) == 0 and config.top_k > 1)
    for field in ("frozen_experts", "fused_experts"):
        config._record(**{field: [moved[index] for index in getattr(config, field) or () if index in moved] or None})
    for layer in state.layers:
        if (fusion := layer.fusion(adapter)) is not None and config.fused_experts:
            fusion.experts = fusion.experts.new_tensor(config.fused_experts)
        elif fusion is not None:
            del layer.adafuse_fusion[adapter]  # type: ignore
    rows = {place: index for index, place in moved.items()}
    set_router(state, adapter, [rows.get(place) for place in range(len(experts))], config.abstains)
    if any(isinstance(source, Lora) for source in sources):
        _set_early_layers(state, adapter)
    state.drop(adapter, config.dropped_layers)
    for layer in state.layers:
        layer.keep_frozen(adapter, config)
    plan(state.model, config)  # refuses what loading would refuse


@torch.no_grad()
def set_router(state: State, adapter: str, rows: list[int | None], abstains: bool) -> None:
    """Inside `changing`. Give each expert this row of the present router, or zeros; or remove a router that is idle."""
    config, old = state.config(adapter), state.router(adapter)
    config._record(abstains=abstains)
    if old is None and config._has_router:
        site = Survey.of(state.model).router_site(config.router_input)
        config._record(router_module=site, router_ready=False)
        _set_early_layers(state, adapter)
    if config.router_module is None:
        return
    host = state.wrap(config.router_module)
    if not config._has_router:
        del host.adafuse_router[adapter]
        config._record(router_module=None, router_ready=True)
        return _set_early_layers(state, adapter)
    new = Router.of(config, host.in_features, blank=True).to(host.device)
    rows = [*rows, *([old.num_experts if old is not None and old.abstains else None] if abstains else [])]
    if old is not None and (kept := {place: row for place, row in enumerate(rows) if row is not None}):
        for own, before in ((new.weight, old.weight), (new.bias, old.bias)):
            own.data = own.data.to(before.dtype)
            own[list(kept)] = before[list(kept.values())]
        new.summaries = [None if row is None else old.summaries[row] for row in rows]
    new.requires_grad_(not config.inference_mode if old is None else old.weight.requires_grad)
    host.adafuse_router[adapter] = new.train(host.training)
    plan(state.model, config)


def _set_early_layers(state: State, adapter: str) -> None:
    config = state.config(adapter)
    early = [] if config.router_module is None else Survey.of(state.model).unrouted(config.router_module)
    config._record(early_modules=[name for name in early if name in (config.expert_ranks or {})])
    for name, layer in layers_of(state, adapter).items():
        layer.set_up(adapter, early=name in config.early_modules)


def _set_banks(state: State, adapter: str, sources: list[int | Lora]) -> None:
    config, before = state.config(adapter), layers_of(state, adapter)
    some_bank = next((layer.banks(adapter)[0].weight for layer in before.values()), None)
    dtype = some_bank.dtype if some_bank is not None and some_bank.is_floating_point() else torch.float32
    trainable = not (config.experts_frozen or config.inference_mode) if some_bank is None else some_bank.requires_grad
    added = [name for source in sources if isinstance(source, Lora) for name in source.factors]
    every_rank, every_kind, head = {}, {}, find_head(state.model)
    for name in dict.fromkeys([*(config.expert_ranks or ()), *added]):
        layer = before.get(name) or state.wrap(name)
        parts = [_Part(layer, adapter, name, config, source, dtype) for source in sources]
        if not any(ranks := [part.rank for part in parts]):  # only removed experts had weights here
            for table in (layer.adafuse_A, layer.adafuse_B, layer.adafuse_dropout):
                if adapter in table:
                    del table[adapter]
            layer.set_up(adapter, has_experts=False, ranks=None)
            continue
        if name not in before:
            layer.set_up(adapter, has_experts=True, scale=config._scale_of(name), early=False)
            layer.is_head = name == head
            if config.lora_dropout:
                layer.adafuse_dropout[adapter] = nn.Dropout(config.lora_dropout).train(layer.training)
        a, b = (Bank(_stacked([part.factors[side] for part in parts], max(ranks)), trainable) for side in (0, 1))
        layer.adafuse_A[adapter], layer.adafuse_B[adapter] = a.train(layer.training), b.train(layer.training)
        every_kind[name] = [kind for kind in VECTORS if any(kind in part.vectors for part in parts)]
        for kind in every_kind[name]:
            zeros = torch.zeros(layer.out_features, dtype=torch.float32, device=layer.device)
            b.register_buffer(kind, torch.stack([part.vectors.get(kind, zeros).to(zeros) for part in parts]))
        every_rank[name] = even = (config.expert_ranks or {}).get(name)
        if ranks != [even] * len(ranks):
            every_rank[name] = ranks
            layer.set_up(adapter, ranks=tuple(ranks))
    config._record(expert_ranks=every_rank, head_module=head if head in every_rank else None)
    config._record(expert_vectors={name: kinds for name, kinds in every_kind.items() if kinds} or None)
    if isinstance(config.target_modules, set):  # PEFT would save the whole weight of a named head
        config.target_modules = config.target_modules | {name.rpartition(".")[2] for name in added if name != head}


class _Part:
    """One expert's share of one layer, stored as the adapter's banks are.

    Attributes:
        factors: A and B, `[1, rank, features]`.
    """

    def __init__(
        self,
        layer: AdaFuseLinear,
        adapter: str,
        name: str,
        config: AdaFuseConfig,
        source: int | Lora,
        dtype: torch.dtype,
    ) -> None:
        self.factors: list[Stacked]
        if isinstance(source, int) and layer.has_experts(adapter):
            self.rank, banks = layer.true_ranks(adapter)[source], layer.banks(adapter)
            self.factors = [bank.stack[source : source + 1, : self.rank] for bank in banks]
            self.vectors = {kind: values[source] for kind, values in banks[1].vectors.items() if values[source].any()}
            return
        lora = source if isinstance(source, Lora) else Lora({}, {}, [])
        a, b = lora.factors.get(name) or (torch.zeros(0, layer.in_features), torch.zeros(0, layer.out_features))
        values = [factor[None].to(layer.device, dtype) for factor in (a, b / config._scale_of(name))]
        if not all(factor.isfinite().all() for factor in values):
            raise ValueError(f"The LoRA's weights for `{name}` don't fit {dtype} at this adapter's `lora_alpha`.")
        self.rank, bits = len(a), config.expert_bits
        self.factors = [Quantized.of(factor, bits) if bits else factor for factor in values]
        self.vectors = {kind: lora.vectors[name, kind] for kind in VECTORS if (name, kind) in lora.vectors}


def _stacked(parts: list[Any], rank: int) -> Stacked:
    def join(tensors: list[Tensor]) -> Tensor:
        return torch.cat([functional.pad(tensor, (0, 0, 0, rank - tensor.shape[1])) for tensor in tensors])

    if isinstance(parts[0], Quantized):
        return Quantized(join([part.codes for part in parts]), join([part.scales for part in parts]), parts[0].features)
    return join(parts)


def _set_edits(state: State, adapter: str, sources: list[int | Lora]) -> None:
    config, before = state.config(adapter), state.edits.get(adapter)
    held = [before.edit(index) for index in range(len(before.entries))] if isinstance(before, SavedEdits) else []
    edits = [
        (place, edit)
        for place, source in enumerate(sources)
        for edit in (source.edits if isinstance(source, Lora) else [own for owner, own in held if owner == source])
    ]
    if edits or held:
        host, entries = config.edits_module or Survey.of(state.model).usable[0], SavedEdits.describe(edits)
        hold_edits(state, adapter, state.wrap(host), entries).fill(edits)
        config._record(expert_edits=entries or None, edits_module=host if entries else None)
