"""The `generate` of an adapted model."""

from typing import Any

from ..hooks.state import State


class Generate:
    def __init__(self, state: State) -> None:
        self.state = state

    def __call__(self, *args: Any, experts: Any = None, adafuse_strategy: str = "auto", **kwargs: Any) -> Any:
        state = self.state
        previous, state.channel.generating = state.channel.generating, state.choose(experts)
        try:
            return type(state.model).generate(state.model, *args, **kwargs)
        finally:
            state.channel.generating = previous


def install_generate(state: State) -> None:
    state.model.generate = Generate(state)


def remove_generate(state: State) -> None:
    del state.model.generate
