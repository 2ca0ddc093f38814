"""The class that PEFT builds for an `AdaFuseConfig`."""

import functools

from .generate.hook import install_generate, remove_generate
from .generate.rereading import install_rereading, remove_rereading
from .training.fused.hooks import FusedTraining
from .tuner.model import Tuner
from .tuner.state import State


class AdaFuseModel(Tuner):
    """A causal language model with AdaFuse experts. Create it with `get_peft_model(model, AdaFuseConfig(...))`."""

    def _add_hooks(self, state: State) -> None:
        state.training = FusedTraining(state, functools.partial(super()._add_hooks, state))
        install_generate(state)
        install_rereading(state.model)

    def _remove_hooks(self, state: State) -> None:
        state.training.remove()
        remove_generate(state)
        remove_rereading(state.model)
        super()._remove_hooks(state)
