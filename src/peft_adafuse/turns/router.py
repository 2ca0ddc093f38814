"""Picks an expert, or none, for each of some chats."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy
import torch
from torch.nn import functional

from ..routing.turn_fit import OPENING, TurnFit
from .deciding import follow
from .finding import WINDOW, Finder, MessageIds, Turns
from .reading import read, sample
from .scoring import Evidence, Scorer
from .trunk import Trunk

REMEMBERED_MESSAGES, REMEMBERED_SCORES = 1 << 15, 1 << 21
"""Limits on the messages whose evidence is kept: in all, and times the number of experts."""
CLOSE, CLOSE_IF_WRITTEN = 0.05, 0.1
"""A second expert that covers the question too, and is less than this behind, shares the request. A wrong expert alone
costs far more than half of the right one does."""
SAME_BASE = 0.8
"""The least cosine between two copies' states. Quantizing a base leaves far more, and another model has about 0."""

NamedMix = dict[str, float]
"""A value of `experts=`, heaviest expert first. It is empty for the bare base."""


class Question(NamedTuple):
    """A chat to decide on.

    Attributes:
        among: The names that may be chosen; all by default.
        salt: Chats share what was read only if they have the same, so that timing tells nothing of another's.
    """

    chat: Turns
    among: Collection[str] | None = None
    salt: str | None = None


class _Prepared:
    """What is worked out from a fit once, and the evidence of the latest messages, by their digests."""

    def __init__(self, fit: TurnFit, device: torch.device) -> None:
        self.scorer, self.lock = Scorer(fit, device), threading.Lock()
        self.known: OrderedDict[bytes, Evidence] = OrderedDict()


_prepared: "weakref.WeakKeyDictionary[TurnFit, _Prepared]" = weakref.WeakKeyDictionary()


class TurnRouter:
    """A fit on a base model. It is cheap to make, and any thread may use it.

    Args:
        replays: Whether it serves requests, which are worth CUDA graphs.
        mixes: Whether two experts may share a close case.
        alone: Whether each message is read and scored by itself, so that no choice depends on other chats.
    """

    def __init__(
        self, trunk: Trunk, fit: TurnFit, replays: bool = True, mixes: bool = False, alone: bool = False
    ) -> None:
        self._alone = alone
        self.trunk, self.fit, self._replays, self._mixes = trunk, fit, replays, mixes
        self.finder = Finder(fit.marks, fit.token_kinds.numpy())

    def check_base(self) -> None:
        own, expected = sample(self.trunk), self.fit.sample
        if own.shape != expected.shape or not functional.cosine_similarity(own, expected).mean() > SAME_BASE:
            raise ValueError(f"The turn router was fitted on another base model ({self.fit.base}). Fit it on this one.")

    def warm_up(self) -> None:
        """Do now what the first requests would wait for."""
        self.trunk.warm_up(len(self.fit.marks.head) + WINDOW)
        self._prepare()

    def choose(self, questions: Sequence[Question]) -> list[NamedMix]:
        """The answer to a chat's last question, which is still being written, isn't read."""
        keys = [
            ([_key(turn.question, own) for turn in chat], [_key(turn.answer, own) for turn in chat[:-1]])
            for chat, own in ((chat, (salt, self._alone)) for chat, _, salt in questions)
        ]
        messages: dict[bytes, MessageIds] = {}
        for (chat, _, _), (asked, answered) in zip(questions, keys, strict=True):
            messages |= {key: turn.question for key, turn in zip(asked, chat, strict=True)}
            messages |= {key: turn.answer for key, turn in zip(answered, chat, strict=False) if len(turn.answer)}
        evidence, chosen = self._evidence(messages), []
        for question, (asked, answered) in zip(questions, keys, strict=True):
            allowed = self._allowed(question.among)
            if asked:
                fits = follow([evidence[key] for key in asked], [*map(evidence.get, answered)], allowed)
                chosen.append(self._best(numpy.flatnonzero(allowed), fits, evidence[asked[-1]]))
            else:
                chosen.append({} if allowed[-1] else {self.fit.names[allowed.argmax()]: 1.0})
        return chosen

    def _best(self, rows: numpy.ndarray, fits: numpy.ndarray, last: Evidence) -> NamedMix:
        """Weights are whole eighths, so that a chat's next turn is likely to find its prefix kept."""
        order, names = numpy.argsort(-fits, kind="stable")[:2], self.fit.names
        first, second = rows[order[[0, -1]]].tolist()
        if first == len(names):
            return {}
        if self._mixes and second not in (first, len(names)) and last.opens[second] > 0:
            close = CLOSE_IF_WRITTEN if self.fit.written[[first, second]].any() else CLOSE
            rival = max(0.0, 1 - float(fits[order[0]] - fits[order[1]]) / close)
            if share := round(8 * rival / (1 + rival)) / 8:
                return {names[first]: 1 - share, names[second]: share}
        return {names[first]: 1.0}

    def _allowed(self, among: Collection[str] | None) -> numpy.ndarray:
        allowed = self.fit.counts[:, OPENING].numpy() > 0
        if among is not None:
            allowed[:-1] &= [name in among for name in self.fit.names]
        allowed[-1] = self.fit.abstains or not allowed[:-1].any()
        return allowed

    def _prepare(self) -> _Prepared:
        if (prepared := _prepared.get(self.fit)) is None or prepared.scorer.device != self.trunk.model.device:
            prepared = _prepared[self.fit] = _Prepared(self.fit, self.trunk.model.device)
        return prepared

    def _evidence(self, messages: dict[bytes, MessageIds]) -> dict[bytes, Evidence]:
        prepared = self._prepare()
        with prepared.lock:
            found = {key: prepared.known[key] for key in messages if key in prepared.known}
        unread = [key for key in messages if key not in found]
        for new in [[key] for key in unread] if self._alone else [unread] * bool(unread):
            features = read(self.trunk, self.finder, [messages[key] for key in new], self._replays)
            if features[0].shape[1] != len(self.fit.scatter):
                self.check_base()
            found |= zip(new, prepared.scorer.evidence(features), strict=True)
        with prepared.lock:
            for key, evidence in found.items():
                prepared.known[key] = evidence
                prepared.known.move_to_end(key)
            while len(prepared.known) > min(REMEMBERED_MESSAGES, REMEMBERED_SCORES // len(self.fit.means)):
                prepared.known.popitem(last=False)
        return found


def _key(message: MessageIds, salt: object) -> bytes:
    return hashlib.blake2b(f"{salt!r}\n".encode() + message.tobytes(), digest_size=16).digest()
