"""The loss that keeps the router from sending every token to the same experts, and where that loss goes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.threads import PerThread
from ...config import AdaFuseConfig
from ...routing.route import Route
from ...routing.router import with_first_expert
from .forward_pass import ForwardPass

IGNORED_LABEL = -100


class Load(NamedTuple):
    """Sums over the real tokens that the router routed in one pass.

    Attributes:
        choices: `[experts]`; a token gives `1 / top_k` to each expert that it picks.
        weights: `[experts]`; a token gives each expert that it picks the weight of that expert.
        favourites: Like `choices`, by the scores alone: a shared expert counts only where it is among the best.
        probability: `[experts]`, of the full softmax.
    """

    tokens: Tensor
    choices: Tensor
    weights: Tensor
    favourites: Tensor
    probability: Tensor
    entropy: Tensor

    @classmethod
    def of(cls, finished: ForwardPass, logits: Tensor, config: AdaFuseConfig) -> "Load":
        counted = finished.real_tokens(logits.device).unsqueeze(-1) & finished.choice.routed_rows(logits.device)
        scores, top_k = logits.detach(), config.top_k
        best = scores.topk(top_k, dim=-1).indices
        ids = with_first_expert(best) if config.shared_expert else best
        gates = scores.gather(-1, ids).softmax(-1) if top_k > 1 else scores.softmax(-1).gather(-1, ids)
        even = torch.full_like(gates, 1 / top_k)
        sums = (
            torch.where(counted, torch.zeros_like(scores).scatter(-1, own, given.to(scores.dtype)), 0).sum((0, 1))
            for own, given in ((ids, even), (ids, gates), (best, even))
        )
        choices, weights, favourites = sums
        probability = torch.where(counted, logits.softmax(-1), 0)
        entropy = torch.special.entr(probability.detach()).sum()
        return cls(counted.sum(), choices, weights, favourites, probability.sum((0, 1)), entropy)

    @property
    def loss(self) -> Tensor:
        """`E * sum_e f_e * P_e`, for the shares of the favourites `f` and the mean probabilities `P`; 1 when even."""
        tokens = self.tokens.clamp(min=1)
        return len(self.favourites) * (self.favourites / tokens * self.probability / tokens).sum()


class _Collector(PerThread):
    def __init__(self) -> None:
        self.loads: list[Load] | None = None


class Balance:
    """Hands each training pass's balance loss to the model's `.loss`, or to a trainer that collects it; never both."""

    def __init__(self) -> None:
        self._collector = _Collector()
        self._of_replicas: list[Load] | None = None
        self._warned = False

    @contextmanager
    def collect(self, replicas: bool = False) -> Iterator[list[Load]]:
        """Take over the balance loss of this thread's passes. Those without gradients have none.

        Args:
            replicas: Also of the other threads', where `DataParallel` runs the model.
        """
        loads: list[Load] = []
        previous = self._collector.loads, self._of_replicas
        self._collector.loads, self._of_replicas = loads, loads if replicas else None
        try:
            yield loads
        finally:
            self._collector.loads, self._of_replicas = previous

    def measure(self, finished: ForwardPass, config: AdaFuseConfig) -> Tensor | None:
        """What the model should add to its loss."""
        if finished.logits is None or finished.route is None:
            return None
        logits = finished.logits[..., : config.num_experts]  # abstaining isn't balanced
        loads = self._of_replicas if self._collector.loads is None else self._collector.loads
        if loads is not None:
            if torch.is_grad_enabled():
                loads.append(Load.of(finished, logits, config))
            return None
        if not config.router_aux_loss_coef:
            return None
        loss = config.router_aux_loss_coef * Load.of(finished, logits, config).loss
        if not torch.compiler.is_compiling() and not self._warned and finished.logits.requires_grad:
            self._warn_if_dropped(loss, finished.route)
        return loss

    def _warn_if_dropped(self, loss: Tensor, route: Route) -> None:
        """A backward pass reaches the balance loss first, if it is going to, and the route after every layer."""
        reached: list[bool] = []

        def check(gradient: Tensor) -> None:
            if not reached and not self._warned:
                self._warned = True
                warnings.warn(
                    "AdaFuse's balance loss is not part of the loss being trained, so the router may collapse onto a "
                    "few experts. Train on the model's own `.loss`, or compute yours in a trainer's `compute_loss`. "
                    "`router_aux_loss_coef=0` turns it off.",
                    stacklevel=1,
                )

        loss.register_hook(lambda gradient: reached.append(True))
        for weights in (route.gates, route.weights):  # a fused pass reads only the second
            if weights.requires_grad:
                weights.register_hook(check)


def share_of_step(labels: Tensor, shifted: Tensor | None, items_in_step: Any, device: torch.device) -> Tensor | float:
    """This micro-batch's part of an optimizer step. `Trainer` sums such parts, and doesn't average them."""
    if items_in_step is None:
        return 1.0
    count = ((labels[..., 1:] if shifted is None else shifted) != IGNORED_LABEL).sum().to(device)
    return count / torch.as_tensor(items_in_step).to(device).flatten()[0].clamp(min=1)
