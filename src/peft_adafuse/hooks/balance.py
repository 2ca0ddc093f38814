"""The loss that keeps the router from sending every token to the same experts."""

from typing import Any

import torch
from torch import Tensor

from .forward_pass import ForwardPass

IGNORED_LABEL = -100


def balance_loss(finished: ForwardPass, top_k: int) -> Tensor | None:
    """`E * sum_e f_e * P_e` over the real tokens that the router routed; 1 when the load is even.

    `f` is each expert's share of the choices, and `P` its mean probability.
    """
    logits = finished.logits
    if logits is None:
        return None
    counted = finished.real_tokens(logits.device).unsqueeze(-1) & finished.choice.routed_rows(logits.device)
    total = counted.sum().clamp(min=1)
    chosen = torch.zeros_like(logits).scatter(-1, logits.topk(top_k, dim=-1).indices, 1 / top_k)
    share = torch.where(counted, chosen, 0).sum((0, 1)) / total
    probability = torch.where(counted, logits.softmax(-1), 0).sum((0, 1)) / total
    return logits.shape[-1] * (share * probability).sum()


def share_of_step(labels: Tensor, items_in_step: Any) -> Tensor | float:
    """This micro-batch's part of an optimizer step. `Trainer` sums such parts, and doesn't average them."""
    if items_in_step is None:
        return 1.0
    count = (labels[..., 1:] != IGNORED_LABEL).sum()
    return count / torch.as_tensor(items_in_step).to(count.device).clamp(min=1)
