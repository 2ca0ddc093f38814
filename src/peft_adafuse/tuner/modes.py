"""Runs a model as in evaluation, whatever mode its user has left it in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._compat.torch import all_modules
from .layers.linear import linear_features


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Linear layers keep their mode: bitsandbytes repacks 4-bit weights in eval mode."""
    training = [module for module in all_modules(model) if module.training and linear_features(module) is None]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
