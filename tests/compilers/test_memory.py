"""What workers print and leave behind, and all that they hold together, stays within bounds."""

import concurrent.futures
import os
import sys
import time
import tracemalloc

import cloudpickle
import psutil
import pytest

from relay_gym.compilers.backends.relax import BACKEND
from relay_gym.compilers.runtime import cgroups, memory
from relay_gym.compilers.runtime.pool import current_pool, usable_cores
from relay_gym.compilers.runtime.tasks import Limits, Task
from relay_gym.core.errors import TooLarge
from relay_gym.core.storage import write_file

MB = 1 << 20


class ByValue:
    """Arrives in a worker as a function that ignores its argument."""

    def __init__(self, function):
        self.pickled = cloudpickle.dumps(lambda _: function())

    def __reduce__(self):
        return cloudpickle.loads, (self.pickled,)


def in_worker(function, **limits):
    arguments = {"s": "{}", "object_hook": ByValue(function)}
    return current_pool().run(Task(BACKEND, "json:loads", arguments, Limits(**limits)))


def test_only_the_end_of_a_workers_output_is_kept():
    def chatter():
        for _ in range(200):
            os.write(1, bytes(MB))
        os.write(2, b"%d bytes are stored. The last words." % os.fstat(1).st_size)
        os.abort()

    tracemalloc.start()
    outcome = in_worker(chatter)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (outcome.verdict, peak < 10 * MB) == ("crash", True)
    assert "\0000 bytes are stored. The last words." in outcome.log


def test_a_worker_that_prints_for_ever_meets_its_time_limit():
    def chatter():
        while True:
            os.write(2, b"again\n")

    assert in_worker(chatter, seconds=0.3).verdict == "timeout"


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [40, 150])
def test_what_tasks_leave_behind_stays_within_one_limit_and_fails_none(megabytes):
    def leak():
        vars(sys).setdefault("leaked", []).append(b"x" * (megabytes * MB))
        return sum(map(len, sys.leaked))

    assert max(in_worker(leak, megabytes=256).unwrap() for _ in range(8)) <= 256 * MB


def test_a_task_is_not_failed_for_what_another_left_behind():
    in_worker(lambda: setattr(sys, "left", bytes(500 * MB))).unwrap()
    assert in_worker(lambda: len(bytes(200 * MB)), megabytes=256).unwrap() == 200 * MB


@pytest.fixture
def small_machine(monkeypatch):
    """One on which workers may hold 500 MB between them."""
    in_worker(os.getpid)
    pool = current_pool()
    inherited = memory.private_bytes(pool.start(BACKEND).process.pid)

    def machine_memory():
        used = sum(max(memory.private_bytes(pid) - inherited, 0) for pid in pool.pids)
        return memory.Memory(1000 * MB, 600 * MB - used)

    monkeypatch.setattr(memory, "machine_memory", machine_memory)


@pytest.mark.slow
def test_tasks_that_do_not_fit_the_machine_together_take_turns(small_machine):
    def hold():
        held, began = b"x" * (300 * MB), time.time()
        time.sleep(0.5)
        return began, time.time(), len(held)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        first, second = sorted(threads.map(lambda _: in_worker(hold).unwrap(), range(2)))
    assert second[0] > first[1] - 0.2


@pytest.mark.slow
def test_a_task_that_does_not_fit_the_machine_gets_no_verdict_on_tvm(small_machine):
    outcome = in_worker(lambda: (b"x" * (520 * MB), time.sleep(60)))
    assert (outcome.verdict, outcome.killed) == ("unsupported", True)


def test_the_system_ends_a_worker_before_its_owner():
    def score():
        with open("/proc/self/oom_score_adj") as file:
            return int(file.read())

    assert in_worker(score).unwrap() == 1000


def test_threads_wait_for_room_for_what_they_reserve(monkeypatch):
    monkeypatch.setattr(memory, "machine_memory", lambda: memory.Memory(1000 * MB, 600 * MB))
    log = []

    def work(size):
        with memory.reserved(size * MB):
            log.append("(")
            time.sleep(0.05)
            log.append(")")

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [300, 300, 550]))
    assert "".join(log) == "()()()"
    with pytest.raises(TooLarge, match="700 MB, and 600 are free"):
        work(700)


VERSION_1 = {
    "own": "4:memory:/job\n1:cpu,cpuacct:/job",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "900",
    "memory/memory.stat": "active_file 7\ntotal_inactive_file 200\ntotal_active_file 100",
    "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}
VERSION_2 = {
    "own": "0::/job/step",
    "job/memory.max": "1000",
    "job/memory.current": "900",
    "job/memory.stat": "inactive_file 200\nactive_file 100",
    "job/cpu.max": "100000 100000",
    "job/step/cpu.max": "max 100000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_container_with_limits_is_the_machine(files, tmp_path, monkeypatch):
    assert 0 < memory.machine_memory().total <= psutil.virtual_memory().total
    for name, text in files.items():
        write_file(tmp_path / name, f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    assert (memory.machine_memory(), usable_cores()) == ((1000, 400), 1)
