"""Launches csrc/pick.cu."""

from __future__ import annotations

import torch
from torch import Tensor

from . import driver
from .operands import address, ceil_div, structure

_Args = structure(
    "logits noise seen banned ends pad tokens finished mailbox tree",
    *("nodes pitch length size banned_count end_count top_k", "penalty temperature top_p min_p"),
)


def pick_tokens(
    logits: Tensor,
    finished: Tensor,
    mailbox: Tensor,
    *,
    penalty: tuple[Tensor, float] | None = None,
    banned: Tensor | None = None,
    length: int = 0,
    noise: Tensor | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    ending: tuple[Tensor, Tensor] | None = None,
    tree: Tensor | None = None,
) -> Tensor:
    """A token for each row of `logits`, which is fp32 and is overwritten. The settings apply in this order.

    Args:
        finished: bool `[rows]`. It is set where the token is an end token.
        mailbox: int32 `[rows, 2]`, in pinned memory. It gets the token, and then `finished`, plus 2 if a draw found no
            probabilities.
        penalty: bool `[rows, size rounded up to 16]`, which gains each row's token; and the penalty on those.
        banned: int64 `[count, 2]`: a token, and the `length` of the text until which it is forbidden.
        noise: Exponential, in the shape of `logits`. The token with the highest probability over its noise is drawn, as
            in `torch.multinomial`. Without it, the likeliest is taken.
        ending: int64: the end tokens, and the token that finished rows get.
        tree: int32 `[2, at least rows]`: the rows' tokens and parents, if they are a tree of guesses for one text. Then
            only the root and the guesses that prove right get a token. `finished` and `penalty` have one row, and
            `noise` has one for each depth.
    """
    (rows, size), tokens = logits.shape, logits.new_empty(logits.shape[0], dtype=torch.long)
    (seen, factor), (ends, pad) = penalty or (None, 1.0), ending or (None, None)
    texts = rows if tree is None else 1
    args = _Args(
        address(logits, logits, (rows, size), torch.float32),
        address(noise, logits, (rows if tree is None or noise is None else len(noise), size), torch.float32),
        address(seen, logits, (texts, ceil_div(size, 16) * 16), torch.bool),
        *(None if part is None else address(part, logits, part.shape, torch.long) for part in (banned, ends, pad)),
        *(tokens.data_ptr(), address(finished, logits, (texts,), torch.bool)),
        address(mailbox, mailbox, (rows, 2), torch.int32),
        *((None, 0, 0) if tree is None else (address(tree, logits, tree.shape, torch.int32), rows, tree.shape[1])),
        *(length, size, 0 if banned is None else len(banned), 0 if ends is None else ends.numel()),
        *(min(top_k or size, size), factor, temperature, top_p, min_p),
    )
    in_quads, threads = size % 4 == logits.data_ptr() % 16 == 0, min(1024, 32 * ceil_div(size, 128))
    kernel = driver.Kernel.of("pick", "pick_tokens", threads, 0, IS_BF16=True, ALIGNED=in_quads)
    driver.launch(kernel, (texts, 1, 1), args, logits.device)
    return tokens
