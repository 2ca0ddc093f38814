"""Launches csrc/route.cu."""

import torch
from torch import Tensor

from . import driver
from .operands import address, aligned, is_bf16, structure

_Args = structure("x weight bias routed ids weights", "width", "eps")


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    top_k: int,
    eps: float,
    routed: Tensor,
    out: tuple[Tensor, Tensor],
    abstains: bool = False,
    shared: bool = False,
) -> None:
    """Write the best `top_k` experts of `weight @ rms_norm(x) + bias`, and the softmax over them, into `out`.

    With `top_k=1` the weight is the expert's probability among all.

    Args:
        x: `[rows, in]`.
        weight: fp32 `[experts, in]`.
        routed: bool `[rows]`; other rows of `out` are left as they are.
        out: int32 ids and fp32 weights `[rows, width]`, of which the first `top_k` places are written.
        abstains: Whether the last row of `weight` stands for no expert. Its place is left unused: id -1 and weight 0.
        shared: Whether expert 0 takes the last place in a row that would lack it.
    """
    (rows, inputs), experts, width = x.shape, len(weight), out[0].shape[-1]
    if not 1 <= top_k <= min(experts, width):
        raise ValueError(f"`top_k` is {top_k}, with {experts} experts and {width} places.")
    args = _Args(
        address(x, x, [rows, inputs]),
        address(weight, x, [experts, inputs], torch.float32),
        address(bias, x, [experts], torch.float32),
        address(routed, x, [rows], torch.bool),
        address(out[0], x, [rows, width], torch.int32),
        address(out[1], x, [rows, width], torch.float32),
        width,
        eps,
    )
    macros = {"IS_BF16": is_bf16(x), "IN": inputs, "EXPERTS": experts, "TOP_K": top_k, "ALIGNED": aligned([x, weight])}
    macros |= {"ABSTAINS": abstains, "SHARED_EXPERT": shared}
    driver.launch(driver.Kernel.of("route", "route", 32 * min(experts, 32), 0, **macros), (rows, 1, 1), args, x.device)
