"""Makes an adapter's experts smaller, or fewer, in place."""

import math
import warnings
from collections.abc import Callable, Iterable
from numbers import Real

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..config import AdaFuseConfig
from ..ops.mixing import Factors, decompose
from ..ops.quantized import CODE_TYPES, Quantized, Stacked
from ..tuner.layers.bank import Bank
from ..tuner.layers.linear import AdaFuseLinear
from ..tuner.state import State, find_state
from ..turns.pinning import choose_for_prompts, routes_by_turn, unpadded
from .calibration import Batch, each_batch, router_input
from .reshaping import changing, layers_of, set_experts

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

    with changing(state, adapter):
        config._record(expert_bits=bits, experts_frozen=True, frozen_experts=None)
        if config.router_aux_loss_coef == AdaFuseConfig.router_aux_loss_coef:  # frozen experts need no even share
            config.router_aux_loss_coef = 0.0
        _rebuild(state, adapter, quantize)


def prune_experts(
    model: nn.Module, *, rank_fraction: float | None = None, unused_on: Iterable[Batch] | Batch | None = None
) -> None:
    """Shrink the active adapter for good. An optimizer made before no longer holds its weights.

    Args:
        model: A model with an active AdaFuse adapter.
        rank_fraction: The share of each expert's rank to keep in each layer, rounded up: a LoRA's strongest singular
            directions, or a bottleneck's strongest units.
        unused_on: Tokenized batches. Experts that no router picks for any of their rows or tokens are removed,
            and the others keep their names.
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
        before = list(layer.true_ranks(adapter))
        ranks = [math.ceil(round(rank * (rank_fraction or 1), 9)) for rank in before]
        if ranks == before:
            a, b = (bank.stack for bank in layer.banks(adapter))
            return a, b, ranks
        a, b = (bank.values() for bank in layer.banks(adapter))
        a, b = _cut(a, b, before, ranks, _strongest_units if layer.setup(adapter).bottleneck else _strongest_directions)
        bits = config.expert_bits
        return (Quantized.of(a, bits), Quantized.of(b, bits), ranks) if bits else (a, b, ranks)

    with changing(state, adapter):
        if len(kept) < config.num_experts:
            set_experts(state, adapter, {config._names[expert]: expert for expert in kept})
        if rank_fraction is not None:
            _rebuild(state, adapter, prune)


def _picked(state: State, adapter: str, batches: Iterable[Batch] | Batch) -> list[int]:
    if (router := state.router(adapter)) is None:
        return [0]
    state.require_ready_router(adapter)
    picked: set[int] = set()
    for batch in each_batch(batches):
        x, real = router_input(state, batch)
        picked.update(router.pick(router(x[real]))[0].unique().tolist())
        if routes_by_turn(state) and "input_ids" in batch:
            mixes = choose_for_prompts(state, unpadded(batch["input_ids"], batch.get("attention_mask")))
            picked.update(state.config(adapter)._index_of(name) for mix in mixes for name in mix)
    if not picked:
        raise ValueError("`unused_on` holds no tokens.")
    if picked == {-1}:
        raise ValueError("The router picks no expert for any token of `unused_on`, so none would be left.")
    return sorted(picked - {-1})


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
def _rebuild(state: State, adapter: str, rebuild: Callable[[AdaFuseLinear], Rebuilt]) -> None:
    """Inside `changing`."""
    config = state.config(adapter)
    expert_ranks = dict(config.expert_ranks or {})
    for name, layer in layers_of(state, adapter).items():
        if not all(bank.weight.isfinite().all() for bank in layer.banks(adapter)):
            raise ValueError(f"The experts of `{name}` hold NaN or infinite values.")
        a, b, ranks = rebuild(layer)
        trainable, vectors = layer.banks(adapter)[0].weight.requires_grad, layer.banks(adapter)[1].vectors
        if layer.setup(adapter).ranks is not None or max(ranks) != expert_ranks[name]:
            layer.set_up(adapter, ranks=tuple(ranks))
            expert_ranks[name] = ranks
        layer.adafuse_A[adapter], layer.adafuse_B[adapter] = Bank(a, trainable), Bank(b, trainable)
        for kind, values in vectors.items():
            layer.adafuse_B[adapter].register_buffer(kind, values)
        layer.keep_frozen(adapter, config)
    config._record(expert_ranks=expert_ranks)
