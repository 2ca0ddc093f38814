"""Hands the routes of a leg's steps to `record_routing`, in the rows and columns that the stock loop would."""

import torch
from torch import Tensor

from ..engine.routes import Places
from ..routing.record import RoutingRecord
from ..routing.route import widen
from ..sampling.trees import Tree
from ..schedule.sequence import Portion, Sequence
from .rows import Prompt


class Recorder:
    """It is told only of the steps that were needed.

    Args:
        leaders: For each row, the sequence that reads its prompt.
    """

    def __init__(self, records: tuple[RoutingRecord, ...], prompt: Prompt, leaders: dict[Sequence, Sequence]) -> None:
        self._records, self._prompt, self._leaders = records, prompt, leaders
        self._read: dict[Sequence, list[Places]] = {row: [] for row in leaders}
        self._in_prompt = True
        self._guessed: tuple[int, Places, Tree] | None = None  # with the text's length at that step

    def note(self, parts: list[Portion], places: Places, input_ids: Tensor, tree: Tree | None) -> None:
        """`input_ids` end with the step's tokens, guesses aside."""
        self.note_guesses(input_ids)
        (ids, weights), rows = places, len(input_ids)
        if self._in_prompt:
            self._note_prompts(parts, ids.cpu(), weights.cpu())
        else:
            self._add(ids[:rows, None], weights[:rows, None], input_ids[:, -1:])
        self._in_prompt, self._guessed = not parts[0].picks, tree and (input_ids.shape[1], places, tree)

    def note_guesses(self, input_ids: Tensor) -> None:
        """Those of the last step that have proved right."""
        if self._guessed is not None and (count := input_ids.shape[1] - self._guessed[0] - 1) > 0:
            tokens, path = input_ids[:, -count - 1 : -1], [0]
            for token in tokens[0].tolist():
                path.append(self._guessed[2].children[path[-1], token])
            self._add(self._guessed[1][0][None, path[1:]], self._guessed[1][1][None, path[1:]], tokens)

    def _note_prompts(self, parts: list[Portion], ids: Tensor, weights: Tensor) -> None:
        if ends := parts[0].picks:
            self._read = {row: list(self._read[leader]) for row, leader in self._leaders.items()}
        start = 0
        for part in parts:
            own = slice(start, start := start + len(part.run.tokens))
            self._read[part.sequence].append((ids[own], weights[own]))
        if ends:
            new, pieces = torch.from_numpy(self._prompt.new), [one for own in self._read.values() for one in own]
            width = max(ids.shape[1] for ids, _ in pieces)
            padded = ids.new_full((*new.shape, width), -1), weights.new_zeros(*new.shape, width)
            padded[0][new], padded[1][new] = map(torch.cat, zip(*(widen(*one, width) for one in pieces), strict=True))
            self._add(*padded, torch.from_numpy(self._prompt.tokens).masked_fill(~new, -1))

    def _add(self, ids: Tensor, weights: Tensor, tokens: Tensor) -> None:
        for record in self._records:
            record._add(ids, weights, tokens)
