"""Linear classifiers on the router's input. Each class is a tensor `[tokens, features]`, and all count equally."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

WEIGHT_DECAY = 1e-4
ITERATIONS = 100
MOST_BY_LOGISTIC = 64
"""A logistic regression scores every token for every class, a hundred times over. That is quadratic in the classes."""
SHRINKAGE = 0.05
"""Of the mean variance, added to each feature's before a covariance is inverted."""


class Linear(NamedTuple):
    """A router's values."""

    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def classifier(classes: list[Tensor], shared: Tensor | None) -> Linear:
    """`shared` are tokens that texts of any class may start with. On average they favour none."""
    found = _logistic(classes) if len(classes) <= MOST_BY_LOGISTIC else _discriminant(classes)
    return found if shared is None else _levelled(found, classes, shared, found(shared).mean())


def with_new_row(known: Linear, index: int, classes: list[Tensor], shared: Tensor | None) -> Linear:
    """`known` with its row `index` learned anew. The other rows stay, and so does all that training has taught them."""
    centre, x, owners, weights = _joined(classes)
    others = [row for row in range(len(classes)) if row != index]
    rivals = Linear(known.weight[others], known.bias[others])
    best_rival = torch.cat([rivals(part).logsumexp(1) for part in classes])
    start = rivals.weight.mean(0, keepdim=True)  # a softmax ignores what all rows share, so weight decay must too
    ahead = (x @ start.T)[:, 0] + (level := best_rival.mean()) - best_rival

    def loss(scores: Tensor) -> Tensor:
        is_own = (owners == index).to(scores)
        return functional.binary_cross_entropy_with_logits(scores[:, 0] + ahead, is_own, weights, reduction="sum")

    weight, bias = _minimise(x, 1, loss)
    new = Linear(weight + start, bias + level - (weight + start) @ centre)
    if shared is not None:
        new = _levelled(new, classes, shared, rivals(shared).mean())
    return Linear(*(torch.cat([old[:index], own, old[index + 1 :]]) for old, own in zip(known, new, strict=True)))


def _joined(classes: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The classes' centre; and for all tokens, their centred features, their class and a weight. Those add up to 1."""
    centre = torch.stack([part.mean(0) for part in classes]).mean(0)
    counts = torch.tensor([len(part) for part in classes], device=centre.device)
    owners = torch.repeat_interleave(counts)
    return centre, torch.cat(classes).sub_(centre), owners, 1 / (len(classes) * counts[owners].to(centre))


def _logistic(classes: list[Tensor]) -> Linear:
    centre, x, owners, weights = _joined(classes)
    weight, bias = _minimise(x, len(classes), lambda z: functional.cross_entropy(z, owners, reduction="none") @ weights)
    return Linear(weight, bias - weight @ centre)


def _minimise(x: Tensor, rows: int, loss: Callable[[Tensor], Tensor]) -> Linear:
    """`x` must be centred, or L-BFGS is slow."""
    linear = Linear(x.new_zeros(rows, x.shape[1], requires_grad=True), x.new_zeros(rows, requires_grad=True))
    optimizer = torch.optim.LBFGS(linear, max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        (total := loss(linear(x)) + WEIGHT_DECAY * linear.weight.square().sum()).backward()
        return total.detach()

    optimizer.step(objective)
    return Linear(linear.weight.detach(), linear.bias.detach())


def _discriminant(classes: list[Tensor]) -> Linear:
    """Linear discriminant analysis: the best classifier for normal distributions with one covariance."""
    centre, x, owners, weights = _joined(classes)
    means = x.new_zeros(len(classes), x.shape[1]).index_add_(0, owners, x * weights[:, None]) * len(classes)
    weight = _divided_by_covariance(means, x.sub_(means[owners]), weights)
    return Linear(weight, -(weight * (means / 2 + centre)).sum(1))


def _levelled(linear: Linear, classes: list[Tensor], shared: Tensor, level: Tensor) -> Linear:
    """Bring each row's mean score on `shared` to `level`, by the change that moves the classes' scores least."""
    centre, x, _, weights = _joined(classes)
    offset = shared.mean(0, keepdim=True) - centre
    direction = _divided_by_covariance(offset, x, weights)
    distance = (direction @ offset.T).clamp(min=1)  # within one deviation, a weight would spoil the classes' scores
    change = (level - linear(shared).mean(0))[:, None] * direction / distance
    return Linear(linear.weight + change, linear.bias - change @ centre)


def _divided_by_covariance(rows: Tensor, centred: Tensor, weights: Tensor) -> Tensor:
    covariance = centred.T @ (centred * weights[:, None])
    covariance.diagonal().add_(SHRINKAGE * covariance.diagonal().mean().clamp(min=1e-4))
    return torch.linalg.solve(covariance, rows, left=False)
