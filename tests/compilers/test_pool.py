import concurrent.futures
import fcntl
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

import relay_gym
from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.relax import BACKEND, register_pass
from relay_gym.compilers.backends.running import execute
from relay_gym.compilers.runtime import turns
from relay_gym.compilers.runtime.pool import LocalPool, current_pool
from relay_gym.compilers.runtime.tasks import CompilerError, Limits, Task
from relay_gym.core.errors import Notice
from relay_gym.graph.builder import GraphBuilder
from support import is_running, wait_until

_builder = GraphBuilder()
_builder.call("nn.relu", _builder.input("x", (2,)))
GRAPH, ARGUMENTS = _builder.build(), {"x": np.array([-1, 2], "float32")}


@pytest.fixture(autouse=True)
def _forget_passes():
    yield
    BACKEND.user_passes.clear()


def with_pass(transform, **limits):
    register_pass("Trouble", transform)
    return execute(GRAPH, ARGUMENTS, Pipeline(passes=["Trouble"]), Limits(**limits))


def works():
    return relay_gym.run(GRAPH, ARGUMENTS)[0].tolist() == [0, 2]


def test_an_abort_is_a_verdict_and_the_next_job_works():
    outcome = with_pass(lambda module: os.abort())
    assert (outcome.verdict, outcome.stage, outcome.killed) == ("crash", "pass:Trouble", False)
    assert "SIGABRT" in outcome.message
    assert works()


def test_a_hang_is_a_verdict_and_the_next_job_works():
    assert with_pass(lambda module: time.sleep(600), seconds=0.5).verdict == "timeout"
    assert works()


def test_a_kill_is_a_verdict_and_the_next_job_works():
    outcome = with_pass(lambda module: os.kill(os.getpid(), signal.SIGKILL))
    assert (outcome.verdict, outcome.killed) == ("crash", True)
    assert works()


def test_the_memory_limit_holds():
    outcome = with_pass(lambda module: bytearray(1 << 30), megabytes=200)
    assert (outcome.verdict, outcome.message[:11]) == ("compile-error", "MemoryError")
    assert works()


def test_a_worker_killed_while_idle_costs_no_job():
    assert works()
    for pid in current_pool().pids:
        os.kill(pid, signal.SIGKILL)
    assert works()


@pytest.mark.slow
def test_a_killed_fork_server_takes_its_workers_along_and_is_replaced():
    assert works()
    server = current_pool().start(BACKEND).process
    workers = [child.pid for child in psutil.Process(server.pid).children()]
    assert workers
    server.kill()
    wait_until(lambda: not any(map(is_running, workers)))
    assert works()


@pytest.mark.slow
def test_no_worker_outlives_a_killed_owner_even_in_a_hang():
    code = """
import threading, time
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.backends.relax import BACKEND, register_pass
from relay_gym.graph.generators import generate_graph
from relay_gym.compilers.backends.running import compiler_text, toolchain_version
pool = current_pool()
toolchain_version()
register_pass("Hang", lambda module: time.sleep(600))
threading.Timer(0.5, lambda: print(pool.start(BACKEND).process.pid, *pool.pids, flush=True)).start()
compiler_text(generate_graph("random", 0), passes=["Hang"])
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as owner:
        pids = list(map(int, owner.stdout.readline().split()))
        assert len(pids) == 2
        assert all(map(is_running, pids))
        owner.kill()
    wait_until(lambda: not any(map(is_running, pids)))


def test_an_exclusive_task_has_the_machine_to_itself(tmp_path):
    def note(module):
        with open(tmp_path / "log", "a", buffering=1) as log:
            log.write("(")
            log.flush()
            time.sleep(0.1)
            log.write(")")
        return module

    register_pass("Note", note)
    task = BACKEND.task("text", program=BACKEND.encode(GRAPH), passes=["Note"])
    alone = Task(task.backend, task.function, task.arguments, exclusive=True)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert {
            o.verdict for o in threads.map(current_pool().run, [task, alone, alone, alone])
        } == {"ok"}
    assert (tmp_path / "log").read_text() == "()" * 4


@pytest.mark.slow
def test_a_task_outlasts_any_number_of_kills_while_it_waits_for_its_turn(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    pool, killed = LocalPool(1), set()

    def waiting():
        with open("/proc/locks") as locks:
            blocked = {int(line.split()[5]) for line in locks if "->" in line}
        return blocked & set(pool.pids) - killed

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        with open(turns.lock_files()[-1], "a") as room:
            fcntl.flock(room, fcntl.LOCK_EX)
            future = thread.submit(pool.run, BACKEND.task("version"))
            for _ in range(6):
                wait_until(lambda: future.done() or waiting())
                for pid in waiting():
                    killed.add(pid)
                    os.kill(pid, signal.SIGKILL)
        assert (future.result().verdict, len(killed)) == ("ok", 6)
    pool.close()


@pytest.mark.parametrize("held", [0, 1])
def test_a_stuck_timing_lock_gets_a_notice_and_is_replaced(held, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(turns, "SECONDS_TO_NOTICE", 0.1)
    monkeypatch.setattr(turns, "SECONDS_TO_GIVE_UP", 2)
    task, path = replace(BACKEND.task("version"), fresh=True), turns.lock_files()[held]
    assert path.parent.stat().st_mode & 0o777 == 0o700
    with open(path, "a") as lock, pytest.warns(Notice) as notices:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert [current_pool().run(task).verdict for _ in range(2)] == ["ok", "ok"]
    assert [str(notice.message).split()[0] for notice in notices] == ["waiting", "going"]


def test_a_worker_loads_no_pytorch():
    outcome = with_pass(lambda module: sys.exit(0) if "torch" in sys.modules else module)
    assert outcome.verdict == "ok"


def test_run_raises_what_tvm_said():
    def refuse(module):
        raise NotImplementedError("no such luck")

    register_pass("Refuse", refuse)
    with pytest.raises(CompilerError, match=r"unsupported in the stage pass:Refuse.*no such luck"):
        relay_gym.run(GRAPH, ARGUMENTS, passes=["Refuse"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "xla"}, "Valid: relax, relay"),
        ({"passes": ["FuseOp"]}, "Did you mean 'FuseOps'"),
        ({"target": "vhdl"}, "Valid: llvm"),
        ({"target": "llvm mcpu"}, "is not like"),
        ({"target": "llvm -speed=high"}, "TVM refuses the target"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(relay_gym.Error, match=cause):
        relay_gym.run(GRAPH, ARGUMENTS, **options)
