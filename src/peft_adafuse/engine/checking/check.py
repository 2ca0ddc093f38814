"""Compares an engine's steps with the stock model's, on the same tokens and route, before it serves anyone."""

from typing import Any

import torch

from ..._compat import generation
from ...routing.choice import BASE, Choice
from ...routing.record import RoutingRecord
from ...tuner.passes.recording import replay_routing
from ...tuner.state import State
from ..cache import RecurrentLayer, Sizes
from ..engine import Engine
from ..layout import Layout
from ..step import Run, Step
from .rounding import Yardstick

LENGTH = 6


def check_engine(state: State, engine: Engine, layout: Layout, rows: int) -> None:
    """Read two prompts in one step, and then a new token in a step padded to `rows`. Raises if anything differs."""
    model, choice, record = state.model, some_choice(state), RoutingRecord([])
    length = min(LENGTH, layout.prompt_limit or LENGTH, layout.rotary_limit or LENGTH)
    texts = torch.arange(1, 2 * length + 1, device="cpu").view(2, -1) * 7 % model.config.get_text_config().vocab_size
    inputs = {
        "input_ids": texts.to(model.device),
        "position_ids": torch.arange(length, device=model.device).repeat(2, 1),
    }

    def stock_pass() -> Any:
        return model(**inputs, use_cache=True, return_dict=True)

    def on_the_same_route() -> Any:
        with state.channel.scoped(default_choice=choice, records=()), replay_routing(model, ids, weights):
            return stock_pass()

    with torch.no_grad(), state.channel.scoped(default_choice=choice, records=(record,), replay=None):
        stock = Yardstick(state, stock_pass(), on_the_same_route, layout.stock_dtype and layout.layers[0].dtype)
    ids, weights = record.ids, record.weights

    def run(row: int, tokens: slice) -> Run:
        route = (ids[row, tokens], weights[row, tokens])
        return Run(
            texts[row, tokens].tolist(),
            tokens.start,
            [1 + row],
            choice,
            route=route,
            state=1 + row,
            prompt=length - row,
        )

    engine.reserve(Sizes(3, 3, 3))
    prompts = engine.run(Step([run(0, slice(0, length)), run(1, slice(0, length - 1))])).logits
    new_token = engine.run(Step([run(1, slice(length - 1, length))]), least_tokens=rows).logits
    stock.compare("logits", torch.cat([prompts, new_token]), lambda output: output.logits[[0, 1, 1], [-1, -2, -1]])

    # `generate` moves what is cached between the two caches, so the last layer of each kind must agree too.
    for index in {type(layer): index for index, layer in enumerate(layout.layers)}.values():
        _check_layer(engine, index, isinstance(layout.layers[index], RecurrentLayer), length, stock)


def _check_layer(engine: Engine, index: int, recurrent: bool, length: int, stock: Yardstick) -> None:
    def theirs(output: Any) -> Any:
        return output[generation.CACHE].layers[index]

    if recurrent:
        convolution, state = engine.cache.read_states(index, slice(1, 3))
        stock.compare("convolution states", convolution, lambda output: generation.states_of(theirs(output))[0])
        stock.compare("recurrent states", state, lambda output: generation.states_of(theirs(output))[1])
        return
    keys = theirs(stock.output).keys
    held = torch.arange(length - keys.shape[2], length, device=keys.device)
    ours = engine.cache.read(index, torch.stack([held + page * engine.cache.page_size for page in (1, 2)]))
    stock.compare("keys and values", ours, lambda output: torch.stack([theirs(output).keys, theirs(output).values]))


def some_choice(state: State) -> Choice:
    """A pool's slots may be written at any time, so none of them is used."""
    if state.residency is not None or (adapter := state.active_adapter()) is None:
        return BASE
    if edited := adapter in state.edits and list(state.edits[adapter].stamps):
        return state.choose(state.config(adapter)._names[edited[0]])
    return state.choose(None if state.router_is_ready(adapter) else state.config(adapter)._names[0])
