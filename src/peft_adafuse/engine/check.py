"""Compares an engine's steps with the stock model's, on the same tokens and route, before it serves anyone."""

import math

import torch
from torch import Tensor

from .._compat import generation
from ..routing.choice import BASE, Choice
from ..routing.record import RoutingRecord
from ..tuner.state import State
from .cache import RecurrentLayer, Sizes
from .engine import Engine
from .layout import Layout
from .step import Run, Step

ROUNDINGS_PER_BLOCK = 4
"""Two correct paths drift apart by about one epsilon times the root of the depth."""
LENGTH = 6


def check_engine(state: State, engine: Engine, layout: Layout, rows: int) -> None:
    """Read two prompts in one step, and then a new token in a step padded to `rows`. Raises if anything differs."""
    model, choice, record = state.model, _some_choice(state), RoutingRecord([])
    length = min(LENGTH, layout.prompt_limit or LENGTH, layout.rotary_limit or LENGTH)
    texts = torch.arange(1, 2 * length + 1, device="cpu").view(2, -1) * 7 % model.config.get_text_config().vocab_size
    with torch.no_grad(), state.channel.scoped(default_choice=choice, records=(record,), replay=None):
        positions = torch.arange(length, device=model.device).repeat(2, 1)
        stock = model(input_ids=texts.to(model.device), position_ids=positions, use_cache=True, return_dict=True)
    ids, weights = record.ids, record.weights

    def run(row: int, tokens: slice) -> Run:
        route = (ids[row, tokens], weights[row, tokens])
        return Run(texts[row, tokens].tolist(), tokens.start, [1 + row], choice, route=route, state=1 + row)

    engine.reserve(Sizes(3, 3, 3))
    prompts = engine.run(Step([run(0, slice(0, length)), run(1, slice(0, length - 1))])).logits
    new_token = engine.run(Step([run(1, slice(length - 1, length))]), least_tokens=rows).logits
    compare(state, "logits", torch.cat([prompts, new_token]), stock.logits[[0, 1, 1], [-1, -2, -1]])

    # `generate` moves what is cached between the two caches, so the last layer of each kind must agree too.
    for index in {type(layer): index for index, layer in enumerate(layout.layers)}.values():
        theirs = stock[generation.CACHE].layers[index]
        if isinstance(layout.layers[index], RecurrentLayer):
            for pair in zip(engine.cache.read_states(index, slice(1, 3)), generation.states_of(theirs), strict=True):
                compare(state, "recurrent states", *pair)
        else:
            held = torch.arange(length - theirs.keys.shape[2], length, device=model.device)
            ours = engine.cache.read(index, torch.stack([held + page * engine.cache.page_size for page in (1, 2)]))
            compare(state, "keys and values", ours, torch.stack([theirs.keys, theirs.values]))


def compare(state: State, what: str, actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        raise ArithmeticError(f"its {what} have another shape than the stock step's")
    kind = actual.device.type
    dtypes = [expected.dtype, state.model.dtype, torch.float16]  # fp32 products may be TF32, as exact as fp16
    dtypes += [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
    limit = ROUNDINGS_PER_BLOCK * max(torch.finfo(dtype).eps for dtype in dtypes) * math.sqrt(len(state.blocks) + 1)
    comparable = expected.isfinite()  # a NaN that the stock step has too is the model's, not the step's
    actual, expected = actual[comparable].float(), expected[comparable].float()
    if not (error := float((actual - expected).norm() / expected.norm().clamp(min=1e-30))) <= limit:
        raise ArithmeticError(f"its {what} are {error:.1%} from the stock step's, and rounding explains {limit:.1%}")


def _some_choice(state: State) -> Choice:
    """A pool's slots may be written at any time, so none of them is used."""
    if state.residency is not None or (adapter := state.active_adapter()) is None:
        return BASE
    return state.choose(None if state.router_is_ready(adapter) else state.config(adapter)._names[0])
