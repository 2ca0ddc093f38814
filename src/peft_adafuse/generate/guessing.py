"""Checks guessed tokens in `generate`. The loop picks each token as ever, and some logits are there already."""

import itertools
import math
from collections import deque
from typing import Any

from torch import Tensor

from ..engine.engine import Result
from ..schedule.guesser import Guesser
from .paged import PagedRows


class Guesses:
    """The guesses of a call's only row, and what the model gave for them.

    Attributes:
        kept: How many guesses were right, each of which saved a step.
    """

    def __init__(self, guesser: Guesser, config: Any) -> None:
        """`config` is the text model's."""
        self._guesser, self._vocabulary, self.kept = guesser, config.vocab_size, 0
        self._position_limit = getattr(config, "max_position_embeddings", None) or math.inf
        self._checked: deque[tuple[int, int]] = deque()  # a place in `_result`, and the guess there
        self._result: Result | None = None

    @property
    def needs_token(self) -> bool:
        """Whether the next step must wait until the host knows the last token."""
        return bool(self._checked) or self._guesser.pays

    def hear(self, token: int) -> None:
        self._guesser.hear(token)
        if self._checked and self._checked[0][1] != token:
            self._checked.clear()

    def step(self, rows: PagedRows, input_ids: Tensor) -> Tensor:
        """The logits after the last token, from an earlier step if that had guessed it."""
        if self._checked:
            assert self._result is not None
            place, _ = self._checked.popleft()
            rows.skip(self._result.routes.starting_at(place))
            self.kept += 1
            return self._result.logits[place, None]
        columns = input_ids.shape[1]
        most = min(rows.spare_room, self._position_limit - columns)
        guessed = self._guesser.guess(int(most)) if self._guesser.length == columns else []
        if not (guessed := list(itertools.takewhile(lambda token: 0 <= token < self._vocabulary, guessed))):
            return rows.step(input_ids, None)
        self._result = rows.check(input_ids, guessed)
        self._checked.extend(enumerate(guessed, 1))
        return self._result.logits[:1]
