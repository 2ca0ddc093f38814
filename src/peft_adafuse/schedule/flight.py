"""A step between its launch and the moment when the host has read its results."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy
import torch
from torch import Tensor

from ..engine.engine import Result
from ..sampling.sampler import Draws, Picks, Row, send
from ..sampling.settings import Logprobs, Picked
from .request import Output
from .sequence import Portion, Sequence

NO_FINITE_LOGIT = (
    "The model gave no finite logit for a token that the request allows. Its activations may have overflowed, which is "
    "likelier in fp16 than in bf16."
)

Sampler = Callable[[list[Portion], Result], Picked]


@dataclass
class Progress:
    """What the host keeps for a sequence besides its tokens.

    Attributes:
        prompt_logprobs: So far, while its prompt is being read.
        allowed: By its mask, for its next token.
    """

    draws: Draws
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    allowed: numpy.ndarray | None = None


class Flight:
    """Launches the sampling for a step's logits, and later turns what came of it into outputs.

    Args:
        answers: Of the sequences that are still wanted. It is read again in `land`.
        sampler: Picks for the whole step, in place of each request's own settings.
    """

    def __init__(
        self, parts: list[Portion], result: Result, answers: Mapping[Sequence, Progress], sampler: Sampler | None
    ) -> None:
        self._parts, self._answers = parts, answers
        self._ends = list(itertools.accumulate(part.run.outputs + len(part.guesses) for part in parts))
        self._picks: Picked | None = None
        if sampler is not None:
            self._picks = sampler(parts, result)
        elif rows := [row for part in parts for row in self._rows_of(part)]:
            self._picks = Picks(result.logits, rows)
        self.guesses = any(part.guesses for part in parts)
        self._routes = None
        if result.routes is not None and any(part.sequence.request.counts_experts for part in parts):
            self._routes = [part.to("cpu", non_blocking=part.is_cuda) for part in result.routes.joined()]
        self._done = torch.cuda.Event() if result.logits.is_cuda else None
        if self._done is not None:
            self._done.record()

    def tokens_of(self, sequences: list[Sequence]) -> Tensor:
        """The tokens that this step picked for `sequences`, on the device."""
        assert self._picks is not None
        rows = {part.sequence: end - 1 for part, end in zip(self._parts, self._ends, strict=True)}
        wanted, tokens = [rows[sequence] for sequence in sequences], self._picks.tokens
        if wanted == list(range(len(wanted))):
            return tokens[: len(wanted)]
        return tokens[send(wanted, tokens, torch.long)]

    def land(self) -> Iterator[tuple[Portion, Output]]:
        """Wait for the step, and give an output for each token that a wanted sequence picked."""
        if self._done is not None:
            self._done.synchronize()
        if (picks := self._picks) is None:
            return
        ids, weights = (None, None) if self._routes is None else (part.numpy() for part in self._routes)
        tokens = 0
        for part, end in zip(self._parts, self._ends, strict=True):
            tokens += len(part.run.tokens) + len(part.guesses)
            end -= len(part.guesses)
            if (answer := self._answers.get(part.sequence)) is None:
                continue
            request = part.sequence.request
            if first := len(part.sequence.tokens) == len(request.prompt):
                inside = (picks.at(row).logprobs for row in range(end - part.run.outputs, end - part.picks))
                answer.prompt_logprobs[part.run.start :] = filter(None, inside)
            if not part.picks:
                continue
            for index in range(1 + len(part.guesses)):
                token, logprobs, error, ends = picks.at(end - 1 + index)
                output = Output(request, token, logprobs, cached_tokens=part.sequence.reused or 0)
                output.finish = "stop" if ends else None
                if first and not index and request.prompt_logprobs:
                    output.prompt_logprobs = answer.prompt_logprobs
                if token is None:
                    output = Output(request, finish="error", error=error or FloatingPointError(NO_FINITE_LOGIT))
                elif request.counts_experts and ids is not None and weights is not None:
                    at = tokens - 1 - len(part.guesses) + index
                    places = zip(ids[at].tolist(), weights[at].tolist(), strict=True)
                    output.experts = [place for place in places if place[0] >= 0]
                yield part.for_guess(index - 1) if index else part, output
                if part.sequence not in self._answers or (token,) != part.guesses[index : index + 1]:
                    break

    def _rows_of(self, part: Portion) -> list[Row]:
        request, run, picks = part.sequence.request, part.run, part.picks
        if (answer := self._answers.get(part.sequence)) is None:
            return [Row()] * (run.outputs + len(part.guesses))
        following = request.prompt[run.start + 1 : run.start + 1 + run.outputs - picks]
        rows = [Row(logprobs=request.logprobs or 0, given=token) for token in following]
        draws = itertools.accumulate(part.guesses, Draws.after, initial=answer.draws) if picks else ()
        return [*rows, *(Row(own, answer.allowed, request.logprobs) for own in draws)]
