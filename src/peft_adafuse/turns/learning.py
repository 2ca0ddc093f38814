"""Fits the turn router in closed form: the mean of each kind of message, one covariance for all, and a bar."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy
import torch
from torch import Tensor

from ..routing.turn_fit import ANSWER, LATER, OPENING, Marks, TurnFit
from .background import background
from .finding import NOTHING, Finder, MessageIds, Turns
from .reading import read, sample
from .scoring import Scorer
from .tokens import find_marks, token_kinds
from .trunk import Trunk

MOST_MESSAGES = {OPENING: 512, LATER: 512, ANSWER: 192}
"""Of an expert. A mean gains nothing from more."""
FOLDS = 3
REFUSED = 0.01, 0.05
"""The bar refuses two thirds as many of the experts' own requests as go to a wrong expert anyway, within these."""
CAUGHT, HEADROOM = (0.9, 0.95), 0.04
"""It catches at least the first share of general requests, and is at most so much above what the second needs, or 0."""
TIGHTNESS, TIGHTEST = 0.2, 0.4
"""An expert's own bar is higher by this share of its requests' typical score, up to that score. Otherwise an expert
with varied requests would lose many to those with uniform ones."""
WRITTEN_BAR = -0.08
"""For an expert that wrote its own examples. Real requests resemble those far less than each other."""


class Samples(NamedTuple):
    """The features `[messages, features]` of an expert's examples, with each one's kind and its example's number."""

    features: Tensor
    kinds: Tensor
    numbers: Tensor
    written: bool = False

    def where(self, rows: Tensor) -> Self:
        """Of these messages; or of all, if that leaves no chat's start."""
        if not rows[self.kinds == OPENING].any():
            return self
        return type(self)(self.features[rows], self.kinds[rows], self.numbers[rows], self.written)


class Teacher:
    """Reads examples on one base, and makes fits of them.

    Args:
        known: A fit to go on from. It keeps its marks, so the `tokenizer` must be the same.
    """

    def __init__(self, trunk: Trunk, tokenizer: Any, known: TurnFit | None = None) -> None:
        self._trunk, self._known = trunk, known
        size = trunk.model.config.get_text_config().vocab_size
        if known is not None:
            marks, self._kinds = known.marks, known.token_kinds
        elif tokenizer is not None:
            marks = find_marks(tokenizer, kinds := token_kinds(tokenizer, size))
            self._kinds = kinds
        else:
            marks, self._kinds = Marks(), torch.zeros(size, dtype=torch.uint8, device="cpu")
        self.finder = Finder(marks, self._kinds.numpy())
        self._tokenizer = tokenizer if self._kinds.any() else None

    def samples(self, name: str | None, chats: Sequence[tuple[int, Turns]], written: bool = False) -> Samples:
        """From chats, each with the number of its example."""
        found: dict[int, list[tuple[MessageIds, int, int]]] = {kind: [] for kind in MOST_MESSAGES}
        for number, chat in chats:
            for place, turn in enumerate(chat):
                for kind, message in ((LATER if place else OPENING, turn.question), (ANSWER, turn.answer)):
                    found[kind] += [(message, kind, number)] * bool(len(message))
        rows = [row for kind, own in found.items() for row in own[:: -(-len(own) // MOST_MESSAGES[kind]) or 1]]
        if not rows:
            raise ValueError(f"The examples of {name!r} hold no text from a user.")
        messages, kinds, numbers = zip(*rows, strict=True)
        if not (features := self._read(messages)).isfinite().all():
            raise ValueError(f"The base's first blocks give NaN or infinite values on the examples of {name!r}.")
        return Samples(features, torch.tensor(kinds, device="cpu"), torch.tensor(numbers, device="cpu"), written)

    def fit(self, names: Sequence[str], taught: Mapping[str | None, Samples], abstains: bool) -> TurnFit:
        """A fit for `names`. Those that aren't `taught` stay as they are known, or can't be chosen."""
        start = replace((self._known or self._blank).of_experts(names), abstains=abstains)
        fit, held_out = _taught(start, taught), _held_out(start, taught)
        rises = start.bars - torch.where(start.written, WRITTEN_BAR, start.bar)
        for name, scores in held_out.items():
            typical = scores[:, _row(fit, name)].mean() if len(scores) else TIGHTEST / 2
            rises[_row(fit, name)] = TIGHTNESS * min(float(typical), TIGHTEST)
        real = {name: scores - rises.numpy() for name, scores in held_out.items() if not taught[name].written}
        bar = fit.bar if self._known else _own_bar(fit, real)
        if self._known is None or self._tokenizer is not None or not self._kinds.any():
            general = Scorer(fit, torch.device("cpu")).scores(self._general_requests) - rises.numpy()
            general = general[:, :-1][:, (fit.counts[:-1, OPENING] > 0).numpy() & ~fit.written[:-1].numpy()]
            least, most = numpy.quantile(general.max(1), CAUGHT) if general.size else (0, 0)
            bar = float(numpy.clip(bar, least, max(most, 0) + HEADROOM))
        return replace(fit, bars=rises + torch.where(fit.written, WRITTEN_BAR, bar), bar=bar)

    def _read(self, messages: Sequence[MessageIds]) -> Tensor:
        return torch.stack([parts[0] for parts in read(self._trunk, self.finder, messages)]).cpu()

    @functools.cached_property
    def _background(self) -> dict[str, list[Tensor]]:
        """The features of each kind of general text. Without a tokenizer, random tokens stand in for it."""
        random = numpy.random.default_rng(0)

        def message(text: str) -> MessageIds:
            ids = NOTHING if self._tokenizer is None else self.finder.encode(text, self._tokenizer)
            return ids if len(ids) else random.integers(len(self._kinds), size=len(text.split()))

        return {group: [self._read([*map(message, own)]) for own in kinds] for group, kinds in background().items()}

    @property
    def _general_requests(self) -> Tensor:
        """Those that the covariance has never seen, which makes them a fair test of a bar."""
        return torch.cat([features[1::2] for features in self._background["requests"]])

    @functools.cached_property
    def _blank(self) -> TurnFit:
        means: dict[str, Any] = {
            group: torch.stack([x.mean(0) for x in kinds]) for group, kinds in self._background.items()
        }
        rest = torch.cat([(x - x.mean(0))[::2] for kinds in self._background.values() for x in kinds])
        zeros, model = rest.new_zeros(1, 3, rest.shape[1]), self._trunk.model
        facts = (), True, model.name_or_path or None, sample(self._trunk), self.finder.marks, self._kinds
        rows = zeros, zeros[..., 0], zeros[:, 0, 0], zeros[:, 0, 0].bool()
        return TurnFit(*facts, *rows, **means, scatter=_scatter(rest), texts=len(rest), bar=0)


def _row(fit: TurnFit, name: str | None) -> int:
    return len(fit.names) if name is None else fit.names.index(name)


def _scatter(rest: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return rest.T @ rest


def _taught(fit: TurnFit, taught: Mapping[str | None, Samples]) -> TurnFit:
    means, counts, rest = fit.means.clone(), fit.counts.clone(), [fit.scatter[:0]]
    written = fit.written.clone()
    for name, own in taught.items():
        written[_row(fit, name)] = own.written
        for kind in MOST_MESSAGES:
            x, row = own.features[own.kinds == kind], _row(fit, name)
            means[row, kind], counts[row, kind] = x.sum(0) / max(len(x), 1), len(x)
            rest.append(x - means[row, kind])
    scatter = fit.scatter + _scatter(joined := torch.cat(rest))
    return replace(fit, means=means, counts=counts, written=written, scatter=scatter, texts=fit.texts + len(joined))


def _held_out(start: TurnFit, taught: Mapping[str | None, Samples]) -> dict[str | None, numpy.ndarray]:
    """`[examples, experts + 1]` for each: the scores of its chats' starts, each under a fit that lacks it."""
    found = {name: [numpy.zeros((0, len(start.bars)))] for name in taught}
    for fold in range(FOLDS):
        kept = {name: own.where(own.numbers % FOLDS != fold) for name, own in taught.items()}
        scorer = Scorer(_taught(start, kept), torch.device("cpu"))
        for name, own in taught.items():
            if (held := (own.kinds == OPENING) & (own.numbers % FOLDS == fold)).any() and kept[name] is not own:
                found[name].append(scorer.scores(own.features[held]))
    return {name: numpy.concatenate(scores) for name, scores in found.items()}


def _own_bar(fit: TurnFit, held_out: Mapping[str | None, numpy.ndarray]) -> float:
    """The bar that the experts' own requests ask for. Without any, it is as low as can be."""
    rows = [(row, _row(fit, name)) for name, scores in held_out.items() if name is not None for row in scores]
    if not rows:
        return -1.0
    wrong = numpy.mean([row.argmax() != own for row, own in rows])
    return float(numpy.quantile([row[own] for row, own in rows], numpy.clip(wrong * 2 / 3, *REFUSED)))
