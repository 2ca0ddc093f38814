"""Launches csrc/linear.cu."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import driver, packed, tiling
from .operands import (
    COUNTERS,
    GATES,
    MAX_LAYERS,
    TYPE_NAMES,
    Layer,
    address,
    aligned,
    bank_addresses,
    ceil_div,
    has_vectors,
    is_bf16,
    structure,
    vector_addresses,
)
from .tiling import Problem

MAX_TOKENS = 64
MAX_PACKED_TOKENS = 32
MAX_PLACES = 1024
"""More tokens, or more places of all tokens together, take several launches; or if repeatable, chunks."""
MAX_CHUNKS = 64

_Layer = structure("weight bias a b ranks gains biases", "rank b_first b_features", "scale")
_Args = structure(
    *("x gain residual y ids weights partials counters", "tokens", "eps factor"),
    first=[("layers", _Layer * MAX_LAYERS)],
    last=[("scales", ctypes.c_void_p * 2 * MAX_LAYERS), ("packed", packed.Addresses * MAX_LAYERS)],
)


def sgmm_linear(
    x: Tensor,
    layers: Sequence[Layer],
    route: tuple[Tensor, Tensor] | None,
    counters: Tensor,
    *,
    norm: tuple[Tensor, float, int] | None = None,
    glu: str | None = None,
    gelu: bool = False,
    factor: float = 1.0,
    residual: Tensor | None = None,
    repeatable: bool = False,
    products: Sequence[Tensor] | None = None,
    chained: bool = False,
) -> Tensor:
    """The outputs of one to four layers, side by side: `W x + bias + scale * sum_j weights_j B[ids_j] A[ids_j] x`.

    Layers without a `weight` give the experts-only form: pass the base layer's output as `residual`. Weights may be
    `Packed`, if all are packed alike.

    Args:
        x: `[tokens, in]`.
        route: int32 ids and fp32 weights, `[tokens, width]`. A token's ids differ, but for -1 in unused places.
        counters: From `new_counters`.
        norm: An RMS norm to apply to `x` first: its gain, its epsilon, and 0 or 1 to add to the gain.
        glu: Return `activation(first layer) * second layer`, for `"silu"` or `"gelu_tanh"`.
        gelu: Apply GELU to each `A x`. It can't go with `norm`.
        residual: Added to the result, after that is multiplied by `factor`.
        repeatable: A token's bits then depend on no other token, and with `ranks` not on where its experts lie in
            the banks. It can't go with `norm`.
        products: With `repeatable`, each layer's `W x + bias`, in place of the kernel's own. The bits stay the same
            if these are what the kernel gives for a layer without experts.
    """
    gain, eps, offset = norm or (None, 0.0, 0)
    if gelu and norm:
        raise ValueError("`gelu` can't go with `norm`, whose factor is applied last.")
    if (repeatable and norm) or (products and not repeatable):
        raise ValueError("`products` need `repeatable`, which can't go with `norm`.")
    problem = _describe(x, layers, route, gain, GATES[glu], residual is not None)
    problem = problem._replace(gelu=gelu, gain_offset=offset, vectors=has_vectors(layers))
    if problem.vectors and not problem.base:
        raise ValueError("The experts-only form takes no `gains` or `biases`. `sgmm_expand` does.")
    if repeatable:
        problem = problem._replace(repeatable=True, chunked=len(x) > problem.tokens)
    if products:
        problem = problem._replace(base=False, given=True, out_aligned=problem.out_aligned and aligned(products))
    bias_type = next((layer.bias.dtype for layer in layers if layer.bias is not None), x.dtype)
    if problem.packing and bias_type != x.dtype:
        problem = problem._replace(bias=TYPE_NAMES[bias_type])
    args = _Args(counters=address(counters, x, [COUNTERS], torch.int32), gain=address(gain, x, x.shape[1:]), eps=eps)
    args.factor = factor
    first_bank = next((layer.a for layer in layers if layer.a is not None), None)
    for i, (layer, out) in enumerate(zip(layers, problem.outputs)):
        _, rank, features = (0, 0, out) if layer.b is None else layer.b.shape
        a, args.scales[i][0] = bank_addresses(layer.a, x, [problem.experts, rank, problem.inputs], first_bank)
        b, args.scales[i][1] = bank_addresses(layer.b, x, [problem.experts, rank, features], first_bank)
        if problem.packing:
            args.packed[i] = packed.addresses(layer.weight, x)  # type: ignore[arg-type]
        weight = None if problem.packing else address(layer.weight, x, [out, problem.inputs])
        args.layers[i] = _Layer(
            address(products[i], x, [len(x), out]) if products else weight,
            address(layer.bias, x, [out], bias_type if problem.packing else None),
            a,
            b,
            address(layer.ranks, x, [problem.experts], torch.int32),
            *vector_addresses(layer, out, x),
            *(rank, layer.b_first, features, layer.scale),
        )

    kernel, blocks, splits = _specialise(problem, driver.limits(x.device))
    y = x.new_empty(len(x), problem.outputs[0] if glu else sum(problem.outputs))
    chunks = min(MAX_CHUNKS, ceil_div(len(x), problem.tokens)) if problem.chunked else 1
    partials = x.new_empty(
        chunks, len(layers), splits, problem.in_use, problem.tokens, problem.rank, dtype=torch.float32
    )
    args.partials = partials.data_ptr()
    for start in range(0, len(x), chunks * problem.tokens):
        part = slice(start, start + chunks * problem.tokens)
        args.tokens = tokens = min(part.stop, len(x)) - start
        for own, product in zip(args.layers, products or ()):
            own.weight = product[part].data_ptr()
        args.x, args.y = address(x[part], x, [tokens, problem.inputs]), y[part].data_ptr()
        if residual is not None:
            args.residual = address(residual[part], x, [tokens, y.shape[1]])
        if route is not None and problem.width:
            args.ids = address(route[0][part], x, [tokens, problem.width], torch.int32)
            args.weights = address(route[1][part], x, [tokens, problem.width], torch.float32)
        driver.launch(kernel, (blocks, ceil_div(tokens, problem.tokens), 1), args, x.device, chained)
    return y


def _describe(
    x: Tensor,
    layers: Sequence[Layer],
    route: tuple[Tensor, Tensor] | None,
    gain: Tensor | None,
    glu: int,
    residual: bool,
) -> Problem:
    banks = [layer.a for layer in layers if layer.a is not None]
    width = route[0].shape[-1] if banks and route is not None else 0
    base = all(layer.weight is not None for layer in layers)
    if not 1 <= len(layers) <= MAX_LAYERS or any((layer.a is None) != (layer.b is None) for layer in layers):
        raise ValueError("sgmm_linear takes one to four layers, each with both banks or neither.")
    if not base and (gain is not None or not width or any(la.weight is not None or la.a is None for la in layers)):
        raise ValueError("The experts-only form needs a route and banks in every layer, and takes no weight or norm.")
    if width > MAX_PLACES:
        raise ValueError(f"A route can have {MAX_PLACES} places, and this one has {width}.")
    outputs = tuple(len(layer.weight) if base else layer.b.shape[-1] for layer in layers)  # type: ignore
    if glu and (len(outputs) != 2 or outputs[0] != outputs[1]):
        raise ValueError(f"`glu` takes two layers of one size; got {outputs}.")
    packings = {packed.packing_of(layer.weight) for layer in layers}
    if len(packings) > 1:
        raise ValueError("The weights of one launch must all be quantized alike, or none of them.")
    packing = packings.pop()
    if packing and not aligned([x, gain, *banks]):
        raise ValueError("With packed weights, the input, the gain and the banks must start at multiples of 16 bytes.")
    most_tokens = MAX_PACKED_TOKENS if packing else MAX_TOKENS
    return Problem(
        bf16=is_bf16(x),
        tokens=min(most_tokens, 1 << (len(x) - 1).bit_length(), MAX_PLACES >> max(0, width - 1).bit_length()),
        inputs=x.shape[1],
        outputs=outputs,
        in_aligned=bool(packing) or aligned([x, gain, *banks, *(layer.weight for layer in layers)]),
        out_aligned=aligned(layer.b for layer in layers)
        and all(out % 8 == 0 for layer, out in zip(layers, outputs) if layer.b is not None),
        base=base,
        norm=gain is not None,
        glu=glu,
        residual=residual,
        bank=TYPE_NAMES[banks[0].dtype] if banks and isinstance(banks[0], Tensor) else "float",
        bits=banks[0].bits if banks and not isinstance(banks[0], Tensor) else 0,
        experts=banks[0].shape[0] if banks else 0,
        rank=ceil_div(max((bank.shape[1] for bank in banks), default=0), 8) * 8,
        width=width,
        ragged=any(layer.ranks is not None for layer in layers),
        packing=packing,
    )


@functools.cache
def _specialise(problem: Problem, limits: driver.Limits) -> tuple[driver.Kernel, int, int]:
    """The kernel, its number of blocks, and the parts that it computes each `A x` in."""
    tiles = tiling.choose_tiling(problem, limits)
    kernel = driver.Kernel.of(
        "linear",
        "sgmm_linear",
        32
        * (tiles.row_warps * tiles.column_warps * tiles.token_warps + tiles.loader_warps + (4 if problem.width else 0)),
        # More than half keeps two blocks off one multiprocessor, where they would finish last.
        max(tiles.shared_bytes(problem), (limits.shared_bytes // 2 + 1024) * problem.base),
        IS_BF16=problem.bf16,
        TOKENS=problem.tokens,
        IN=problem.inputs,
        LAYERS=len(problem.outputs),
        **{f"OUT{i}": out for i, out in enumerate((*problem.outputs, 0, 0, 0)[:MAX_LAYERS])},
        IN_ALIGNED=problem.in_aligned,
        OUT_ALIGNED=problem.out_aligned,
        BASE=problem.base,
        REPEATABLE=problem.repeatable,
        GIVEN=problem.given,
        CHUNKED=problem.chunked,
        NORM=problem.norm,
        GAIN_OFFSET=problem.gain_offset,
        VECTORS_TOO=problem.vectors,
        GLU=problem.glu,
        RESIDUAL=problem.residual,
        GELU=problem.gelu,
        BIAS=problem.bias,
        BANK=problem.bank,
        BITS=problem.bits,
        EXPERTS=problem.experts,
        IN_USE=problem.in_use,
        RANK=problem.rank,
        RAGGED=problem.ragged,
        WIDTH=problem.width,
        BLOCKS_PER_SM=1 if problem.base else 2,
        JOB_BLOCKS=tiling.job_blocks(tiles, problem, limits),
        **(problem.packing.macros() if problem.packing else {"FORMAT": 0}),
        **{name.upper(): value for name, value in dataclasses.asdict(tiles).items()},
    )
    return kernel, problem.blocks(tiles.block_rows), tiles.splits
