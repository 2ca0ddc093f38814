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
from ..sampling.trees import Forest, Tree
from .request import Output, TokenMask
from .sequence import Portion, Sequence

NO_FINITE_LOGIT = (
    "The model gave no finite logit for a token that the request allows. Its activations may have overflowed, which is "
    "likelier in fp16 than in bf16."
)

Sampler = Callable[[list[Portion], Result, Tree | None], Picked]


@dataclass
class Progress:
    """What the host keeps for a sequence besides its tokens.

    Attributes:
        prompt_logprobs: So far, while its prompt is being read.
        allowed: By its mask, for its next token.
        routes: So far, if its request keeps them.
    """

    draws: Draws
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    allowed: numpy.ndarray | None = None
    routes: dict[int, list[int]] = field(default_factory=dict)


class Flight:
    """Launches the sampling for a step's logits, and later turns what came of it into outputs.

    Args:
        answers: Of the sequences that are still wanted. It is read again in `land`.
        sampler: Picks for the whole step, in place of each request's own settings.
        forest: If the step's runs are trees.
    """

    def __init__(
        self,
        parts: list[Portion],
        result: Result,
        answers: Mapping[Sequence, Progress],
        sampler: Sampler | None,
        forest: Forest | None = None,
        repeatable: bool = False,
    ) -> None:
        self._parts, self._answers = parts, answers
        self._ends = list(itertools.accumulate(part.run.outputs for part in parts))
        self._picks: Picked | None = None
        if forest is not None:
            forest.note(result.logits)
        self._trees: list[Tree] | list[None] = [None] * len(parts) if forest is None else forest.trees
        if sampler is not None:
            self._picks = sampler(parts, result, self._trees[0])
        elif rows := [row for pair in zip(parts, self._trees, strict=True) for row in self._rows_of(*pair)]:
            self._picks = Picks(result.logits, rows, repeatable)
        self._routes, requests = None, (part.sequence.request for part in parts)
        if result.routes is not None and any(one.counts_experts or one.keeps_routes for one in requests):
            self._routes = [part.to("cpu", non_blocking=part.is_cuda) for part in result.routes.joined()]
        waits = result.logits.is_cuda and (sampler is None or self._routes is not None)  # a sampler waits by itself
        self._done = torch.cuda.Event() if waits else None
        if self._done is not None:
            self._done.record()
        if forest is not None and self._picks is not None:
            forest.settle(self._picks.tokens)

    def tokens_of(self, sequences: list[Sequence]) -> Tensor:
        """The tokens that this step picked for `sequences`, on the device."""
        assert self._picks is not None
        rows = {part.sequence: end - 1 for part, end in zip(self._parts, self._ends, strict=True)}
        wanted, tokens = [rows[sequence] for sequence in sequences], self._picks.tokens
        if wanted == list(range(len(wanted))):
            return tokens[: len(wanted)]
        return tokens[send(wanted, tokens, torch.long)]

    def land(self) -> Iterator[tuple[Portion, Output, bool]]:
        """Wait for the step, and give an output for each token that a wanted sequence picked.

        With each comes whether it follows a guess that proved right.
        """
        if self._done is not None:
            self._done.synchronize()
        routes, tokens = [part.numpy() for part in self._routes or ()], 0
        for part, tree, end in zip(self._parts, self._trees, self._ends, strict=True):
            sequence, run, tokens = part.sequence, part.run, tokens + len(part.run.tokens)
            if (answer := self._answers.get(sequence)) is None:
                continue
            request, picks = sequence.request, self._picks
            if request.keeps_routes and routes and tree is None:
                answer.routes.update(enumerate(routes[0][tokens - len(run.tokens) : tokens].tolist(), run.start))
            if picks is None:
                continue
            if first := len(sequence.tokens) == len(request.prompt):
                inside = (picks.at(row).logprobs for row in range(end - run.outputs, end - part.picks))
                answer.prompt_logprobs[run.start :] = filter(None, inside)
            node, back = 0 if part.picks else None, part.tree or 1
            while node is not None and sequence in self._answers:
                token, logprobs, error, ends = picks.at(end - back + node)
                if token is None:
                    yield (
                        part,
                        Output(request, finish="error", error=error or FloatingPointError(NO_FINITE_LOGIT)),
                        False,
                    )
                    break
                output = Output(request, token, logprobs, cached_tokens=sequence.reused or 0)
                output.finish = "stop" if ends else None
                if first and request.prompt_logprobs:
                    output.prompt_logprobs = answer.prompt_logprobs
                if routes:
                    ids, weights = (part[tokens - back + node].tolist() for part in routes)
                    if request.counts_experts:
                        output.experts = [place for place in zip(ids, weights, strict=True) if place[0] >= 0]
                    if request.keeps_routes:
                        answer.routes[len(sequence.tokens) - 1], output.routes = ids, answer.routes
                if tree is not None and not node and sequence.guesser is not None:
                    sequence.guesser.score(token in tree.first_guesses)
                yield part, output, node > 0
                node = None if tree is None else tree.children.get((node, token))

    def _rows_of(self, part: Portion, tree: Tree | None) -> list[Row]:
        request, run, picks = part.sequence.request, part.run, part.picks
        if (answer := self._answers.get(part.sequence)) is None:
            return [Row()] * run.outputs
        own = Row(answer.draws, answer.allowed, request.logprobs)
        if tree is not None:
            return _rows_of_tree(own, request.mask, tree, part.tree)
        following = request.prompt[run.start + 1 : run.start + 1 + run.outputs - picks]
        return [*(Row(logprobs=request.logprobs or 0, given=token) for token in following), *[own] * picks]


def _rows_of_tree(root: Row, mask: TokenMask | None, tree: Tree, size: int) -> list[Row]:
    """Each node's row is as it would be had its guesses been picked. One that can't be reached needs no pick."""
    rows, masks = [root, *[Row()] * (size - 1)], {0: mask}
    for (parent, token), node in tree.children.items():
        if (before := rows[parent]).draws is None or not _allows(before.allowed, token):
            continue
        rows[node] = before._replace(draws=before.draws.after(token))
        if (own := masks.get(parent)) is not None:
            try:
                masks[node] = own = own.fork()
                own.accept(token)
                rows[node] = rows[node]._replace(allowed=own.allowed())
            except Exception as error:
                rows[node] = Row(error=error)
    return rows


def _allows(words: numpy.ndarray | None, token: int) -> bool:
    return words is None or (token // 32 < len(words) and bool(int(words[token // 32]) >> token % 32 & 1))
