import contextlib
import json
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from ray_cluster import ray_cluster
from relay_gym.compilers.backends.relax import BACKEND
from relay_gym.compilers.runtime.ray_pool import RayPool
from relay_gym.compilers.runtime.tasks import Outcome, Task, Verdict
from relay_gym.fuzz.store import FILE
from support import cli, cli_json


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(nodes=2) as started:
        yield started


@pytest.mark.slow
def test_train_and_optimize_run_on_the_cluster(cluster, tmp_path):
    short = ["--steps", 1, "--envs", 1, "--max-ops", 1, "--episodes", 2]
    [trained] = cli_json("train", "--ray", cluster.address, "--out", tmp_path / "run", *short)
    assert sum(trained["sample_verdicts"].values()) == 2
    (tmp_path / "a.relay").write_text("def @main(%x: Tensor[(64, 64), float32]) { exp(%x) }")
    [tuned] = cli_json("optimize", tmp_path / "a.relay", "--seconds", 1, "--ray", cluster.address)
    assert tuned["verdict"] == "ok"


@pytest.mark.slow
def test_a_host_that_ray_refuses_is_replaced_and_our_signal_handler_stays(cluster):
    handler, pool = signal.getsignal(signal.SIGTERM), RayPool(cluster.address)
    import ray  # Only now, since the pool has told Ray to stay on this machine.
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    class Exhausted:
        def run(self, task):
            raise ray.exceptions.OutOfMemoryError("the node ran low on memory")

    with contextlib.closing(pool):
        assert signal.getsignal(signal.SIGTERM) is handler
        nowhere = NodeAffinitySchedulingStrategy("1" * 56, soft=False)
        for node, place in zip(pool._nodes.values(), [nowhere, None], strict=False):
            options = {"num_cpus": 0, "scheduling_strategy": place}
            node.host = ray.remote(Exhausted).options(**options).remote()
        assert pool.run(BACKEND.task("version")).verdict == "ok"


@pytest.mark.slow
def test_a_node_that_lacks_an_instruction_is_no_fault_of_tvm(cluster):
    with contextlib.closing(RayPool(cluster.address)) as pool:
        import ray

        class Processor:
            def __init__(self, outcome):
                self.outcome = outcome

            def run(self, task):
                return self.outcome

        illegal = Outcome(Verdict.CRASH, message="the worker ended with SIGILL")
        oldest, other = pool._nodes.values()
        for node, outcome in (oldest, Outcome(Verdict.OK)), (other, illegal):
            node.host = ray.remote(Processor).options(num_cpus=0).remote(outcome)
        oldest.slots, oldest.busy = 2, 1
        task = Task(BACKEND, "os:getcwd", {"any": 1})
        assert pool.run(task).node == oldest.name
        other.host = oldest.host
        tasks = task, replace(task, about_machine=True), replace(task, arguments={})
        assert [pool.run(each).node for each in tasks] == [other.name, oldest.name, oldest.name]


def addresses_in_use():
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            for link in process.net_connections():
                yield from (end.ip for end in (link.laddr, link.raddr) if end)


@pytest.mark.slow
def test_a_campaign_survives_the_loss_of_a_node(cluster, tmp_path):
    command = [sys.executable, "-m", "relay_gym.cli", "fuzz", "--json", "--out", tmp_path]
    command += ["--ray", cluster.address, "--opset", "nn.relu,add", "--graphs", "24"]
    campaign = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        first = next(line for line in campaign.stderr if line.startswith("fuzzing"))
        campaign.send_signal(signal.SIGSTOP)  # It must not finish before the node is lost.
        assert int(re.search(r"(\d+) graphs", first)[1]) < 20
        assert {ip.removeprefix("::ffff:") for ip in addresses_in_use()} - {"::1"} == {"127.0.0.1"}
        cluster.kill_last_node()
        campaign.send_signal(signal.SIGCONT)
        [summary] = map(json.loads, campaign.communicate()[0].splitlines())
    finally:
        campaign.kill()
    assert (campaign.returncode, summary["graphs"], summary["faults"]) == (0, 24, 0)
    with contextlib.closing(sqlite3.connect(tmp_path / FILE)) as store:
        numbers = [number for [number] in store.execute("SELECT number FROM trials")]
    assert sorted(numbers) == list(range(24))


def test_a_wrong_address_is_refused_at_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    assert (
        "no Ray cluster answers"
        in cli("fuzz", "--ray", address, "--out", tmp_path, status=2).stderr
    )
    assert "HOST:PORT" in cli("fuzz", "--ray", "auto", "--out", tmp_path, status=2).stderr
