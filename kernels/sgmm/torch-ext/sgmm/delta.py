"""Launches csrc/delta.cu, or for a step with prompts csrc/delta_chunks.cu."""

from __future__ import annotations

import torch
from torch import Tensor

from . import driver
from .operands import address, is_bf16, structure

_Args = structure("x taps log_rate bias gain histories matrices states indices runs out", "", "eps")


def gated_delta(
    x: Tensor,
    memory: tuple[Tensor, Tensor],
    states: Tensor,
    indices: Tensor,
    runs: Tensor | None,
    *,
    taps: Tensor,
    decay: tuple[Tensor, Tensor],
    norm: tuple[Tensor, float],
    chained: bool = False,
) -> Tensor:
    """Gated DeltaNet between its input projections and its output projection. It moves each sequence's state on.

    Args:
        x: `[tokens, ...]`: the queries, keys and values of all heads, a gate for each value, and for each value head
            an update strength and then a decay input.
        memory: For each state and value head: the convolution's last inputs `[2 * key_dim + value_dim, taps]`, and the
            fp32 matrix `[value_dim, key_dim]`. `key_dim` is a multiple of 16, and `value_dim` one of 8 up to 128.
        states: int32 `[tokens]`: the state of the token's sequence.
        indices: int32 `[tokens]`: how many tokens come before it. A sequence's first starts from an empty state.
        runs: `None` if no two tokens share a sequence. Else int32: the number of sequences, then each one's first token
            and length. Other tokens give zeros.
        taps: The convolution's weight, `[channels, 1, taps]`.
        decay: fp32 `[value_heads]`: the logarithm of the rate, and the bias of the decay input.
        norm: The gain `[value_dim]` and the epsilon of the output's norm.
    """
    (tokens, _), (count, heads, value_dim, key_dim), (channels, _, width) = x.shape, memory[1].shape, taps.shape
    key_heads, values = (channels - heads * value_dim) // (2 * key_dim), heads * value_dim
    if key_dim % 16 or value_dim % 8 or max(key_dim, value_dim) > 128 or key_heads < 1 or heads % key_heads:
        raise ValueError(f"Can't mix {key_heads} key heads of size {key_dim} and {heads} of size {value_dim}.")
    out = x.new_empty(tokens, values) if runs is None else x.new_zeros(tokens, values)
    args = _Args(
        address(x, x, [tokens, channels + values + 2 * heads]),
        address(taps, x, taps.shape),
        *(address(part, x, [heads], torch.float32) for part in decay),
        address(norm[0], x, [value_dim]),
        address(memory[0], x, [count, heads, 2 * key_dim + value_dim, width]),
        address(memory[1], x, memory[1].shape, torch.float32),
        *(address(part, x, [tokens], torch.int32) for part in (states, indices)),
        None if runs is None else address(runs, x, runs.shape, torch.int32),
        *(out.data_ptr(), norm[1]),
    )
    sizes = {"KEY_HEADS": key_heads, "KEY_DIM": key_dim, "VALUE_HEADS": heads, "VALUE_DIM": value_dim, "TAPS": width}
    if runs is None:
        kernel, blocks = (
            driver.Kernel.of("delta", "gated_delta", 4 * value_dim, 0, IS_BF16=is_bf16(x), **sizes),
            tokens * heads,
        )
    else:
        kernel = driver.Kernel.of("delta_chunks", "gated_delta_chunks", 384, 0, IS_BF16=is_bf16(x), **sizes)
        blocks = min(tokens * heads, 4 * driver.limits(x.device).multiprocessors)
    driver.launch(kernel, (blocks, 1, 1), args, x.device, chained and runs is None)
    return out
