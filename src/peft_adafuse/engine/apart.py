"""Runs a step's sequences each in steps of its own, where only that makes their bits repeat."""

from collections.abc import Iterator

import torch

from ..routing.route import widen
from .engine import Engine, Result
from .routes import Routes
from .step import Run, Step

CHUNK_TOKENS = 2048
"""A lone prompt is read in chunks of this size, whatever the settings."""


def run_apart(engine: Engine, step: Step) -> Result:
    logits, places = [], []
    for index, run in enumerate(step.runs):
        for chunk in _chunks(run):
            result = engine.run(Step([chunk], None if step.leading is None else step.leading[index : index + 1]))
            assert result.routes is not None
            logits.append(result.logits.clone())
            places.append([part[: len(chunk.tokens)] for part in result.routes.joined()])
    width = max(ids.shape[1] for ids, _ in places)
    ids, weights = map(torch.cat, zip(*(widen(ids, weights, width) for ids, weights in places), strict=True))
    return Result(torch.cat(logits), Routes.known(ids, weights))


def _chunks(run: Run) -> Iterator[Run]:
    for first in range(0, len(run.tokens), CHUNK_TOKENS):
        own = slice(first, first + CHUNK_TOKENS)
        yield run._replace(
            tokens=run.tokens[own],
            start=run.start + first,
            outputs=run.outputs * (own.stop >= len(run.tokens)),
            positions=run.positions and run.positions[own],
            route=run.route and (run.route[0][own], run.route[1][own]),
        )
