"""Sets up what runs a `Scheduler`'s steps: the engine with a cache of the right size, or a stand-in for it."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import psutil
import torch

from .._compat.patches import FAST_DECODING
from ..engine import graphs
from ..engine.apart import CHUNK_TOKENS
from ..engine.cache import PAGE_MULTIPLE, Copies, Sizes, unit_bytes
from ..engine.engine import LEAST_CHUNKED, Engine, Result, bucket
from ..engine.executors.unpaged import UnpagedRunner
from ..engine.graphs import lasting_tensors
from ..engine.inspection import Inspection
from ..engine.layout import Layout
from ..engine.plan import Path, Plan
from ..engine.step import SPARE_PAGE, Run, Step
from ..routing.choice import BASE
from ..sampling.trees import GuessRules, Successors
from ..tuner.report import DecodeReport
from ..tuner.state import State
from .building.builder import StepBuilder
from .building.guesser import MOST_GUESSES, most_nodes
from .flight import Sampler
from .memory.pages import Pages
from .memory.sliding import SlidingPages
from .memory.states import States
from .request import Limits

MEMORY_SHARES = {"cuda": 0.8, "other": 0.1}
DEFAULT_CONTEXT = 4096
"""For models whose configuration sets no limit."""
MOST_UNPAGED = 8
"""Requests that run at once without pages. Each has a cache of its own, and they gain nothing from each other."""


class Runner(Protocol):
    """An `Engine`, or an executor with a cache of the model's own."""

    def run(self, step: Step) -> Result: ...

    def report(self, reasons: list[str]) -> DecodeReport: ...


class Equipment(NamedTuple):
    """A runner, and a builder of steps that fits its cache.

    Attributes:
        capacity: The most tokens of one request.
        shares: Whether requests can share prefixes.
        reasons: Why there is no faster runner.
        guessing: If steps may check guesses.
        overlaps: Whether a step is launched before the host has the tokens of the one before it.
        sampler: Picks for all requests together, in place of their own settings.
    """

    runner: Runner
    builder: StepBuilder
    capacity: int
    shares: bool
    reasons: list[str]
    guessing: GuessRules | None = None
    overlaps: bool = False
    sampler: Sampler | None = None
    repeatable: bool = False


def _find_path(state: State, inspection: Inspection, repeatable: bool) -> tuple[Plan, Path] | str:
    """How the engine can serve the model in a batch, or why it can't."""
    if objection := inspection.objection or FAST_DECODING.problem:
        return objection
    plan = Plan(state, inspection, repeatable=repeatable)
    if plan.layout is not None and plan.layout.prompt_limit is not None:
        return "its cache has a sliding window that its attention doesn't"
    return plan.reasons[-1] if (path := plan.path(rows=1)) is None else (plan, path)


def set_up(state: State, inspection: Inspection, limits: Limits, most_tokens: int | None) -> Equipment:
    """`most_tokens` is what all requests together will need, if that is known."""
    context, overlaps = limits.context or model_context(state.model), graphs.available(state.model.device)
    if isinstance(found := _find_path(state, inspection, limits.repeatable), str):
        running = 1 if limits.repeatable else min(limits.running, MOST_UNPAGED)
        reasons = [f"{found}, so the requests of a step run one by one{', and nothing is guessed' * limits.speculates}"]
        builder = StepBuilder(Pages(2 * running, context), running * context, running)
        return Equipment(UnpagedRunner(state), builder, context, False, reasons, None, overlaps)
    plan, path = found
    layout = plan.layout
    assert layout is not None
    if limits.speculates and layout.is_recurrent:
        raise ValueError(
            f"{type(state.model).__name__} can't speculate: a recurrent state can't take a wrong guess back."
        )
    if plan.runs_apart(path):
        alone: dict[str, Any] = {
            "running": 1,
            "step_tokens": CHUNK_TOKENS,
            "reuses_prefixes": False,
            "speculates": False,
        }
        limits = dataclasses.replace(limits, **alone)
    size = -(-limits.page_size // PAGE_MULTIPLE) * PAGE_MULTIPLE
    sizes = _cache_sizes(state, layout, limits, size, most_tokens or 2 * limits.running * context)
    plan.allows("CUDA graphs were turned off" if plan.has_graphs and not limits.graphs else None)
    with lasting_tensors():
        engine = plan.new_engine(path, plan.new_linears(path.ops), size, limits.graphs)
    engine.reserve(Sizes(*(1 + count for count in sizes)))
    engine.least_outputs = running = min(limits.running, limits.step_tokens, sizes.states)
    sliding = None if layout.window is None else SlidingPages(Pages(sizes.sliding_pages, size), layout.window)
    states = States(sizes.states, size, engine.copy if layout.is_recurrent else None)
    builder = StepBuilder(Pages(sizes.pages, size), limits.step_tokens, running, sliding, layout.rotary_limit, states)
    builder.shares_answers = not limits.repeatable
    slides_for_ever = sliding is None or sizes.sliding_pages >= sliding.least(context) + 1
    capacity = min(context, size * (sizes.pages if slides_for_ever else min(sizes[:2])))
    shares = limits.reuses_prefixes and not (layout.is_recurrent and sliding)
    guessing = guess_rules(engine, Successors(plan.device)) if limits.speculates else None
    return Equipment(engine, builder, capacity, shares, plan.reasons, guessing, overlaps, repeatable=limits.repeatable)


def guess_rules(engine: Engine, table: Successors) -> GuessRules:
    """In a branch a guess would lie further on in the cache than if it were picked, which changes its bits."""
    vocabulary = engine.linears.state.model.config.get_text_config().vocab_size
    return GuessRules(table, engine.cache, vocabulary, branches=not engine.linears.repeatable)


def _cache_sizes(state: State, layout: Layout, limits: Limits, size: int, most_tokens: int) -> Sizes:
    """States take up to half of the memory. Each running request has one, even of no size, and prefixes have more."""
    unit, running = unit_bytes(layout.layers, size), min(limits.running, limits.step_tokens)
    share = limits.memory_share or MEMORY_SHARES["cuda" if state.model.device.type == "cuda" else "other"]
    budget = int(share * _free_bytes(state))
    spare = max(4, running // 4) if unit.states and limits.reuses_prefixes else 0
    running = min(running, states := max(1, min(running + spare, budget // 2 // (unit.states or 1))))
    budget, most = budget - states * unit.states, most_tokens // size + 2 * running
    even = min(most, budget // (unit.pages + unit.sliding_pages or 1))
    if limits.pages is not None:
        pages = -(-limits.pages * limits.page_size // size)
        return Sizes(pages, pages, states)
    if even < 1:
        raise MemoryError("No page of the cache fits into the device's free memory.")
    window, step = (layout.window or 0) // size + 2, limits.step_tokens // size
    sliding = min(even, running * window + 2 * step, max(window + step, even if even == most else even * 3 // 4))
    return Sizes(min(most, (budget - sliding * unit.sliding_pages) // (unit.pages or 1)), sliding, states)


def warm_up(setup: Equipment) -> None:
    """Capture every graph, the largest first so that the others fit into its memory. All pages stay as they are."""
    if not isinstance(engine := setup.runner, Engine) or engine.graphs is None:
        return
    if engine.executor.attends_on_kernels:
        for tokens in sorted(
            {bucket(max(n, LEAST_CHUNKED)) for n in range(1, setup.builder.step_tokens + 1)}, reverse=True
        ):
            engine.run(Step([Run((0, 0), 0, (SPARE_PAGE,), BASE, outputs=0)]), least_tokens=tokens)
        for rows in (8, 4, 2, 1) if setup.guessing else ():
            for size in (size for size in (16, 8, 4) if size <= min(most_nodes(rows), 1 + MOST_GUESSES)):
                tree = Run((0,) * size, 0, (SPARE_PAGE,), BASE, outputs=size, prompt=0)
                engine.run(Step([tree] * rows, grow=lambda step: None))
    if engine.cache.has_states:
        engine.copy(Copies([], [], [(SPARE_PAGE, SPARE_PAGE)]))
    for tokens in sorted({bucket(n) for n in range(1, setup.builder.most_running + 1)}, reverse=True):
        engine.run(Step([Run((0,), 0, (SPARE_PAGE,), BASE, prompt=0)]), least_tokens=tokens)


def model_context(model: Any) -> int:
    """A rotary embedding that scales with the length reaches past `max_position_embeddings`."""
    config = model.config.get_text_config()
    rotary = getattr(config, "rope_parameters", None) or {}
    factor = rotary.get("factor", 1) if rotary.get("rope_type") == "dynamic" else 1
    limit = getattr(config, "max_position_embeddings", None)
    return int(limit * factor) if limit and limit > 0 else DEFAULT_CONTEXT


def _free_bytes(state: State) -> int:
    state.kept.release()
    if (device := state.model.device).type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
