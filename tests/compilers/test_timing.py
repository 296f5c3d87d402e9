import math
import subprocess
import sys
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


AFTER_A_POOL = """
import sys, time
sys.modules["torch"] = None
import tvm
from relay_gym.compilers.runtime.worker.timing import with_threads
start = time.process_time()
for _ in range(5):
    with_threads(2, tvm.runtime.num_threads, lambda: None)
time.sleep(0.5)
print(time.process_time() - start)
"""


@pytest.mark.slow
def test_an_ended_pool_leaves_no_helper_spinning():
    assert float(subprocess.check_output([sys.executable, "-c", AFTER_A_POOL])) < 0.2
