"""Picks a token from each row of logits, on the device, by the settings and the random stream of that row's request."""

import copy
import functools
import random
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from . import exact
from .bias import Bias
from .settings import Logprobs, Pick, Sampled

SMALL_TOP_K = 256
"""Up to here a row's cut-off comes from `topk`. A nucleus over more tokens needs the whole row sorted."""
_BLOCK = 128
SMALL_BIAS = 64
"""A bias on more tokens stays on the device as a whole row. A smaller one is sent with each step's penalties."""


class Draws:
    """A request's side of sampling: its random numbers, and what its settings do to each token's logit so far."""

    def __init__(self, request: Sampled) -> None:
        self.request, self.settings = request, request.sampling
        seed = self.settings.seed
        self._random = random.Random(None if seed is None else str(seed))  # as a number, a seed would lose its sign
        self._uniforms: list[tuple[float, float]] = []  # by the place in the answer, so that guesses don't shift them
        self._place = 0
        seen = list(set(request.prompt)) if self.settings.repetition_penalty != 1 else []
        self._entries = dict(zip(seen, range(len(seen)), strict=True))
        self._table = numpy.zeros(
            (3, len(seen) + 16)
        )  # for each entry: the token, its repetition penalty, what is added
        self._table[0, : len(seen)], self._table[1] = seen, self.settings.repetition_penalty
        self._written: set[int] = set()
        bias = self.settings.logit_bias
        self.bias = Bias.of(bias) if len(bias) > SMALL_BIAS else None
        for token, added in bias.items() if self.bias is None else ():
            self._change(token, added=added)
        for token in request.end_tokens if request.min_new_tokens else ():
            self._change(token)
        self.text = None if request.processors is None else array("q", request.prompt)

    @property
    def changes(self) -> numpy.ndarray:
        table = self._table[:, : len(self._entries)]
        if self._place < self.request.min_new_tokens:
            table = table.copy()
            table[2, [self._entries[token] for token in self.request.end_tokens]] = -numpy.inf
        return table

    @property
    def uniforms(self) -> tuple[float, float]:
        """For the next token."""
        while len(self._uniforms) <= self._place:
            self._uniforms.append((self._random.random(), self._random.random()))
        return self._uniforms[self._place]

    def after(self, guess: int) -> "Draws":
        """As they will be if the next token is `guess`."""
        twin = copy.copy(self)
        twin._entries, twin._table, twin._written = dict(self._entries), self._table.copy(), set(self._written)
        twin.accept(guess)
        return twin

    def accept(self, token: int) -> None:
        settings, self._place = self.settings, self._place + 1
        if self.text is not None:
            self.text.append(token)
        if settings.repetition_penalty != 1 or settings.frequency_penalty or settings.presence_penalty:
            penalty = settings.frequency_penalty + (0 if token in self._written else settings.presence_penalty)
            self._change(token, penalised=True, added=-penalty)
            self._written.add(token)

    def _change(self, token: int, penalised: bool = False, added: float = 0.0) -> None:
        if (entry := self._entries.get(token)) is None:
            entry = self._entries[token] = len(self._entries)
            if entry == self._table.shape[1]:
                self._table = numpy.concatenate([self._table, self._table], 1)
            self._table[:, entry] = token, 1.0, 0.0
        if penalised:
            self._table[1, entry] = self.settings.repetition_penalty
        self._table[2, entry] += added


class Row(NamedTuple):
    """What is wanted of one row of logits.

    Attributes:
        draws: `None` if nobody needs a token from it.
        allowed: From the request's `TokenMask`.
        logprobs: How many of the likeliest tokens to report; `None` for no log-probabilities at all.
        given: The token to report on in place of the picked one, for a row inside a prompt.
        error: What its mask raised, in place of `allowed`.
    """

    draws: Draws | None = None
    allowed: numpy.ndarray | None = None
    logprobs: int | None = None
    given: int | None = None
    error: Exception | None = None


class Picks:
    """The outcome for every row. `tokens` is on the device at once."""

    def __init__(self, logits: Tensor, rows: Sequence[Row], repeatable: bool = False) -> None:
        """`logits` is fp32 `[rows, vocabulary]`, and is overwritten. If `repeatable`, rows don't affect each other."""
        self._repeatable = repeatable
        self._rows, self._scored = rows, [index for index, row in enumerate(rows) if row.logprobs is not None]
        scored = send(self._scored, logits, torch.long) if self._scored else None
        own = None if scored is None else self._log_softmax(logits[scored])
        wanted = [(index, row.draws) for index, row in enumerate(rows) if row.draws is not None]
        _apply_changes(logits, wanted)
        _add_biases(logits, wanted)
        self._errors = _apply_processors(logits, wanted)
        _apply_masks(logits, rows)
        best, self.tokens = logits.max(-1)
        drawing = [index for index, draws in wanted if draws.settings.temperature]
        if drawing:
            self._draw(logits, best, drawing)
        results = [self.tokens, best, *(() if own is None or scored is None else self._score(own, logits, scored))]
        self._results = [result.to("cpu", non_blocking=result.is_cuda) for result in results]

    def at(self, row: int) -> Pick:
        """The device must have caught up."""
        error = self._rows[row].error or self._errors.get(row)
        return Pick(*self._read[row]) if error is None else Pick(None, error=error)

    @functools.cached_property
    def _read(self) -> list[tuple[int | None, Logprobs | None]]:
        tokens, best, *scores = self._results
        picked = [
            token if finite else None for token, finite in zip(tokens.tolist(), best.isfinite().tolist(), strict=True)
        ]
        reports: list[Logprobs | None] = [None] * len(picked)
        for index, own, sampled, values, ids in (
            zip(self._scored, *(part.tolist() for part in scores), strict=True) if scores else ()
        ):
            top = list(zip(ids, values, strict=True))[: self._rows[index].logprobs]
            reports[index] = Logprobs(own, top, sampled)
        return list(zip(picked, reports, strict=True))

    def _draw(self, logits: Tensor, best: Tensor, drawing: list[int]) -> None:
        """Afterwards a drawing row of `logits` holds its tokens' weights, with 0 for those that were cut off."""
        vocabulary, table = logits.shape[1], []
        for draws in (self._rows[index].draws for index in drawing):
            assert draws is not None
            own = draws.settings
            top_k = min(own.top_k or vocabulary, vocabulary)
            table.append((max(own.temperature, 1e-30), own.min_p, top_k - 1, own.top_p, *draws.uniforms))
        temperature, least, last, top_p, first, second = _send_columns(numpy.array(table, "f4,f4,i8,f8,f8,f8"), logits)
        some = None if len(drawing) == len(logits) else send(drawing, logits, torch.long)
        weights, best = (logits, best) if some is None else (logits[some], best[some])
        weights.sub_(best[:, None]).div_(temperature).exp_()
        for part in (weights, least) if self._repeatable else ():
            exact.in_whole_units(part)

        cut = [(index, 1 + row[2]) for index, row in enumerate(table) if 1 + row[2] < vocabulary or row[3] < 1]
        for group in ([one for one in cut if one[1] <= SMALL_TOP_K], [one for one in cut if one[1] > SMALL_TOP_K]):
            if group:
                own_rows = slice(None) if len(group) == len(table) else send([i for i, _ in group], logits, torch.long)
                cutoff = _cutoff(weights[own_rows], max(k for _, k in group), last[own_rows], top_p[own_rows])
                least[own_rows] = least[own_rows].clamp_(min=cutoff)
        if cut or any(row[1] for row in table):
            weights.masked_fill_(weights < least, 0)
        tokens = _draw_by_weight(weights, first, second, torch.float64 if self._repeatable else None)
        if some is None:
            self.tokens = tokens
        else:
            self.tokens[some], logits[some] = tokens, weights

    def _log_softmax(self, logits: Tensor) -> Tensor:
        return exact.log_softmax(logits) if self._repeatable else logits.log_softmax(-1)

    def _score(self, own: Tensor, final: Tensor, scored: Tensor) -> list[Tensor]:
        rows = [self._rows[index] for index in self._scored]
        draws = [row.draws is not None and row.draws.settings.temperature > 0 for row in rows]
        given, drew = send([[-1 if row.given is None else row.given for row in rows], draws], own, torch.long)
        tokens = torch.where(given < 0, self.tokens[scored], given)[:, None]
        final = final[scored]
        final = self._log_softmax(torch.where(drew[:, None] > 0, final.log(), final))
        top = (exact.topk if self._repeatable else torch.topk)(
            own, min(own.shape[1], max(row.logprobs or 0 for row in rows))
        )
        return [own.gather(1, tokens)[:, 0], final.gather(1, tokens)[:, 0], *top]


def _apply_changes(logits: Tensor, wanted: list[tuple[int, Draws]]) -> None:
    """The penalties and the small biases, on just the tokens that they concern."""
    tables = [(index, draws.changes) for index, draws in wanted]
    if not (tables := [(index, table) for index, table in tables if table.size]):
        return
    tokens, penalties, added = numpy.concatenate([table for _, table in tables], 1)
    offsets = numpy.repeat([index * logits.shape[1] for index, _ in tables], [table.shape[1] for _, table in tables])
    fields = numpy.dtype("i8,f4,f4,f4", align=True)
    changes = numpy.rec.fromarrays([tokens + offsets, penalties, 1 / penalties, added], fields)
    where, penalty, inverse, bias = _send_columns(changes, logits)
    values = logits.take(where)
    changed = bias.addcmul(values, torch.where(values < 0, penalty, inverse))
    logits.view(-1).index_copy_(0, where[:, 0], changed[:, 0])


def _add_biases(logits: Tensor, wanted: list[tuple[int, Draws]]) -> None:
    """The large ones, each to all of its rows at once."""
    found: dict[int, tuple[Bias, list[int]]] = {}
    for index, draws in wanted:
        if draws.bias is not None:
            found.setdefault(id(draws.bias), (draws.bias, []))[1].append(index)
    for bias, rows in found.values():
        if bias.on_device is None:
            bias.on_device = send(bias.spread_over(logits.shape[1]), logits, logits.dtype)
        logits.index_add_(0, send(rows, logits, torch.long), bias.on_device.expand(len(rows), -1))


def _apply_processors(logits: Tensor, wanted: list[tuple[int, Draws]]) -> dict[int, Exception]:
    errors = {}
    for index, draws in wanted:
        if (processors := draws.request.processors) is not None:
            try:
                logits[index] = processors(send(draws.text, logits, torch.long)[None], logits[index : index + 1])[0]
            except Exception as error:
                logits[index], errors[index] = torch.nan, error
    return errors


def _apply_masks(logits: Tensor, rows: Sequence[Row]) -> None:
    if not (masks := {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}):
        return
    words = numpy.full((len(rows), -(-logits.shape[1] // 32)), -1, numpy.int32)
    for index, allowed in masks.items():
        words[index, : len(allowed)], words[index, len(allowed) :] = allowed[: words.shape[1]], 0
    bits = send(words.view(numpy.uint8), logits, torch.uint8)[..., None] & send(
        1 << numpy.arange(8), logits, torch.uint8
    )
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _cutoff(weights: Tensor, most: int, last: Tensor, top_p: Tensor) -> Tensor:
    """The least weight among each row's `1 + last` likeliest tokens, or in their nucleus. Ties with it are kept."""
    values = _largest(weights, most)
    sums = values.cumsum(-1, dtype=torch.float64)
    return values.gather(1, torch.searchsorted(sums, sums.gather(1, last) * top_p).minimum(last))


def _largest(weights: Tensor, count: int) -> Tensor:
    """In falling order. They lie in the `count` blocks with the largest maxima, and `topk` is slow on a whole row."""
    if count >= weights.shape[1]:
        return weights.sort(descending=True).values
    if 4 * count * _BLOCK <= weights.shape[1]:
        blocks = _in_blocks(weights)
        best = blocks.amax(-1).topk(count, sorted=False).indices
        weights = blocks.gather(1, best[..., None].expand(-1, -1, _BLOCK)).flatten(1)
    return weights.topk(count).values


def _in_blocks(weights: Tensor) -> Tensor:
    missing = -weights.shape[1] % _BLOCK
    return (functional.pad(weights, (0, missing)) if missing else weights).unflatten(1, (-1, _BLOCK))


def _draw_by_weight(weights: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Draws a block of tokens, and then a token of that block. Running sums over a whole row would take far longer."""

    def draw(weights: Tensor, uniform: Tensor) -> Tensor:
        sums = weights.cumsum(-1, dtype=torch.float64)
        return torch.searchsorted(sums, sums[:, -1:] * uniform, right=True)

    vocabulary, blocks = weights.shape[1], _in_blocks(weights)
    block = draw(blocks.sum(-1, dtype=dtype), first).clamp_(max=blocks.shape[1] - 1)
    inside = draw(blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0], second)
    return inside.add_(block, alpha=_BLOCK).clamp_(max=vocabulary - 1)[:, 0]  # a row of NaN still gives a valid token


def _send_columns(records: numpy.ndarray, like: Tensor) -> list[Tensor]:
    """Each field as `[records, 1]`, in one copy. A lone row's time goes by the number of copies and kernels."""
    data, columns = send(records.view(numpy.uint8).reshape(len(records), -1), like, torch.uint8), []
    for dtype, start, *_ in (records.dtype.fields or {}).values():
        columns.append(data[:, start : start + dtype.itemsize].view(getattr(torch, dtype.name)))
    return columns


def send(values: object, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy to the device without waiting for the work that is queued there, or for PyTorch's threads on the host."""
    data = numpy.asarray(values)
    host = torch.empty(data.shape, dtype=dtype, device="cpu", pin_memory=like.is_cuda)
    host.numpy()[...] = data
    return host.to(like.device, non_blocking=like.is_cuda)
