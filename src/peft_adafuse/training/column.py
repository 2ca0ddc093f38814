"""A data set's `experts` column, on its way through a trainer's data loader to the model."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..config import AdaFuseConfig
from ..routing.choice import FUSION, Choice, Mix
from ..tuner.state import optional_state

COLUMN = "experts"
ONE_ROW_EACH = (
    "The `experts` column needs one row of the batch for each example, and this trainer packs, pairs or generates its "
    "rows. Turn off `packing` and `padding_free`, use `Trainer` or `SFTTrainer`, or remove the column."
)


class ExpertsCollator:
    """Turns the column into weights `[rows, experts]`, because Accelerate can split only tensors.

    A row starts with NaN for the router, and with infinity for the fusion.
    """

    def __init__(self, collate: Callable[[list[Any]], Any], config: AdaFuseConfig) -> None:
        self.collate, self.config = collate, config

    def __call__(self, examples: list[Any]) -> Any:
        if not any(isinstance(example, Mapping) and COLUMN in example for example in examples):
            return self.collate(examples)
        try:
            choice = Choice.of([_without_gaps(example.get(COLUMN)) for example in examples], self.config, stacks=False)
        except (TypeError, ValueError) as error:
            error.add_note("A data set's `experts` column pins each row's route. Rename one that means something else.")
            raise
        try:
            batch = self.collate([{key: value for key, value in row.items() if key != COLUMN} for row in examples])
        except KeyError as error:
            if error.args != (COLUMN,):
                raise
            return self.collate(examples)  # the user's collator passes the column on by itself
        if not isinstance(batch, Mapping) or len(batch.get("input_ids", batch.get("inputs_embeds", ()))) != len(
            examples
        ):
            raise ValueError(ONE_ROW_EACH)
        weights = torch.zeros(len(examples), choice.num_experts)
        for row, mix in zip(weights, choice.mixes, strict=True):
            for expert, weight in [(0, math.nan)] if mix is None else [(0, math.inf)] if mix == FUSION else mix:
                row[expert] = weight
        return {**batch, COLUMN: weights}


def _without_gaps(entry: Any) -> Any:
    """Arrow gives every dict of a column the same keys, and fills the gaps with `None`."""
    if isinstance(entry, Mapping):
        return {name: weight for name, weight in entry.items() if weight is not None}
    return entry


@contextmanager
def pinned_by_column(model: nn.Module, inputs: Any) -> Iterator[Any]:
    """Yield `inputs` without the column, which meanwhile applies to every pass of this thread.

    Names that a collator of the user's own put there stay, and reach the model as `experts=`.
    """
    collated = isinstance(inputs, Mapping) and isinstance(inputs.get(COLUMN), torch.Tensor)
    if not collated or (state := optional_state(model)) is None:
        yield inputs
        return
    if isinstance(model, nn.DataParallel):
        raise ValueError("`DataParallel` can't carry the `experts` column. Start one process a GPU, with `torchrun`.")
    mixes = tuple(map(_mix_of, inputs[COLUMN].tolist()))
    with state.channel.scoped(default_choice=Choice(mixes, True, inputs[COLUMN].shape[1])):
        yield {key: value for key, value in inputs.items() if key != COLUMN}


def _mix_of(weights: list[float]) -> Mix | None:
    if not math.isfinite(weights[0]):
        return None if math.isnan(weights[0]) else FUSION
    return tuple((expert, weight) for expert, weight in enumerate(weights) if weight)


def has_column(data: Any) -> bool:
    parts = data.values() if isinstance(data, dict) else [data]
    return any(COLUMN in (getattr(part, "column_names", None) or ()) for part in parts)
