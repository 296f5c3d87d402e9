import math
import time

import pytest

from relay_gym.compilers.runtime.worker.timing import time_calls


def test_a_slow_first_call_and_disturbances_do_not_count():
    pauses = iter([0.2, 0.002, 0.1, 0.002, 0.002])
    (timing,) = time_calls([lambda: time.sleep(next(pauses, 0.002))], 0.5)
    assert 0.002 <= timing.seconds < 0.05
    assert timing.samples >= 3


def test_calls_take_turns():
    order = []

    def call(name):
        order.append(name)
        time.sleep(0.002)

    time_calls([lambda: call("a"), lambda: call("b")], 0.05)
    assert order[:4] == ["a", "b", "a", "b"]


@pytest.mark.parametrize("seconds", [0, 0.001])
def test_a_call_longer_than_the_budget_is_sampled_once(seconds):
    (timing,) = time_calls([lambda: time.sleep(0.01)], seconds)
    assert (timing.samples, timing.spread) == (1, math.inf)
