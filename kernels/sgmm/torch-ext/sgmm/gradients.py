"""The experts' backward pass: `sgmm_shrink` and `sgmm_expand` with A and B swapped, and csrc/bank_grads.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import driver
from .expand import expand_sum
from .groups import Groups
from .operands import MAX_LAYERS, TYPE_NAMES, Layer, address, aligned, ceil_div, is_bf16, row_address, structure
from .shrink import hidden_shape, shrink

_Args = structure(
    *("hidden order starts", "rows rank"), first=[("layers", structure("x grads", "pitch features rank") * MAX_LAYERS)]
)
WARPS, BATCH, WARPS_PER_MULTIPROCESSOR = 4, 2, 64


def expert_grads(
    x: Tensor,
    grads: Sequence[Tensor],
    layers: Sequence[Layer],
    groups: Groups,
    kept: Sequence[Tensor],
    *,
    of_x: bool = True,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor | None, Tensor]:
    """The experts' part of the gradient of `x`, and the gradient of the route's weights.

    The layers share the input `x`, and all have plain banks.

    Args:
        grads: Of each layer's output.
        kept: `hidden` and `plain` of the forward pass's `sgmm_shrink`.
        out: Where the gradients of each layer's A and B go, in turn; `None` if they aren't wanted.
    """
    (hidden, plain), weight_grads = kept, torch.empty_like(groups.weights)
    a: list[Any] = [layer.a for layer in layers]
    b: list[Any] = [layer.b for layer in layers]
    shrunk = shrink(grads, b, a, layers, groups, packs=of_x, others=plain, weight_grads=weight_grads)
    if out is not None:
        _bank_grads(grads, b, out[1::2], hidden, groups)
        _bank_grads([x], a, out[::2], shrunk.hidden, groups)
    return expand_sum(x, layers, shrunk) if of_x else None, weight_grads


def _bank_grads(
    inputs: Sequence[Tensor], banks: Sequence[Tensor], grads: Sequence[Tensor], hidden: Tensor, groups: Groups
) -> None:
    """`inputs` has a matrix for each bank, or one for all. The launch of `sgmm_shrink` has checked the banks."""
    like, shape, sharing, experts = inputs[0], hidden_shape(banks, groups), len(banks) // len(inputs), len(banks[0])
    sizes, warps = [x.shape[1] for x in inputs], WARPS
    if len(groups.starts) != experts + 1 or [bank.shape[2] for bank in banks] != sizes * sharing:
        raise ValueError(f"Expected banks of {len(groups.starts) - 1} experts, with {sizes} features.")
    # Warps take columns of their own if that makes enough of them, and else share out the tokens.
    lacking = WARPS_PER_MULTIPROCESSOR * driver.limits(like.device).multiprocessors * 64 // (experts * sum(sizes))
    token_warps = min(warps, 1 << max(0, min(lacking, groups.ids.numel() // (32 * experts)) - 1).bit_length())
    rows = [(row_address(x, like), x.stride(0)) for x in inputs] * sharing
    targets = [address(grad, like, bank.shape, bank.dtype) for grad, bank in zip(grads, banks)]
    layers = tuple((x, to, pitch, *bank.shape[:0:-1]) for (x, pitch), to, bank in zip(rows, targets, banks))
    args = _Args(layers, address(hidden, like, shape), groups.order.data_ptr(), groups.starts.data_ptr(), *shape[1:])
    macros = {"IS_BF16": is_bf16(like), "BANK": TYPE_NAMES[banks[0].dtype], "ALIGNED": aligned([*inputs, *grads])}
    tuning = {"WIDTH": groups.ids.shape[1], "SHARING": sharing, "TOKEN_WARPS": token_warps, "BATCH": BATCH}
    kernel = driver.Kernel.of("bank_grads", "sgmm_bank_grads", 32 * warps, 0, **macros, **tuning)
    columns = 64 * warps // token_warps
    driver.launch(kernel, (experts, sum(ceil_div(size, columns) for size in sizes), shape[2] // 16), args, like.device)
