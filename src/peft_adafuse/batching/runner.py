"""Sets up what runs a `Batcher`'s steps: the engine with a cache of the right size, or a stand-in for it."""

from typing import Any, NamedTuple, Protocol

import psutil
import torch

from .._compat.patches import FAST_DECODING
from ..engine.cache import PAGE_MULTIPLE, token_bytes
from ..engine.engine import LEAST_CHUNKED, Engine, Result, bucket
from ..engine.graphs import lasting_tensors
from ..engine.inspection import Inspection
from ..engine.plan import Path, Plan
from ..engine.step import SPARE_PAGE, Run, Step
from ..routing.choice import BASE
from ..tuner.report import DecodeReport
from ..tuner.state import State
from .pages import Pages
from .request import Limits
from .unpaged import UnpagedRunner

MEMORY_SHARES = {"cuda": 0.8, "other": 0.1}
DEFAULT_CONTEXT = 4096
"""For models whose configuration sets no limit."""
MOST_UNPAGED = 8
"""Requests that run at once without pages. Each has a cache of its own, and they gain nothing from each other."""


class Runner(Protocol):
    """An `Engine`, or an `UnpagedRunner`."""

    def run(self, step: Step) -> Result: ...

    def report(self, reasons: list[str]) -> DecodeReport: ...


class Setup(NamedTuple):
    """A runner and its limits.

    Attributes:
        capacity: The most tokens of one request.
        reasons: Why there is no faster runner.
    """

    runner: Runner
    pages: Pages
    capacity: int
    step_tokens: int
    running: int
    reasons: list[str]


def find_path(state: State, inspection: Inspection) -> tuple[Plan, Path] | str:
    """How the engine can serve the model in a batch, or why it can't."""
    if objection := inspection.objection or FAST_DECODING.problem:
        return objection
    plan = Plan(state, inspection)
    if plan.layout is not None and plan.layout.prompt_limit is not None:
        return "its cache has a sliding window that its attention doesn't"
    return plan.reasons[-1] if (path := plan.path(rows=1)) is None else (plan, path)


def set_up(state: State, inspection: Inspection, limits: Limits, most_tokens: int | None) -> Setup:
    """`most_tokens` is what all requests together will need, if that is known."""
    context = limits.context or model_context(state.model)
    if isinstance(found := find_path(state, inspection), str):
        running = min(limits.running, MOST_UNPAGED)
        reasons = [f"{found}, so the requests of a step run one by one"]
        return Setup(UnpagedRunner(state), Pages(2 * running, context), context, running * context, running, reasons)
    plan, path = found
    assert plan.layout is not None
    size = -(-limits.page_size // PAGE_MULTIPLE) * PAGE_MULTIPLE
    if limits.pages is not None:
        count = -(-limits.pages * limits.page_size // size)
    else:
        share = limits.memory_share or MEMORY_SHARES["cuda" if plan.device.type == "cuda" else "other"]
        count = int(share * _free_bytes(state)) // (size * token_bytes(plan.layout.layers))
        count = min(count, (most_tokens or 2 * limits.running * context) // size + 2 * limits.running)
    if count < 1:
        raise MemoryError("No page of the cache fits into the device's free memory.")
    if plan.has_graphs and not limits.graphs:
        plan.reasons.append("CUDA graphs were turned off")
    with lasting_tensors():
        engine = plan.new_engine(path, plan.new_linears(path.ops), size, limits.graphs)
    engine.reserve(1 + count)
    engine.least_outputs = running = min(limits.running, limits.step_tokens)
    return Setup(engine, Pages(count, size), min(context, count * size), limits.step_tokens, running, plan.reasons)


def warm_up(setup: Setup) -> None:
    """Capture every graph, the largest first so that the others fit into its memory. All pages stay as they are."""
    if not isinstance(engine := setup.runner, Engine) or engine.graphs is None:
        return
    if engine.executor.attends_on_kernels:
        for tokens in sorted({bucket(max(n, LEAST_CHUNKED)) for n in range(1, setup.step_tokens + 1)}, reverse=True):
            engine.run(Step([Run((0,), 0, (SPARE_PAGE,), BASE, outputs=0)]), least_tokens=tokens)
    for tokens in sorted({bucket(n) for n in range(1, setup.running + 1)}, reverse=True):
        engine.run(Step([Run((0,), 0, (SPARE_PAGE,), BASE)]), least_tokens=tokens)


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
