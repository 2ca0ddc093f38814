"""Makes an adapter's experts smaller, or fewer, in place."""

import math
import warnings
from collections.abc import Callable, Iterable
from numbers import Real

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from ..ops.mixing import Factors, decompose
from ..ops.quantized import CODE_TYPES, Quantized, Stacked
from ..tuner.bank import Bank
from ..tuner.edits import SavedEdits, hold_edits
from ..tuner.keys import plain
from ..tuner.layer import AdaFuseLinear
from ..tuner.state import State, find_state
from .calibration import Batch, each_batch, router_input

Rebuilt = tuple[Stacked, Stacked, list[int]]
"""A layer's two banks, and its experts' true ranks."""


def quantize_experts(model: nn.Module, bits: int) -> None:
    """Store the active adapter's experts in 8 or 4 bits. They are then frozen, and are saved and decoded that way."""
    state = find_state(model)
    config = state.config(adapter := state.require_adapter())
    if type(bits) is not int or bits not in CODE_TYPES:
        raise ValueError(f"`bits` must be 8 or 4; got {bits!r}.")
    if config.expert_bits == bits:
        return
    if config.expert_bits == 4:
        raise ValueError("The experts are in 4 bits, and 8 would bring nothing back. Quantize the original adapter.")

    def quantize(layer: AdaFuseLinear) -> Rebuilt:
        a, b = (Quantized.of(bank.values(), bits) for bank in layer.banks(adapter))
        return a, b, list(layer.true_ranks(adapter))

    with state.guard.hold(exclusive=True):
        _rebuild(state, adapter, quantize, list(range(config.num_experts)))
        config._record(expert_bits=bits, experts_frozen=True)


def prune_experts(
    model: nn.Module, *, rank_fraction: float | None = None, unused_on: Iterable[Batch] | Batch | None = None
) -> None:
    """Shrink the active adapter for good. An optimizer made before no longer holds its weights.

    Args:
        model: A model with an active AdaFuse adapter.
        rank_fraction: The share of each expert's rank to keep in each layer, rounded up: a LoRA's strongest singular
            directions, or a bottleneck's strongest units.
        unused_on: Tokenized batches. Experts that the router picks for none of their tokens are removed, and the
            others keep their names.
    """
    state = find_state(model)
    config = state.config(adapter := state.require_adapter())
    if rank_fraction is None and unused_on is None:
        raise ValueError("`prune_experts` needs `rank_fraction`, `unused_on`, or both.")
    is_number = isinstance(rank_fraction, Real) and not isinstance(rank_fraction, bool)
    if rank_fraction is not None and not (is_number and 0 < rank_fraction <= 1):
        raise ValueError(f"`rank_fraction` must be above 0 and at most 1; got {rank_fraction!r}.")
    kept = list(range(config.num_experts)) if unused_on is None else _picked(state, adapter, unused_on)
    if config.top_k == 1 and len(kept) < config.num_experts:
        warnings.warn(
            "With `top_k=1` an expert's weight is its probability among all experts, so removing some raises it.",
            stacklevel=2,
        )

    def prune(layer: AdaFuseLinear) -> Rebuilt:
        before = [layer.true_ranks(adapter)[expert] for expert in kept]
        ranks = [math.ceil(round(rank * (rank_fraction or 1), 9)) for rank in before]
        if ranks == before:
            a, b = (bank.stack[kept, : max(ranks)] for bank in layer.banks(adapter))
            return a, b, ranks
        a, b = (bank.values()[kept] for bank in layer.banks(adapter))
        a, b = _cut(a, b, before, ranks, _strongest_units if adapter in layer.bottlenecks else _strongest_directions)
        bits = config.expert_bits
        return (Quantized.of(a, bits), Quantized.of(b, bits), ranks) if bits else (a, b, ranks)

    with state.guard.hold(exclusive=True):
        _rebuild(state, adapter, prune, kept)
        if len(kept) < config.num_experts:
            _keep_edits(state, adapter, kept)
            _keep_in_router(state, adapter, kept)


def _picked(state: State, adapter: str, batches: Iterable[Batch] | Batch) -> list[int]:
    if (router := state.router(adapter)) is None:
        return [0]
    state.require_ready_router(adapter)
    picked: set[int] = set()
    for batch in each_batch(batches):
        x, real = router_input(state, batch)
        picked.update(router.pick(router(x[real]))[0].unique().tolist())
    if not picked:
        raise ValueError("`unused_on` holds no tokens.")
    return sorted(picked)


def _cut(
    a: Tensor, b: Tensor, before: list[int], ranks: list[int], order: Callable[[Factors], Factors]
) -> tuple[Tensor, Tensor]:
    downs, ups, dtype = [], [], torch.promote_types(a.dtype, torch.float32)
    for down, up, old, new in zip(a.to(dtype), b.to(dtype), before, ranks, strict=True):
        factors = order(Factors(down[:old], up[:old])) if old else (down[:0], up[:0])
        down, up = (functional.pad(part[:new], (0, 0, 0, max(ranks) - len(part[:new]))) for part in factors)
        downs.append(down)
        ups.append(up)
    return torch.stack(downs).to(a.dtype), torch.stack(ups).to(b.dtype)


def _strongest_directions(factors: Factors) -> Factors:
    return decompose(factors)[0]


def _strongest_units(factors: Factors) -> Factors:
    """GELU stands between the factors, so they can't be rotated: whole units are kept."""
    order = (factors.a.norm(dim=1) * factors.b.norm(dim=1)).argsort(descending=True)
    return Factors(factors.a[order], factors.b[order])


@torch.no_grad()
def _rebuild(state: State, adapter: str, rebuild: Callable[[AdaFuseLinear], Rebuilt], kept: list[int]) -> None:
    """Every new bank is made before the first is put in, so that a failure loses nothing."""
    layers = {
        plain(name): layer
        for name, layer in state.model.named_modules()
        if isinstance(layer, AdaFuseLinear) and adapter in layer.scaling
    }
    for name, layer in layers.items():
        for bank in layer.banks(adapter):
            if isinstance(bank.weight, DTensor) or bank.weight.is_meta:
                raise ValueError("The experts are sharded or offloaded. Load the adapter in one process first.")
            if not bank.weight.isfinite().all():
                raise ValueError(f"The experts of `{name}` hold NaN or infinite values.")
    rebuilt = {name: rebuild(layer) for name, layer in layers.items()}
    expert_ranks = (config := state.config(adapter)).expert_ranks
    assert expert_ranks is not None
    for name, (a, b, ranks) in rebuilt.items():
        layer = layers[name]
        if not any(ranks):  # only removed experts had weights here
            del layer.adafuse_A[adapter], layer.adafuse_B[adapter], layer.scaling[adapter], expert_ranks[name]
            (config.expert_vectors or {}).pop(name, None)
            config._record(head_module=None if layer.is_head else config.head_module)
            continue
        trainable, vectors = layer.banks(adapter)[0].weight.requires_grad, layer.banks(adapter)[1].vectors
        if adapter in layer.ranks or max(ranks) != expert_ranks[name]:
            layer.ranks[adapter], expert_ranks[name] = tuple(ranks), ranks
        layer.adafuse_A[adapter], layer.adafuse_B[adapter] = Bank(a, trainable), Bank(b, trainable)
        for kind, values in vectors.items():
            layer.adafuse_B[adapter].register_buffer(kind, values[kept])
    state.kept.release()


def _keep_edits(state: State, adapter: str, kept: list[int]) -> None:
    if not isinstance(before := state.edits.get(adapter), SavedEdits):
        return
    every = map(before.edit, range(len(before.entries)))
    edits = [(kept.index(expert), edit) for expert, edit in every if expert in kept]
    config, entries = state.config(adapter), SavedEdits.describe(edits)
    hold_edits(state, adapter, state.model.get_submodule(config.edits_module), entries).fill(edits)
    config._record(expert_edits=entries or None, edits_module=config.edits_module if entries else None)


@torch.no_grad()
def _keep_in_router(state: State, adapter: str, kept: list[int]) -> None:
    config, router = state.config(adapter), state.router(adapter)
    assert router is not None
    config._record(expert_names=[config._names[expert] for expert in kept], num_experts=len(kept))
    router.weight = nn.Parameter(router.weight[kept], router.weight.requires_grad)
    router.bias = nn.Parameter(router.bias[kept], router.bias.requires_grad)
    if len(kept) == 1:  # one expert needs no router
        config._record(router_module=None, early_modules=[])
        for layer in state.layers:
            layer.early[adapter] = False
            if adapter in layer.adafuse_router:
                del layer.adafuse_router[adapter]
