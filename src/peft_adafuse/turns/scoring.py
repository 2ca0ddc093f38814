"""How much a message resembles each expert's examples: a cosine, in the space where texts of one kind vary least.

The constants here and in `deciding` were tuned together, as docs/quality.md describes.
"""

from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from ..routing.turn_fit import ANSWER, LATER, OPENING, TurnFit

SHRINKAGE = 0.5
"""The share of the features' correlations that is put down to chance."""
PULL, HALF_PULL = 0.6, 30
"""Cosines are taken from the centre of general text. Many experts' examples share a style, which says nothing of a
text, so they move that centre up to this share of the way to their own: `HALF_PULL` experts half as far."""
REQUEST = 0.25
"""Every score loses this share of the text's likeness to requests in general."""
DOCUMENT = 0.8
"""A part of a message loses this share of how much more it resembles a document than another part does."""
ASIDE = 0.1
"""What likeness to a chat's later questions loses as a sign that the subject has changed."""
PASTED, PARTIAL = 0.5, 0.1
"""A document without a request counts as this share of a follow-up, and a follow-up in a longer message loses this."""


class Evidence(NamedTuple):
    """What one message says. Each array has a value for each expert, and last for the base.

    Attributes:
        opens: By how much it clears the expert's bar as the start of a subject; `continues`, as any question on it.
        answers: Its likeness to the expert's answers.
        follows: Its likeness to follow-ups.
    """

    opens: numpy.ndarray
    continues: numpy.ndarray
    answers: numpy.ndarray
    follows: float


class _Likeness(NamedTuple):
    """For each of some texts: to each expert's messages `[texts, experts + 1, 3]`, and to the closest other kinds."""

    experts: numpy.ndarray
    request: numpy.ndarray
    follow_up: numpy.ndarray
    document: numpy.ndarray


class Scorer:
    """The matrices that follow from a fit, on one device."""

    def __init__(self, fit: TurnFit, device: torch.device) -> None:
        self.device, known = device, fit.counts[:, OPENING] > 0
        self._bars = torch.where(known, fit.bars, torch.inf).numpy()
        means = torch.where(fit.counts[..., None] > 0, fit.means, fit.means[:, OPENING, None])
        others = fit.requests, fit.follow_ups, fit.documents
        self._sizes = numpy.cumsum([3 * len(means), *map(len, others[:-1])])
        openings = means[known, OPENING]
        centre = torch.cat(others).mean(0)
        centre = centre + PULL * (openings - centre).sum(0) / (len(openings) + HALF_PULL)
        with torch.autocast("cpu", enabled=False):
            whitening = _whitening(fit.scatter, fit.texts)
            directions = functional.normalize((torch.cat([means.flatten(0, 1), *others]) - centre) @ whitening, dim=-1)
        self._centre, self._whitening, self._directions = (one.to(device) for one in (centre, whitening, directions))

    def scores(self, features: Tensor) -> numpy.ndarray:
        """`[texts, experts + 1]`: what the bars are compared with, for whole texts that start a chat."""
        found = self._likeness(features)
        scores = found.experts[..., OPENING] - REQUEST * found.request.clip(0)[:, None]
        return numpy.where(numpy.isinf(self._bars), -1, scores)

    def evidence(self, messages: list[Tensor]) -> list[Evidence]:
        """From the features of each message's parts."""
        ends = numpy.cumsum([len(parts) for parts in messages])[:-1]
        columns = (numpy.split(column, ends) for column in self._likeness(torch.cat(messages)))
        return [self._weigh(_Likeness(*own)) for own in zip(*columns, strict=True)]

    def _likeness(self, features: Tensor) -> _Likeness:
        with torch.autocast(self.device.type, enabled=False):
            whitened = (features.to(self.device) - self._centre) @ self._whitening
            cosines = _on_host(functional.normalize(whitened, dim=-1) @ self._directions.T)
        experts, *others = numpy.split(numpy.nan_to_num(cosines, nan=-1), self._sizes, axis=1)
        return _Likeness(experts.reshape(len(cosines), -1, 3), *(kinds.max(1) for kinds in others))

    def _weigh(self, parts: _Likeness) -> Evidence:
        """Each expert gets the part that suits it best. The base always reaches 0."""
        general = REQUEST * parts.request.clip(0)
        handicap = general + DOCUMENT * (parts.document - parts.document.min())
        margins = (parts.experts - handicap[:, None, None]).max(0) - self._bars[:, None]
        margins[-1] = margins[-1].clip(0)
        follows = numpy.maximum(parts.follow_up, PASTED * parts.document) - general
        follows[1:] -= PARTIAL
        opening, later = margins[:, OPENING], margins[:, LATER]
        answers = numpy.where(numpy.isinf(self._bars), -1, parts.experts[0, :, ANSWER])
        return Evidence(numpy.maximum(opening, later - ASIDE), numpy.maximum(opening, later), answers, follows.max())


def _on_host(values: Tensor) -> numpy.ndarray:
    """Through pinned memory: while a plain copy waits, it can hold up the launches of other threads."""
    if not values.is_cuda:
        return values.cpu().numpy()
    copy = values.to("cpu", non_blocking=True)
    torch.cuda.current_stream(values.device).record_event().synchronize()
    return copy.numpy()


def _whitening(scatter: Tensor, texts: int) -> Tensor:
    """`W`, such that `x @ W` has the identity for its covariance."""
    variance = scatter.diagonal() / texts
    spread = (variance + 1e-3 * variance.mean() + 1e-12).sqrt()
    correlation = (1 - SHRINKAGE) * scatter / (texts * spread * spread[:, None])
    correlation.diagonal().add_(SHRINKAGE)
    upper = torch.linalg.cholesky(correlation, upper=True)
    return torch.linalg.solve_triangular(upper, torch.ones_like(spread).diag(), upper=True) / spread[:, None]
