"""Decides which tokens go into each step, and who holds pages meanwhile. It touches no tensor."""

from array import array
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..engine.step import Run
from ..routing.choice import Choice
from .pages import Pages, PrefixKey, extend_keys
from .request import Request

MOST_SCORED = 256
"""The most tokens of prompts that a step gives logits for, unless more requests than that may run."""
UNKNOWN = 0
"""Stands in a run for a token that only the device knows yet."""


@dataclass(eq=False)
class Sequence:
    """A request inside the scheduler.

    Attributes:
        origin: What besides its tokens decides its keys and values; `None` if it shares no prefix.
        release: Gives back its slots in a pool.
        tokens: The prompt, and the answer as far as the host knows it.
        pending: How many of its tokens the steps in flight are picking.
        cached: The tokens whose keys and values are in `pages`, once the steps in flight have run.
        published: Its first pages that others may share.
        reused: The tokens of its prompt that it found in shared pages.
    """

    request: Request
    choice: Choice
    origin: Hashable
    release: Callable[[], None]
    tokens: list[int] = field(init=False)
    pages: array = field(default_factory=lambda: array("i"))
    keys: list[PrefixKey] = field(default_factory=list)
    pending: int = 0
    cached: int = 0
    published: int = 0
    reused: int | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)

    @property
    def written(self) -> int:
        """The tokens of its answer, pending ones included."""
        return len(self.tokens) + self.pending - len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs and not self.written


class Part(NamedTuple):
    """A sequence's share of a step. `picks` says whether its last output gives the sequence's next token."""

    sequence: Sequence
    run: Run
    picks: bool


class Scheduler:
    """First come, first served. `running` is in order of arrival, so the oldest request always gets its pages."""

    def __init__(self, pages: Pages, step_tokens: int, most_running: int) -> None:
        self.pages, self._step_tokens, self._most_running = pages, step_tokens, min(most_running, step_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.counts: Counter[str] = Counter()

    def add(self, sequence: Sequence) -> None:
        """Its prompt and answer must fit the pages when it has them all."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """It has ended in any way. A step in flight may still write to its pages, but before their next user."""
        if sequence in self.running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.release()

    def schedule(self) -> list[Part]:
        """The next step, with at most one other in flight. Pending tokens come first, and prompts last."""
        self._make_room()
        active = [one for one in self.running if one.written < max(1, one.request.max_new_tokens)]
        active.sort(key=lambda one: (not one.pending, len(one.tokens) - one.cached > 1))
        parts: list[Part] = []
        tokens, outputs, queue = self._step_tokens, max(self._most_running, MOST_SCORED), iter(active)
        while tokens and outputs and (sequence := next(queue, None) or self._admit()):
            parts.append(part := _advance(sequence, tokens, outputs))
            tokens, outputs = tokens - len(part.run.tokens), outputs - part.run.outputs
        return parts

    def complete(self, part: Part, token: int) -> None:
        """Hear the token that `part` picked. Its logits were finite, so the pages that led to it are fit to share."""
        sequence, size = part.sequence, self.pages.size
        sequence.tokens.append(token)
        sequence.pending -= 1
        if sequence.origin is not None and part.run.pages is sequence.pages:  # or it was set aside meanwhile
            full = (part.run.start + len(part.run.tokens)) // size
            if full > sequence.published:
                extend_keys(sequence.keys, sequence.origin, sequence.tokens, size)
                for index in range(sequence.published, full):
                    self.pages.publish(sequence.pages[index], sequence.keys[index])
                sequence.published = full

    def _make_room(self) -> None:
        """For each running answer's next token. When pages run out, the newest requests are set aside."""
        for sequence in list(self.running):
            grows = len(sequence.tokens) + sequence.pending > len(sequence.pages) * self.pages.size
            if not grows or sequence.written >= sequence.request.max_new_tokens:
                continue
            while sequence in self.running and not self.pages.available:
                self._stop(newest := next(reversed(self.running)))
                self.waiting.appendleft(newest)
                self.counts["set_aside"] += 1
            if sequence in self.running:
                sequence.pages.append(self.pages.take())

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._most_running or (sequence := self.waiting[0]).pending:
            return None
        pages, shared = self.pages, []
        if sequence.origin is not None and not sequence.scores_prompt:
            extend_keys(sequence.keys, sequence.origin, sequence.tokens, pages.size)
            keys = sequence.keys[: (len(sequence.tokens) - 1) // pages.size]  # the last token must give logits
            shared = pages.find(keys)
            if len(shared) < len(keys) and self._is_being_read(len(shared), keys[len(shared)]):
                return None
        own = pages.needed_for(len(sequence.tokens)) - len(shared)
        if pages.available - pages.count_idle(shared) < own + len(self.running):  # each may soon need one more
            return None
        self.running[self.waiting.popleft()] = None
        pages.share(shared)
        sequence.pages.extend([*shared, *(pages.take() for _ in range(own))])
        sequence.published, sequence.cached = len(shared), len(shared) * pages.size
        if sequence.reused is None:
            sequence.reused = sequence.cached
            self.counts.update(prompt_tokens=len(sequence.tokens), cached_tokens=sequence.cached)
        return sequence

    def _is_being_read(self, index: int, key: PrefixKey) -> bool:
        """Whether a running request is about to publish this page, which is then worth the wait of a step or two."""
        return any(one.published <= index < len(one.keys) and one.keys[index] == key for one in self.running)

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pages.release(sequence.pages)
        sequence.pages = array("i")


def _advance(sequence: Sequence, most_tokens: int, most_outputs: int) -> Part:
    start, known, scores = sequence.cached, len(sequence.tokens), sequence.scores_prompt
    if sequence.pending:
        tokens = [UNKNOWN]
    else:
        tokens = sequence.tokens[start : start + (min(most_tokens, most_outputs) if scores else most_tokens)]
    sequence.cached += len(tokens)
    picks = sequence.cached >= known
    sequence.pending += picks
    outputs = len(tokens) if scores else int(picks)
    return Part(sequence, Run(tokens, start, sequence.pages, sequence.choice, outputs, owner=sequence), picks)
