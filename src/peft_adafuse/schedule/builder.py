"""Decides which tokens go into each step, and who holds pages meanwhile. It touches no tensor."""

from array import array
from collections import Counter

from ..engine.step import SPARE_PAGE, Run
from .line import Line
from .pages import Pages, PrefixKey, extend_keys
from .sequence import Portion, Sequence
from .sliding import SlidingPages, Window

MOST_SCORED = 256
"""The most tokens of prompts that a step gives logits for, unless more requests than that may run."""
GUESSING_TOKENS = 16
"""The most tokens of a step with guesses. Past that, each token costs about what a guess is likely to save."""
UNKNOWN = 0
"""Stands in a run for a token that only the device knows yet."""


class StepBuilder:
    """First come, first served, with equal shares for groups. Whoever has run longest always gets its pages."""

    def __init__(
        self,
        pages: Pages,
        step_tokens: int,
        most_running: int,
        sliding: SlidingPages | None = None,
        rotary_limit: int | None = None,
    ) -> None:
        self.sliding, self._rotary_limit, self._free_states = sliding, rotary_limit, list(range(most_running, 0, -1))
        self.pages, self.step_tokens, self.most_running = pages, step_tokens, min(most_running, step_tokens)
        self.waiting, self.guessing_tokens = Line(), GUESSING_TOKENS
        self._short_of_pages: Sequence | None = None
        self.running: dict[Sequence, None] = {}
        self.counts: Counter[str] = Counter()

    @property
    def wants_guesses(self) -> bool:
        """Guesses follow a sequence's last token, so the step in flight should then land before the next is made."""
        few = 2 * len(self.running) <= self.guessing_tokens
        return few and any(one.guesser and one.guesser.pays for one in self.running)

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
        self._make_way()
        self._make_room()
        active = [one for one in self.running if one.ready and one.written < max(1, one.request.max_new_tokens)]
        active.sort(key=lambda one: (not one.pending, len(one.tokens) - one.cached > 1))
        parts: list[Portion] = []
        tokens, outputs, queue = self.step_tokens, max(self.most_running, MOST_SCORED), iter(active)
        while tokens and outputs and (sequence := next(queue, None) or self._admit()):
            parts.append(part := self._advance(sequence, tokens, outputs))
            tokens, outputs = tokens - len(part.run.tokens), outputs - part.run.outputs
        return self._guessing(parts)

    def complete(self, part: Portion, token: int) -> None:
        """Hear the token that `part` picked. Its logits were finite, so the pages that led to it are fit to share."""
        sequence, size = part.sequence, self.pages.size
        sequence.tokens.append(token)
        sequence.pending -= not part.guessed
        sequence.cached += part.guessed
        self.counts["guessed_tokens"] += part.guessed
        if sequence.guesser is not None:
            sequence.guesser.hear(token)
        if part.run.pages is not sequence.pages:  # it was set aside meanwhile
            return
        cached = part.run.start + len(part.run.tokens)
        if sequence.origin is not None and cached // size > sequence.published:
            extend_keys(sequence.keys, (sequence.origin, sequence.long), sequence.tokens, size)
            for index in range(sequence.published, cached // size):
                self.pages.publish(sequence.pages[index], sequence.keys[index])
                if self.sliding is not None and index >= sequence.window.dropped:
                    self.sliding.pages.publish(sequence.window.pages[index], sequence.keys[index])
            sequence.published = cached // size
        if self.sliding is not None:
            self.sliding.trim(sequence.window, cached)

    def forget_prefixes(self) -> None:
        """For when the weights have changed. What running sequences hold is never shared from then on."""
        self.pages.forget_prefixes()
        if self.sliding is not None:
            self.sliding.pages.forget_prefixes()
        for sequence in self.running:
            sequence.origin, sequence.keys = None, []

    def check_integrity(self) -> None:
        """Raises `AssertionError` unless the pages and states in use are exactly those of the running sequences."""
        running, size = self.running, self.pages.size
        self.pages.check_integrity(page for one in running for page in one.pages)
        if self.sliding is not None:
            self.sliding.pages.check_integrity(
                page for one in running for page in one.window.pages[one.window.dropped :]
            )
        states = sorted([*self._free_states, *(one.state for one in running)])
        assert states == list(range(1, len(states) + 1)) and len(running) <= self.most_running, "a state is lost"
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
        if sequence.origin is not None and not sequence.scores_prompt:
            extend_keys(sequence.keys, (sequence.origin, sequence.long), sequence.tokens, pages.size)
            keys = sequence.keys[: (length - 1) // pages.size]  # the last token must give logits
            shared = pages.find(keys)
            if len(shared) < len(keys) and self._is_being_read(len(shared), keys[len(shared)]):
                return None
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
        self._start(sequence)
        for source, held, _ in needs:
            source.share(held)
        sequence.pages.extend([*shared, *(pages.take() for _ in range(needs[0][2]))])
        sequence.window = window
        sequence.published, sequence.cached = len(shared), len(shared) * pages.size
        if sequence.reused is None:
            sequence.reused = sequence.cached
            self.counts.update(prompt_tokens=length, cached_tokens=sequence.cached)
        return sequence

    def _advance(self, sequence: Sequence, most_tokens: int, most_outputs: int) -> Portion:
        start, known, scores, sliding = sequence.cached, len(sequence.tokens), sequence.scores_prompt, self.sliding
        end = start + (min(most_tokens, most_outputs) if scores else most_tokens)
        end = end if sliding is None else min(end, sliding.room(sequence.window, spared=len(self.running) - 1))
        tokens = [UNKNOWN] if sequence.pending else sequence.tokens[start:end]
        sequence.cached += len(tokens)
        sequence.pending += (picks := sequence.cached >= known)
        if sliding is not None:
            sliding.grow(sequence.window, sequence.cached)
        outputs, sliding_pages = len(tokens) if scores else int(picks), sliding and sequence.window.pages
        own = {"sliding_pages": sliding_pages, "state": sequence.state, "long": sequence.long, "owner": sequence}
        return Portion(sequence, Run(tokens, start, sequence.pages, sequence.choice, outputs, **own), picks)  # type: ignore

    def _guessing(self, parts: list[Portion]) -> list[Portion]:
        if not self.wants_guesses or not all(len(part.run.tokens) == part.sequence.pending == 1 for part in parts):
            return parts
        return [
            self._with_guesses(part, min(self.guessing_tokens, self.step_tokens) // len(parts) - 1) for part in parts
        ]

    def _with_guesses(self, part: Portion, most: int) -> Portion:
        """Guesses take only pages that no running sequence needs for its next token."""
        sequence, pages, sliding, spared = part.sequence, self.pages, self.sliding, len(self.running)
        if sequence.guesser is None:
            return part
        ends = [(len(sequence.pages) + max(0, pages.available - spared)) * pages.size]
        ends.append(len(sequence.request.prompt) + sequence.request.max_new_tokens - 1)
        ends += [] if sliding is None else [sliding.room(sequence.window, spared)]
        ends += [] if self._rotary_limit is None or sequence.long else [self._rotary_limit]
        guesses = tuple(sequence.guesser.guess(min(most, min(ends) - sequence.cached)))
        end = sequence.cached + len(guesses)
        sequence.pages.extend(pages.take() for _ in range(pages.needed_for(end) - len(sequence.pages)))
        if sliding is not None:
            sliding.grow(sequence.window, end)
        return part._replace(guesses=guesses)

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

    def _start(self, sequence: Sequence) -> None:
        self.waiting.start(sequence)
        self.running[sequence], sequence.state = None, self._free_states.pop()

    def _release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        if self.sliding is not None:
            self.sliding.pages.release(sequence.window.pages[sequence.window.dropped :])

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.waiting.stop(sequence)
        self._release(sequence)
        self._free_states.append(sequence.state)
        sequence.pages, sequence.window = array("i"), Window()
