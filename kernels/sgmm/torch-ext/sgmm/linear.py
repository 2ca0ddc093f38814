"""Launches csrc/linear.cu."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import driver, tiling
from .operands import COUNTERS, TYPE_NAMES, Layer, address, aligned, ceil_div, is_bf16, structure

MAX_TOKENS = 64
"""More tokens than this take several launches."""

_Layer = structure("weight bias a b ranks", "rank", "scale")
_Args = structure("x gain residual y ids weights hidden counters", "tokens", "eps", first=[("layers", _Layer * 3)])


class _Problem(NamedTuple):
    bf16: bool
    tokens: int
    inputs: int
    outputs: tuple[int, ...]
    in_aligned: bool
    out_aligned: bool
    base: bool
    norm: bool
    glu: bool
    residual: bool
    bank: str
    experts: int
    rank: int
    width: int


def sgmm_linear(
    x: Tensor,
    layers: Sequence[Layer],
    route: tuple[Tensor, Tensor] | None,
    counters: Tensor,
    *,
    norm: tuple[Tensor, float] | None = None,
    glu: bool = False,
    residual: Tensor | None = None,
    chained: bool = False,
) -> Tensor:
    """The outputs of one to three layers, side by side: `W x + bias + scale * sum_j weights_j B[ids_j] A[ids_j] x`.

    Layers without a `weight` give the experts-only form: pass the base layer's output as `residual`.

    Args:
        x: `[tokens, in]`.
        route: int32 ids and fp32 weights, `[tokens, width]`; id -1 marks an unused slot.
        counters: From `new_counters`.
        norm: The gain and epsilon of an RMS norm to apply to `x` first.
        glu: Return `silu(first layer) * second layer`.
        residual: Added to the result.
    """
    problem = _describe(x, layers, route, None if norm is None else norm[0], glu, residual is not None)
    total = problem.outputs[0] if glu else sum(problem.outputs)
    y = x.new_empty(len(x), total)
    args = _Args(counters=address(counters, x, [COUNTERS], torch.int32))
    bank_dtype = next((layer.a.dtype for layer in layers if layer.a is not None), None)
    for i, (layer, out) in enumerate(zip(layers, problem.outputs, strict=True)):
        rank = 0 if layer.a is None else layer.a.shape[1]
        args.layers[i] = _Layer(
            address(layer.weight, x, [out, problem.inputs]),
            address(layer.bias, x, [out]),
            address(layer.a, x, [problem.experts, rank, problem.inputs], bank_dtype),
            address(layer.b, x, [problem.experts, rank, out], bank_dtype),
            address(layer.ranks, x, [problem.experts], torch.int32),
            rank,
            layer.scale,
        )
    if norm is not None:
        args.gain, args.eps = address(norm[0], x, [problem.inputs]), norm[1]

    for start in range(0, len(x), MAX_TOKENS):
        part = slice(start, start + MAX_TOKENS)
        args.tokens = tokens = min(MAX_TOKENS, len(x) - start)
        args.x, args.y = address(x[part], x, [tokens, problem.inputs]), y[part].data_ptr()
        if residual is not None:
            args.residual = address(residual[part], x, [tokens, total])
        if route is not None and problem.width:
            args.ids = address(route[0][part], x, [tokens, problem.width], torch.int32)
            args.weights = address(route[1][part], x, [tokens, problem.width], torch.float32)
            hidden = x.new_empty(len(layers), problem.tokens, problem.width, problem.rank, dtype=torch.float32)
            args.hidden = hidden.data_ptr()
        kernel, blocks = _specialise(problem, driver.limits(x.device))
        driver.launch(kernel, (blocks, 1, 1), args, x.device, chained)
    return y


def _describe(
    x: Tensor, layers: Sequence[Layer], route: tuple[Tensor, Tensor] | None, gain: Tensor | None, glu: bool, residual: bool
) -> _Problem:
    banks = [layer.a for layer in layers if layer.a is not None]
    width = route[0].shape[-1] if banks and route is not None else 0
    base = all(layer.weight is not None for layer in layers)
    if not 1 <= len(layers) <= 3 or any((layer.a is None) != (layer.b is None) for layer in layers):
        raise ValueError("sgmm_linear takes one to three layers, each with both banks or neither.")
    if not base and (gain is not None or not width or any(layer.weight is not None or layer.a is None for layer in layers)):
        raise ValueError("The experts-only form needs a route and banks in every layer, and takes no weight or norm.")
    outputs = tuple(len(layer.weight) if base else layer.b.shape[-1] for layer in layers)  # type: ignore
    if glu and (len(outputs) != 2 or outputs[0] != outputs[1]):
        raise ValueError(f"`glu` takes two layers of one size; got {outputs}.")
    return _Problem(
        bf16=is_bf16(x),
        tokens=min(MAX_TOKENS, 1 << (len(x) - 1).bit_length()),
        inputs=x.shape[1],
        outputs=outputs,
        in_aligned=aligned([x, gain, *banks, *(layer.weight for layer in layers)]),
        out_aligned=aligned(layer.b for layer in layers),
        base=base,
        norm=gain is not None,
        glu=glu,
        residual=residual,
        bank=TYPE_NAMES[banks[0].dtype] if banks else "float",
        experts=len(banks[0]) if banks else 0,
        rank=max((bank.shape[1] for bank in banks), default=0),
        width=width,
    )


@functools.cache
def _specialise(problem: _Problem, limits: driver.Limits) -> tuple[driver.Kernel, int]:
    """The kernel, and its number of blocks."""
    pairs, outputs = problem.tokens * problem.width, problem.outputs
    banks = len(outputs) * min(pairs, problem.experts)
    tiles = tiling.choose_tiling(problem.tokens, sum(outputs), banks * problem.rank, problem.base, limits)
    blocks = ceil_div(outputs[0], tiles.rows // 2) if problem.glu else sum(ceil_div(n, tiles.rows) for n in outputs)
    jobs = banks * ceil_div(problem.rank, tiles.job_ranks)
    warps = tiles.row_warps * tiles.column_warps + (tiles.expert_warps if problem.width else 0)
    kernel = driver.Kernel.of(
        "linear",
        "sgmm_linear",
        32 * warps,
        tiles.shared_bytes(problem.tokens, problem.base, problem.width > 0),
        IS_BF16=problem.bf16,
        TOKENS=problem.tokens,
        IN=problem.inputs,
        LAYERS=len(outputs),
        **{f"OUT{i}": out for i, out in enumerate((*outputs, 0, 0)[:3])},
        IN_ALIGNED=problem.in_aligned,
        OUT_ALIGNED=problem.out_aligned,
        BASE=problem.base,
        NORM=problem.norm,
        GLU=problem.glu,
        RESIDUAL=problem.residual,
        BANK=problem.bank,
        EXPERTS=problem.experts,
        RANK=problem.rank,
        WIDTH=problem.width,
        BY_EXPERT=pairs > problem.experts,
        JOB_BLOCKS=min(jobs, blocks, limits.multiprocessors * tiles.blocks_per_sm),  # those that start together
        **{name.upper(): value for name, value in dataclasses.asdict(tiles).items()},
    )
    return kernel, blocks
