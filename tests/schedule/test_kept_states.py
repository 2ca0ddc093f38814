"""A model with recurrent layers reuses a prefix from the state that was kept at its end."""

import pytest
from families import model_of
from test_scheduler import Driver
from tiny import text

from peft_adafuse.schedule.memory import states
from peft_adafuse.schedule.memory.states import States


@pytest.mark.slow
def test_later_turns_and_branches_start_from_a_kept_state(device, monkeypatch):
    monkeypatch.setattr(states, "LEAST_KEPT", 16)
    monkeypatch.setattr(states, "TURN_TAIL", 2)
    model, system = model_of("qwen3_5_text", device), text(20)
    first = system + text(15, 1)
    prompts = [first, first[:-2] + text(20, 2), system + text(9, 3), system + text(7, 4)]
    found = []
    for reuses in (True, False):
        driver, scores = Driver(model, running=2, reuses_prefixes=reuses), []
        monkeypatch.setattr(driver.scheduler, "_hand_over", noting(driver.scheduler._hand_over, scores))
        for prompt in prompts:
            driver.add(prompt, 2, "1", logprobs=0)
            driver.finish()
        found.append(scores)
    assert [output.cached_tokens for output in found[0][::2]] == [0, 32, 0, 16]
    for ours, theirs in zip(*found, strict=True):
        assert ours.token == theirs.token and ours.logprobs.own == pytest.approx(theirs.logprobs.own, abs=0.05)


def noting(hand_over, outputs):
    return lambda: outputs.extend(found := hand_over()) or found


def test_a_kept_state_gives_way_to_a_sequence_and_the_least_recently_used_first():
    copies = []
    pool = States(3, 16, lambda both: copies.extend(both.states))
    own = pool.resume(None)
    for key in ("a", "b"):
        pool.keep(own, (0, key))
    pool.release([own])
    assert pool.reusable([(0, "x"), (0, "a"), (0, "y")]) == 2
    first, second = pool.resume((0, "a")), pool.resume(None)
    assert (first, second, copies) == (1, 3, [(1, 2), (1, 3), (2, 1)]) and not pool.reusable([(0, "b")])
    assert pool.resume((0, "a")) == 2 and len(copies) == 3
    pool.keep(1, (0, "c"))
    pool.check_integrity([1, 2, 3])
    assert not pool.reusable([(0, "a"), (0, "c")])
