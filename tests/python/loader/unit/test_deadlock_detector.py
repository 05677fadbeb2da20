import time

import pytest

from cuev.torch import Deadlock
from cuev.torch._shared.protocol.deadlock import DeadlockDetector, Wait, eviction_delay

# Of the waits in a cycle, the one with the highest id raises first.
LOWEST, HIGHEST = "", "z"


def other_wait(wait_id=LOWEST, is_only_thread=True):
    return Wait(wait_id, 42, "check", "its first epoch", is_only_thread)


def seconds_until_it_raises(other, monkeypatch):
    detector = DeadlockDetector("fit", "the next batch")
    cycle = [other, *detector.extend([])]
    for seconds in range(100):
        monkeypatch.setattr(time, "monotonic", lambda seconds=seconds: 1000.0 + seconds)
        try:
            detector.extend(cycle)
        except Deadlock:
            return seconds
    return None


def test_a_chain_gains_this_wait_in_front_and_stays_bounded():
    own, *rest = DeadlockDetector("fit", "the next batch").extend([list(other_wait())] * 100)
    assert (own.loader, rest) == ("fit", [other_wait()] * 31)


def test_an_earlier_wait_of_the_same_thread_closes_no_cycle():
    earlier = DeadlockDetector("fit", "the next batch").extend([])
    assert len(DeadlockDetector("fit", "the next batch").extend([other_wait(), *earlier])) == 3


def test_a_cycle_is_explained_with_both_loaders():
    detector = DeadlockDetector("fit", "the next batch")
    with pytest.raises(Deadlock, match=r'next batch.*pid 42.*first epoch.*this one.*loader "fit" and loader "check"'):
        detector.extend([other_wait(), *detector.extend([])])


def test_it_leaves_a_cycle_to_another_trainer_or_thread_for_a_while(monkeypatch):
    others = other_wait(), other_wait(HIGHEST), other_wait(is_only_thread=False)
    assert [seconds_until_it_raises(other, monkeypatch) for other in others] == [0, 3, 30]


def test_an_eviction_waits_for_a_cycle_to_be_found_and_then_for_it_to_end():
    assert 0 == eviction_delay([], "fit") < eviction_delay([other_wait()], "fit") < 30
    assert eviction_delay([other_wait()], "check") > 33
