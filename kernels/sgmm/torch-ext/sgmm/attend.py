"""Launches the attention kernels: csrc/attend.cu, or csrc/store.cu and then one of csrc/chunks*.cu."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor

from . import driver
from .operands import COUNTERS, address, ceil_div, is_bf16, structure

_Args = structure(
    "qkv keys values home pages first_pages indices positions tiles rows hidden frequency second_row query_gain "
    "key_gain out partials counters",
    "capacity window",
    "scale cap rotary_scale eps gain_offset boost boost_period",
)

SPLIT_KEYS = 512
"""A stretch shorter than this isn't worth the extra trip through memory that joining the splits takes."""
MAX_SPLITS, REPEATABLE_SPLITS = 32, 16
TILE = 128
WIDE_DIMS = (64, 128, 256)
"""The sizes of a head that Hopper's kernel for prompts takes."""
_FIRST_COUNTER = 2  # sgmm_linear uses those before


class Paging(Protocol):
    """Where the tokens of a step lie in the cache. Its tensors are int32, but for `positions`."""

    @property
    def page_size(self) -> int:
        """A multiple of 16."""

    @property
    def pages(self) -> Tensor:
        """The pages of all sequences, each in order."""

    @property
    def first_pages(self) -> Tensor:
        """`[tokens]`: where the pages of the token's sequence start in `pages`."""

    @property
    def indices(self) -> Tensor:
        """`[tokens]`: how many tokens come before it in its sequence."""

    @property
    def positions(self) -> Tensor:
        """int64 `[tokens]`, for the rotary embedding."""

    @property
    def tiles(self) -> Tensor | None:
        """`None` in a step without prompts. Else the number of tiles, then each one's first token and length.

        A tile is up to `TILE` consecutive tokens of one sequence.
        """

    @property
    def untiled(self) -> Tensor | None:
        """`None` if every token is in a tile, or none is. Else the number of those that aren't, and then each."""

    @property
    def hidden(self) -> Tensor | None:
        """int64 `[tokens]`, in a step of trees: bit `k` hides from a token the one `k + 1` places before it."""

    @property
    def tree(self) -> int:
        """The tokens of each tree, which lie one after another. It is 1 in other steps."""


def attend(
    qkv: Tensor,
    cache: Tensor,
    paging: Paging,
    counters: Tensor,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    rotary: tuple[Tensor, float] | None = None,
    second_row: Tensor | None = None,
    head_norm: tuple[Tensor, Tensor | None, float, int] | None = None,
    value_norm: bool = False,
    boost: tuple[float, int] | None = None,
    gated: bool = False,
    cached_parts: int = 2,
    home: Tensor | None = None,
    repeatable: bool = False,
    chained: bool = False,
) -> Tensor:
    """Rotate the tokens of a step, write them to the cache, and have each attend to its sequence up to itself.

    Args:
        qkv: For each token its query heads, key heads and value heads. It may be changed.
        cache: Keys and values, `[2, key_heads, capacity, dim]`. `dim` is a multiple of 8 up to 256, or 512.
        window: How many tokens one sees, itself included.
        cap: Scores become `cap * tanh(score / cap)`.
        rotary: fp32 inverse frequencies, one for each pair of dimensions that turns; and the factor on their sines and
            cosines.
        second_row: bool `[tokens]`, if the frequencies have two rows: which tokens take the second.
        head_norm: The gains of an RMS norm on each query and key head, its epsilon, and what is added to the gains.
        value_norm: Give each value head that norm too, without a gain.
        boost: `(b, n)` multiplies the queries by `1 + b * log(1 + position // n)`.
        gated: Each query head is followed by as many gates, whose sigmoids multiply its output.
        cached_parts: 1 if the key heads are also the values, and 0 if another layer has cached both for this step.
        home: int64 `[1]`: the address of the cache when the kernels run. A graph then outlasts a move of the cache.
        repeatable: A token's bits then depend only on its sequence, and on whether it is in a tile.

    Returns:
        `[tokens, query_heads * dim]`.
    """
    tokens, (_, key_heads, capacity, dim) = len(qkv), cache.shape
    query_heads = (qkv.shape[1] // dim - cached_parts * key_heads) // (1 + gated)
    turning = 0 if rotary is None else rotary[0].shape[-1]
    if dim % 8 or (dim > 256 and dim != 512) or 2 * turning > dim or query_heads < 1 or query_heads % key_heads:
        raise ValueError(f"Can't attend with {query_heads} query heads and {key_heads} key heads of size {dim}.")
    out = qkv.new_empty(tokens, query_heads * dim)
    (frequency, rotary_scale), (query_gain, key_gain, eps, offset) = (
        rotary or (None, 1),
        head_norm or (None, None, 0, 0),
    )
    lists = paging.tiles, paging.untiled
    args = _Args(
        address(qkv, qkv, [tokens, ((1 + gated) * query_heads + cached_parts * key_heads) * dim]),
        *(address(part, qkv, [key_heads, capacity, dim]) for part in cache),
        address(home, qkv, [1], torch.int64),
        address(paging.pages, qkv, paging.pages.shape, torch.int32),
        *(address(part, qkv, [tokens], torch.int32) for part in (paging.first_pages, paging.indices)),
        address(paging.positions, qkv, [tokens], torch.int64),
        *(part if part is None else address(part, qkv, part.shape, torch.int32) for part in lists),
        address(paging.hidden, qkv, [tokens], torch.int64),
        address(frequency, qkv, [turning] if second_row is None else [2, turning], torch.float32),
        address(second_row, qkv, [tokens], torch.bool),
        *(address(gain, qkv, [dim]) for gain in (query_gain, key_gain)),
        out.data_ptr(),
        None,
        address(counters[_FIRST_COUNTER:], qkv, [COUNTERS - _FIRST_COUNTER], torch.int32),
        *(capacity, window or 1 << 30, scale, cap or 0.0, rotary_scale, eps, offset, *(boost or (0, 1))),
    )
    macros = {"IS_BF16": is_bf16(qkv), "DIM": dim, "QUERY_HEADS": query_heads, "KEY_HEADS": key_heads}
    macros |= {"PAGE": paging.page_size, "CAPPED": bool(cap), "GATED": gated, "CACHED_PARTS": cached_parts}
    macros |= {"ROTARY": 2 * turning, "HEAD_NORM": bool(head_norm), "VALUE_NORM": value_norm, "BOOSTED": bool(boost)}
    if stored := paging.tiles is not None or paging.hidden is not None:
        macros, chained = _store(qkv, args, macros, chained), True
    if paging.tiles is not None:
        _attend_chunks(qkv, args, macros, len(paging.tiles) // 2)
    if paging.tiles is None or paging.untiled is not None:
        rows = tokens if paging.untiled is None else len(paging.untiled) - 1
        _attend_new_tokens(qkv, args, macros | {"STORED": stored}, (rows, paging.tree), repeatable, chained)
    return out


def _attend_new_tokens(
    qkv: Tensor, args: Any, macros: dict[str, Any], counts: tuple[int, int], repeatable: bool, chained: bool
) -> None:
    """`counts` are the tokens in all, and those of each tree."""
    query_heads, dim, limits = macros["QUERY_HEADS"], macros["DIM"], driver.limits(qkv.device)
    heads = max(n for n in range(1, 9) if query_heads // macros["KEY_HEADS"] % n == 0)
    tokens = 1 if repeatable else max(n for n in (1, 2, 4, 8) if counts[1] % n == 0 and n * heads <= 8)
    rows, blocks, resident = counts[0] // tokens, query_heads // heads, 2 * limits.multiprocessors
    at_once = max(1, min(MAX_SPLITS, min(resident, COUNTERS - _FIRST_COUNTER) // (rows * blocks)))
    splits = REPEATABLE_SPLITS if repeatable else at_once
    warps, stages = (4, 3) if rows * blocks <= resident else (4, 2) if repeatable else (2, 2)  # small ones overlap
    tile_bytes = 32 * (ceil_div(dim, 64) * 128 + 40)
    warps = warps if 4 * tile_bytes < limits.shared_bytes - 24576 else 2
    other_bytes = 2 * (heads + 2) * tokens * dim + 8 * (warps + 1) * heads * tokens + 32
    stages = max(1, min(stages, (limits.shared_bytes // 2 - 512 - other_bytes) // (warps * tile_bytes)))
    partials = qkv.new_empty(counts[0], query_heads, splits, dim + 2, dtype=torch.float32)
    args.partials = partials.data_ptr()
    tuning = {"HEADS": heads, "TOKENS": tokens, "SPLITS": splits, "SPLIT_KEYS": SPLIT_KEYS, "STAGES": stages}
    shared_bytes = warps * stages * tile_bytes + other_bytes
    kernel = driver.Kernel.of(
        "attend", "attend", 32 * warps, shared_bytes, **macros, **tuning, SEVERAL_SPLITS=repeatable
    )
    driver.launch(kernel, (blocks, rows, min(splits, at_once)), args, qkv.device, chained)


def _store(qkv: Tensor, args: Any, macros: dict[str, Any], chained: bool) -> dict[str, Any]:
    """Returns the macros for the kernels that follow, which find that work done."""
    heads, warps, batch = macros["QUERY_HEADS"] + 2 * macros["KEY_HEADS"] * bool(macros["CACHED_PARTS"]), 4, 4
    store = driver.Kernel.of("store", "store_tokens", 32 * warps, 0, **macros | {"CAPPED": False}, BATCH=batch)
    driver.launch(store, (len(qkv), ceil_div(heads, warps * batch), 1), args, qkv.device, chained)
    return macros | dict.fromkeys(("ROTARY", "HEAD_NORM", "VALUE_NORM", "BOOSTED"), 0)


def _attend_chunks(qkv: Tensor, args: Any, macros: dict[str, Any], most_tiles: int) -> None:
    query_heads, dim, limits = macros["QUERY_HEADS"], macros["DIM"], driver.limits(qkv.device)
    macros = macros | {"TILE": TILE}
    if limits.capability == (9, 0) and dim in WIDE_DIMS:
        keys, others = 128 if dim <= 128 else 64, 2 * TILE * dim + 1200
        stages = min(4, (limits.shared_bytes - others) // (2 * keys * dim))
        sizes = {"KEYS": keys, "STAGES": stages}
        kernel = driver.Kernel.of(
            "chunks_hopper", "attend_wide", 384, others + stages * 2 * keys * dim, **macros, **sizes
        )
        return driver.launch(kernel, (limits.multiprocessors, 1, 1), args, qkv.device, chained=True)

    keys, value_dim = 64 if dim <= 128 else 32, dim if dim <= 256 else 128
    shared_bytes = 4 * keys * sum(ceil_div(size, 16) * 16 + 8 for size in (dim, value_dim))
    kernel = driver.Kernel.of("chunks", "attend_chunks", 128, shared_bytes, **macros, KEYS=keys, VALUE_DIM=value_dim)
    items = 2 * most_tiles * query_heads * dim // value_dim
    blocks = min(items, 8 * limits.multiprocessors)  # each takes several in turn
    return driver.launch(kernel, (blocks, 1, 1), args, qkv.device, chained=True)
