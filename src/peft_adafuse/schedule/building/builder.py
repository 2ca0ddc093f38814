"""Decides which tokens go into each step, and who holds pages meanwhile. It touches no tensor."""

from array import array
from collections import Counter

from ...engine.step import SPARE_PAGE, Run
from ..memory.pages import Pages, PrefixKey, extend_keys
from ..memory.sliding import SlidingPages, Window
from ..memory.states import States
from ..sequence import Portion, Sequence
from .guesser import MOST_GUESSING
from .line import Line
from .tree_room import TreeRoom

MOST_SCORED = 256
"""The most tokens of prompts that a step gives logits for, unless more requests than that may run."""
UNKNOWN = 0
"""Stands in a run for a token that only the device knows yet."""


class StepBuilder:
    """First come, first served, with equal shares for groups. Whoever has run longest always gets its pages.

    Attributes:
        shares_answers: Whether an answer's keys and values are those that the same tokens would have in a prompt.
    """

    def __init__(
        self,
        pages: Pages,
        step_tokens: int,
        most_running: int,
        sliding: SlidingPages | None = None,
        rotary_limit: int | None = None,
        states: States | None = None,
    ) -> None:
        self.sliding, self._rotary_limit, self.states = sliding, rotary_limit, states or States(most_running, 1)
        self.pages, self.step_tokens, self.most_running = pages, step_tokens, min(most_running, step_tokens)
        self.waiting, self.shares_answers = Line(), True
        self._tree_room = TreeRoom(pages, sliding, step_tokens, rotary_limit)
        self._short_of_pages: Sequence | None = None
        self.running: dict[Sequence, None] = {}
        self.counts: Counter[str] = Counter()

    @property
    def must_land(self) -> bool:
        """Whether the next step can't be made before the one in flight has landed.

        That is so only where trees begin or end: from one to the next, the device keeps track of the texts.
        """
        if len(self.running) > MOST_GUESSING:
            return False
        sizes = [one.guesser.size for one in self.running if one.pending and one.guesser is not None]
        return bool(sizes) and (0 in sizes if self._tree_size() else max(sizes) > 1)

    def add(self, sequence: Sequence) -> None:
        """Its prompt and answer must fit the pages when it has them all."""
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """It has ended in any way. A step in flight may still write to its pages, but before their next user."""
        if sequence in self.running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.release()

    def vacate(self) -> list[Sequence]:
        """Give up all sequences, for another builder. None may have a token in flight."""
        sequences = [*self.running, *self.waiting]
        for sequence in sequences:
            self._stop(sequence) if sequence in self.running else self.waiting.remove(sequence)
        return sequences

    def build(self) -> list[Portion]:
        """The next step, with at most one other in flight. Pending tokens come first, and prompts last."""
        if size := self._tree_size():
            return self._trees(size)
        self._make_way()
        self._make_room()
        active = [one for one in self.running if one.is_active]
        active.sort(key=lambda one: (not one.pending, len(one.tokens) - one.cached > 1))
        parts: list[Portion] = []
        tokens, outputs, queue = self.step_tokens, max(self.most_running, MOST_SCORED), iter(active)
        while tokens and outputs and (sequence := next(queue, None) or self._admit()):
            parts.append(part := self._advance(sequence, tokens, outputs))
            tokens, outputs = tokens - len(part.run.tokens), outputs - part.run.outputs
        return parts

    def complete(self, part: Portion, token: int, guessed: bool = False) -> None:
        """Hear a token that `part` picked; if `guessed`, after a guess that proved right.

        Its logits were finite, so the pages that led to it are fit to share.
        """
        sequence, size = part.sequence, self.pages.size
        sequence.tokens.append(token)
        sequence.pending -= not guessed
        sequence.cached += guessed
        self.counts["guessed_tokens"] += guessed
        if sequence.guesser is not None:
            sequence.guesser.hear(token)
        if part.run.pages is not sequence.pages:  # it was set aside meanwhile
            return
        full = self._shareable(sequence, cached := len(sequence.tokens) - 1)
        if sequence.origin is not None and full > sequence.published:
            extend_keys(sequence.keys, (sequence.origin, sequence.long), sequence.tokens, size)
            for index in range(sequence.published, full):
                self.pages.publish(sequence.pages[index], sequence.keys[index])
                if self.sliding is not None and index >= sequence.window.dropped:
                    self.sliding.pages.publish(sequence.window.pages[index], sequence.keys[index])
            sequence.published = full
        if self.sliding is not None:
            self.sliding.trim(sequence.window, cached)

    def forget_prefixes(self) -> None:
        """For when the weights have changed. What running sequences hold is never shared from then on."""
        self.pages.forget_prefixes()
        self.states.forget_prefixes()
        if self.sliding is not None:
            self.sliding.pages.forget_prefixes()
        for sequence in self.running:
            sequence.origin, sequence.keys, sequence.stops = None, [], ()

    def check_integrity(self) -> None:
        """Raises `AssertionError` unless the pages and states in use are exactly those of the running sequences."""
        running, size = self.running, self.pages.size
        self.pages.check_integrity(page for one in running for page in one.pages)
        if self.sliding is not None:
            self.sliding.pages.check_integrity(
                page for one in running for page in one.window.pages[one.window.dropped :]
            )
        self.states.check_integrity(one.state for one in running)
        assert len({one.state for one in running}) == len(running) <= self.most_running, "a state is shared"
        assert not any(one.pages or one.window.pages or one in running for one in self.waiting), "a waiting one runs"
        for one in running:
            assert one.published * size <= one.cached <= len(one.pages) * size, "a token has no page"
            assert all(map(self.pages.is_private, one.pages[one.published :])), "a shared page may be written"
            assert set(one.window.pages[: one.window.dropped]) <= {SPARE_PAGE}, "a page was given back and kept"

    def _make_way(self) -> None:
        """If the next in line finds no place or no pages, a group with more than its share gives one sequence up."""
        full, short, self._short_of_pages = len(self.running) >= self.most_running, self._short_of_pages, None
        first = self.waiting.first() if full or short else None
        if first is not None and (full or first is short) and (surplus := self.waiting.surplus(first)):
            self._set_aside(surplus)

    def _make_room(self) -> None:
        """For each running sequence's next token. When pages run out, the largest group's newest is set aside."""
        size, sliding = self.pages.size, self.sliding
        for sequence in list(self.running):
            if sequence.pending and sequence.cached % size and self._rotary_limit is None:  # nearly always
                continue
            if sequence not in self.running or sequence.written >= max(1, sequence.request.max_new_tokens):
                continue
            if self._turns_long(sequence):  # its keys were rotated by other frequencies
                self._set_aside(sequence)
                continue
            if sliding is not None and not sequence.pending:
                sliding.trim(sequence.window, sequence.cached)
            lists = [(self.pages, sequence.pages), *([(sliding.pages, sequence.window.pages)] if sliding else ())]
            for source, own in lists:
                while sequence.cached == len(own) * size and sequence in self.running:
                    if source.available:
                        own.append(source.take())
                    else:
                        self._set_aside(self.waiting.surplus() or next(reversed(self.running)))

    def _admit(self) -> Sequence | None:
        if len(self.running) >= self.most_running or (sequence := self.waiting.first()) is None:
            return None
        if sequence.pending or not sequence.ready:
            return None
        if self._turns_long(sequence):
            sequence.long, sequence.keys = True, []
        pages, sliding, length, shared, window = self.pages, self.sliding, len(sequence.tokens), [], Window()
        stops: tuple[int, ...] = ()
        if sequence.origin is not None and not sequence.scores_prompt:
            extend_keys(sequence.keys, (sequence.origin, sequence.long), sequence.tokens, pages.size)
            keys = sequence.keys[: self._shareable(sequence, length - 1)]  # the last token must give logits
            shared = pages.find(keys)
            if len(shared) < len(keys) and self._is_being_read(len(shared), keys[len(shared)]):
                return None
            common, shared = len(shared) * pages.size, shared[: self.states.reusable(keys[: len(shared)])]
            stops = self.states.stops(len(shared) * pages.size, common, len(sequence.request.prompt))
            if sliding is not None:
                window = sliding.find(keys[: len(shared)])
                shared = shared[: len(window.pages)]
        needs = [(pages, shared, pages.needed_for(length) - len(shared))]
        if sliding is not None:
            held = window.pages[window.dropped :].tolist()
            needs.append((sliding.pages, held, max(1, sliding.least(length) - len(held))))
        if any(source.available - source.count_idle(held) < more + len(self.running) for source, held, more in needs):
            self._short_of_pages = sequence  # each running sequence may soon need one more page
            return None
        self._start(sequence, sequence.keys[len(shared) - 1] if shared else None)
        for source, held, _ in needs:
            source.share(held)
        sequence.pages.extend([*shared, *(pages.take() for _ in range(needs[0][2]))])
        sequence.window, sequence.stops = window, stops
        sequence.published, sequence.cached = len(shared), len(shared) * pages.size
        if sequence.reused is None:
            sequence.reused = sequence.cached
            self.counts.update(prompt_tokens=length, cached_tokens=sequence.cached)
        return sequence

    def _advance(self, sequence: Sequence, most_tokens: int, most_outputs: int, in_tree: bool = False) -> Portion:
        start, sliding = sequence.cached, self.sliding
        if sequence.pending:
            tokens, outputs, picks = [UNKNOWN], 1, True
        else:
            scores = sequence.scores_prompt
            end = self._end_of_chunk(sequence, min(most_tokens, most_outputs) if scores else most_tokens)
            tokens = sequence.tokens[start:end]
            picks = start + len(tokens) >= len(sequence.tokens)
            outputs = len(tokens) if scores else int(picks)
        sequence.cached += len(tokens)
        sequence.pending += picks
        if sequence.guesser is not None and not in_tree:
            sequence.guesser.size = 0
        if sliding is not None:
            sliding.grow(sequence.window, sequence.cached)
        own = sliding and sequence.window.pages, sequence.state, sequence.long, sequence, len(sequence.request.prompt)
        return Portion(sequence, Run(tokens, start, sequence.pages, sequence.choice, outputs, None, None, *own), picks)  # type: ignore

    def _end_of_chunk(self, sequence: Sequence, most: int) -> int:
        """If the last chunk ended at a stop, the state is kept now."""
        if sequence.stops and sequence.cached == sequence.stops[0]:
            self.states.keep(sequence.state, sequence.keys[sequence.cached // self.pages.size - 1])
            sequence.stops = sequence.stops[1:]
        ends = [sequence.cached + most, *sequence.stops]
        if self.sliding is not None:
            ends.append(self.sliding.room(sequence.window, spared=len(self.running) - 1))
        if not self.shares_answers:  # each token of an answer then attends by itself, which takes memory
            ends.append(max(sequence.cached, len(sequence.request.prompt)) + MOST_SCORED)
        return min(ends)

    def _tree_size(self) -> int:
        """Of every tree in the next step; 0 if it has none, as when a request could join it."""
        if len(self.running) > MOST_GUESSING:
            return 0
        if (first := self.waiting.first()) and (len(self.running) < self.most_running or self.waiting.surplus(first)):
            return 0
        return self._tree_room.size_for([one for one in self.running if one.is_active])

    def _trees(self, size: int) -> list[Portion]:
        parts = []
        for sequence in [one for one in self.running if one.is_active]:
            self._tree_room.reserve(sequence, size)
            run = self._advance(sequence, 1, 1, in_tree=True).run._replace(tokens=[UNKNOWN] * size, outputs=size)
            parts.append(Portion(sequence, run, picks=True, tree=size))
        return parts

    def _shareable(self, sequence: Sequence, tokens: int) -> int:
        """The pages among its first `tokens` that could be another sequence's."""
        return (tokens if self.shares_answers else min(tokens, len(sequence.request.prompt))) // self.pages.size

    def _turns_long(self, sequence: Sequence) -> bool:
        limit = self._rotary_limit
        return limit is not None and not sequence.long and len(sequence.tokens) + sequence.pending > limit

    def _set_aside(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.add(sequence, ahead=True)
        self.counts["set_aside"] += 1

    def _is_being_read(self, index: int, key: PrefixKey) -> bool:
        """Whether a running request is about to publish this page, which is then worth the wait of a step or two."""
        return any(one.published <= index < len(one.keys) and one.keys[index] == key for one in self.running)

    def _start(self, sequence: Sequence, after: PrefixKey | None = None) -> None:
        self.waiting.start(sequence)
        self.running[sequence], sequence.state = None, self.states.resume(after)

    def _release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        if self.sliding is not None:
            self.sliding.pages.release(sequence.window.pages[sequence.window.dropped :])

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.waiting.stop(sequence)
        self._release(sequence)
        self.states.release([sequence.state])
        sequence.pages, sequence.window = array("i"), Window()
