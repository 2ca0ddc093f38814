"""The builder of steps and the pages, without a model: a toy cache remembers which prefix wrote each of its cells."""

import collections

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peft_adafuse.routing.choice import BASE
from peft_adafuse.schedule.building.builder import StepBuilder
from peft_adafuse.schedule.memory.pages import Pages, extend_keys
from peft_adafuse.schedule.memory.sliding import SlidingPages
from peft_adafuse.schedule.request import Request
from peft_adafuse.schedule.sequence import Sequence


def next_token(origin, tokens):
    return hash((origin, tuple(tokens))) % 3


class Toy:
    """Runs steps as the scheduler does, with one in flight while the next is scheduled."""

    def __init__(self, pages, size, step_tokens, running, window=None, sliding_pages=0, rotary_limit=None):
        sliding = window and SlidingPages(Pages(sliding_pages, size), window)
        self.builder = StepBuilder(Pages(pages, size), step_tokens, running, sliding, rotary_limit)
        self.window, self.rotary_limit = window, rotary_limit
        self.size, self.step_tokens, self.running = size, step_tokens, running
        self.cells, self.flight, self.open, self.done = {}, [], {}, []
        self.released, self.computed = collections.Counter(), 0

    def add(self, prompt, new, origin=0, group=None):
        sequence = Sequence(Request(prompt, new, group=group), BASE, origin, lambda: self.released.update([sequence]))
        self.open[sequence] = None
        self.builder.add(sequence)
        return sequence

    def close(self, sequence):
        del self.open[sequence]
        self.builder.remove(sequence)

    def turn(self):
        parts, picked = self.builder.build(), {part.sequence: token for part, token in self.flight}
        assert sum(len(part.run.tokens) for part in parts) <= self.step_tokens and len(parts) <= self.running
        unknown = [part.sequence.pending > part.picks for part in parts]
        assert unknown == sorted(unknown, reverse=True)
        results = []
        for part, leads in zip(parts, unknown, strict=True):
            token = self.compute(part, [picked[part.sequence]] if leads else part.run.tokens)
            results += [(part, token)] * part.picks
        for part, token in self.flight:
            if (sequence := part.sequence) in self.open:
                self.builder.complete(part, token)
                if len(sequence.tokens) == len(sequence.request.prompt) + sequence.request.max_new_tokens:
                    self.done.append(sequence)
                    self.close(sequence)
        self.flight = results
        self.builder.check_integrity()

    def compute(self, part, tokens):
        run, origin = part.run, (part.sequence.origin, part.run.long)
        cells = [(run.pages[index // self.size], index % self.size) for index in range(run.start + len(tokens))]
        text = [self.cells[cell][1][-1] for cell in cells[: run.start]] + list(tokens)
        for index, cell in enumerate(cells):
            if index >= run.start:
                self.cells[cell] = (origin, text[: index + 1])
            assert self.cells[cell] == (origin, text[: index + 1]), "the cell is another prefix's"
        for index in range(max(0, run.start + 1 - self.window), len(text)) if self.window else ():
            cell = ("sliding", run.sliding_pages[index // self.size], index % self.size)
            if index >= run.start:
                self.cells[cell] = (origin, text[: index + 1])
            assert cell[1] != 0 and self.cells[cell] == (origin, text[: index + 1])
        assert not part.picks or run.long == (len(text) > (self.rotary_limit or len(text)))
        assert len({one.state for one in self.builder.running} - {0}) == len(self.builder.running)
        self.computed += len(tokens)
        return next_token(origin[0], text)

    def finish(self, most=5000):
        for _ in range(most):
            if self.open:
                self.turn()
        assert not self.open, "a request starved"
        for sequence in self.done:
            expected = list(sequence.request.prompt)
            for _ in range(sequence.request.max_new_tokens):
                expected.append(next_token(sequence.origin, expected))
            assert sequence.tokens == expected
        assert not self.window or self.builder.sliding.pages.used == 0
        assert self.builder.pages.used == 0 and set(self.released.values()) <= {1}


ARRIVAL = st.tuples(
    st.just("add"),
    st.lists(st.integers(0, 1), min_size=1, max_size=10),
    st.integers(1, 10),
    st.booleans(),
    st.sampled_from([None, "a", "a", "b"]),
)
EVENTS = st.lists(st.one_of(ARRIVAL, st.tuples(st.just("cancel"), st.integers(0, 9)), st.just(("turn",))), max_size=60)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    EVENTS,
    st.integers(1, 4),
    st.integers(0, 8),
    st.integers(1, 12),
    st.integers(1, 6),
    st.sampled_from([None, 1, 2, 5]),
    st.sampled_from([None, None, 7]),
)
def test_any_arrivals_and_cancellations_give_each_its_own_answer(
    events, size, spare, step_tokens, running, window, limit
):
    sliding_pages = -(-(window or 0) // size) + 2 + spare // 2
    toy, added = Toy(-(-20 // size) + spare, size, step_tokens, running, window, sliding_pages, limit), 0
    for kind, *details in events:
        if kind == "add":
            toy.add(*details)
            added += 1
        elif kind == "cancel" and toy.open:
            toy.close(list(toy.open)[details[0] % len(toy.open)])
        else:
            toy.turn()
    toy.finish()
    assert len(toy.released) == added
    pages = toy.builder.pages
    assert sorted(pages.take() for _ in range(pages.count)) == list(range(1, pages.count + 1))


def test_the_newest_request_is_set_aside_and_all_finish_in_order():
    toy = Toy(pages=12, size=2, step_tokens=16, running=8)
    sequences = [toy.add([index], 20, origin=index) for index in range(4)]
    toy.finish()
    assert toy.done == sequences and toy.builder.counts["set_aside"] >= 3


def test_groups_come_to_equal_shares():
    toy = Toy(pages=999, size=4, step_tokens=64, running=9)
    for group in "abc":
        for index in range(20):
            toy.add([index], 60, group=group)
        for _ in range(9):
            toy.turn()
    assert collections.Counter(one.group for one in toy.builder.running) == dict.fromkeys("abc", 3)
    assert toy.builder.counts["set_aside"] == 7
    toy.finish()


def test_a_long_prompt_does_not_hold_up_running_answers():
    toy = Toy(pages=99, size=4, step_tokens=8, running=4)
    answer = toy.add([1], 30)
    toy.turn()
    toy.add([2] * 70, 1)
    for written in range(1, 11):
        toy.turn()
        assert len(answer.tokens) == 1 + written
    toy.finish()


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    toy = Toy(pages=99, size=4, step_tokens=999, running=8)
    sequences = [toy.add([7] * 40 + [index], 1) for index in range(5)] + [toy.add([7] * 41, 1, origin="other")]
    toy.finish()
    assert [sequence.reused for sequence in sequences] == [0, 40, 40, 40, 40, 0] and toy.computed == 41 + 4 + 41


def test_sliding_layers_give_pages_back_and_still_share_a_prefix():
    toy = Toy(pages=99, size=4, step_tokens=64, running=4, window=8, sliding_pages=30)
    toy.add([7] * 41, 100)
    for _ in range(90):
        toy.turn()
    assert toy.builder.sliding.pages.used <= 4 and toy.builder.pages.used >= 32
    toy.finish()
    first, second = toy.add([5] * 41, 2), toy.add([5] * 40 + [1], 2)
    toy.finish()
    assert (first.reused, second.reused) == (0, 40)


def test_a_cancelled_request_frees_its_pages_and_slots_at_once():
    toy = Toy(pages=9, size=4, step_tokens=8, running=4)
    sequence = toy.add([1] * 30, 2)
    toy.turn()
    assert toy.builder.pages.used == 8
    toy.close(sequence)
    assert toy.builder.pages.used == 0 and toy.released[sequence] == 1


@pytest.mark.parametrize("forgets", [False, True])
def test_a_prefix_is_evicted_from_its_end_and_only_when_room_is_needed(forgets):
    pages, keys = Pages(4, 2), []
    extend_keys(keys, "origin", [5, 6, 7, 8, 9, 9, 1], 2)
    held = [pages.take() for _ in keys]
    for page, key in zip(held, keys, strict=True):
        pages.publish(page, key)
    pages.release(held)
    if forgets:
        pages.forget_prefixes()
    for expected in (held, held[:2], held[:1], []):
        pages.take()
        assert pages.find(keys) == ([] if forgets else expected)
    assert pages.available == 0
