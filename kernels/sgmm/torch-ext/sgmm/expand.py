"""Launches csrc/expand.cu, which adds the experts to products that cuBLAS has done."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import driver
from .groups import BUNDLE
from .operands import (
    GATES,
    MAX_LAYERS,
    Layer,
    address,
    aligned,
    ceil_div,
    has_vectors,
    is_bf16,
    row_address,
    structure,
    vector_addresses,
)
from .shrink import BankArgs, Shrunk

_Layer = structure("base y bias gains biases", "size pitch y_pitch b_first")
_Args = structure(
    "hidden ids weights bundles listed listed_rows residual gated",
    *("tokens outputs width rank rows entries span", "factor"),
    first=[("banks", BankArgs * MAX_LAYERS), ("strips", ctypes.c_int * MAX_LAYERS), ("layers", _Layer * MAX_LAYERS)],
)
WARPS, WIDEST_SPAN = 4, 256
FEW_TOKENS = 256
"""Up to here a bundle has more experts, and there are few blocks. So a warp holds four experts, rather than two."""


def sgmm_expand(
    bases: Sequence[Tensor],
    layers: Sequence[Layer],
    shrunk: Shrunk | None,
    *,
    glu: str | None = None,
    factor: float = 1.0,
    residual: Tensor | None = None,
    in_place: bool = False,
    chained: bool = False,
) -> Tensor:
    """The layers' outputs side by side: `base + scale * sum_j weights_j B[ids_j] A[ids_j] x`.

    Args:
        bases: The base layers' outputs, each `[tokens, out]`. They may be columns of a wider tensor.
        shrunk: The result of `sgmm_shrink`; `None` if no layer has experts.
        glu: Return `activation(first layer) * second layer`, for `"silu"` or `"gelu_tanh"`.
        residual: Added to the result, after that is multiplied by `factor`. Neither can go with `glu`.
        in_place: Write each layer's output over its base. Without `glu`, the first is then returned.
    """
    like, sizes = bases[0], [base.shape[1] for base in bases]
    if glu and (len(sizes) != 2 or sizes[0] != sizes[1] or residual is not None or factor != 1):
        raise ValueError(f"`glu` takes two layers of one size, and no residual; got {sizes}.")
    written = sizes[:1] if glu else sizes
    y = like if in_place and not glu else like.new_empty(len(like), sum(written))
    described, first = [], y.data_ptr()
    for layer, base, size in zip(layers, bases, sizes):
        source = row_address(base, like), base.stride(0)
        target = source if in_place else (None, 0) if glu else (first, sum(sizes))
        bias, first = None if layer.gains is None else address(layer.bias, like, [size]), first + 2 * size
        vectors = vector_addresses(layer, size, like)
        described.append((source[0], target[0], bias, *vectors, size, source[1], target[1], layer.b_first))
    residuals = address(residual, like, [len(like), sum(sizes)])
    args = _Args(layers=tuple(described), residual=residuals, gated=y.data_ptr(), factor=factor)
    rows = [part for layer in layers for part in (layer.gains, layer.biases)]
    macros = {"ALIGNED": aligned([*bases, residual, *rows]), "GLU": GATES[glu], "SUMMED": False}
    _launch(args, macros | {"VECTORS_TOO": has_vectors(layers)}, like, sizes, layers, shrunk, chained)
    return y


def expand_sum(like: Tensor, layers: Sequence[Layer], shrunk: Shrunk) -> Tensor:
    """The sum of all layers' products, in the shape of `like`."""
    y, size = like.new_empty(like.shape), like.shape[1]
    args = _Args(layers=((None, y.data_ptr(), None, None, None, size, 0, size, 0),), factor=1)
    macros = {"ALIGNED": aligned([y]), "GLU": 0, "VECTORS_TOO": False, "SUMMED": len(layers)}
    _launch(args, macros, like, [size] * len(layers), layers, shrunk, chained=False)
    return y


def _launch(
    args: Any,
    macros: dict[str, Any],
    like: Tensor,
    sizes: Sequence[int],
    layers: Sequence[Layer],
    shrunk: Shrunk | None,
    chained: bool,
) -> None:
    tokens, written = like.shape[0], sizes[:1] if macros["GLU"] or macros["SUMMED"] else sizes
    span = max(64, min(WIDEST_SPAN, tokens * sum(written) // (1 << 22) * 64))
    resident, held = (384, 4) if tokens <= FEW_TOKENS else (512, 2)
    args.tokens, args.outputs, args.span = tokens, sum(sizes), span
    if shrunk is not None:
        hidden, packed, groups = shrunk
        strips = [ceil_div(size, 64) if own is None else own.shape[2] for size, own in zip(sizes, packed)]
        if (groups.ids.shape[0], hidden.dtype, strips) != (tokens, like.dtype, [ceil_div(size, 64) for size in sizes]):
            raise ValueError(f"Expected the result of `sgmm_shrink` for {tokens} tokens, and outputs of {sizes}.")
        args.banks, args.strips = tuple(map(_describe, layers, packed)), tuple(strips)
        args.hidden, args.rows, args.rank = hidden.data_ptr(), *hidden.shape[1:]
        args.width, args.entries = groups.ids.shape[1], groups.listed.shape[1]
        tables = groups.ids, groups.weights, groups.bundles, groups.listed, groups.listed_rows
        args.ids, args.weights, args.bundles, args.listed, args.listed_rows = map(Tensor.data_ptr, tables)
    macros |= {"IS_BF16": is_bf16(like), "BANK": "float", "BITS": 0, "RESIDENT": resident, "HELD": held}
    grid = (sum(ceil_div(size, span) for size in written), ceil_div(tokens, BUNDLE * WARPS), 1)
    driver.launch(driver.Kernel.of("expand", "sgmm_expand", 32 * WARPS, 0, **macros), grid, args, like.device, chained)


def _describe(layer: Layer, packed: Tensor | None) -> tuple[Any, ...]:
    if packed is None or layer.b is None:
        return ()
    return packed.data_ptr(), None, None if layer.ranks is None else layer.ranks.data_ptr(), *layer.b.shape[1:]
