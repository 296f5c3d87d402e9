"""No cache outlives the build of TVM that filled it, or serves a damaged entry."""

import concurrent.futures
import os
import shlex
import subprocess

import optimize_graphs as graphs
import pytest
from real_relay import require_relay

import relay_gym
from relay_gym.compilers.backends import Pipeline, get_backend
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.oracle import check
from relay_gym.compilers.runtime.pool import LocalPool, use_pool
from relay_gym.compilers.tuning.loop_space import LoopSpace
from relay_gym.compilers.tuning.measurer import Measurer, find_machine

GRAPH = relay_gym.parse("def @main(%x: Tensor[(8), float32]) { nn.relu(%x) }")
BROKEN_RUN = """
from tvm.contrib import graph_executor
graph_executor.GraphModule.run = lambda self: 1 / 0
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_GYM_CACHE", str(tmp_path / "cache"))
    with use_pool(LocalPool(2)) as pool:
        yield pool


def measurer(graph=GRAPH):
    return Measurer(LoopSpace(graph, "relax", find_machine("native", 1), ()))


@pytest.mark.slow
def test_a_rebuilt_tvm_of_the_same_version_is_asked_again(cache, tmp_path, monkeypatch):
    require_relay()
    python = get_backend("relay").interpreter()
    where = "import importlib.util as u; print(u.find_spec('tvm').submodule_search_locations[0])"
    installed = subprocess.check_output([python, "-c", where], text=True).strip()
    (own := tmp_path / "tvm").mkdir()
    for entry in os.scandir(installed):
        if entry.name not in ("__init__.py", "__pycache__"):
            (own / entry.name).symlink_to(entry.path)
    with open(f"{installed}/__init__.py") as file:
        (own / "__init__.py").write_text(source := file.read())
    script, command = tmp_path / "python", ["env", f"PYTHONPATH={tmp_path}", python]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("RELAY_GYM_RELAY_PYTHON", str(script))
    first = check(GRAPH, Pipeline("relay"))
    cache.close()
    assert (first.verdict, first) == ("ok", check(GRAPH, Pipeline("relay")))
    cache.close()
    (own / "__init__.py").write_text(source + BROKEN_RUN)
    assert check(GRAPH, Pipeline("relay")).verdict == "run-error"


@pytest.mark.slow
def test_a_damaged_kernel_is_compiled_again(tmp_path):
    assert measurer().check(Plan()).compiled == 1
    for pattern, size in [("*.so", 3000), ("*.so", 0), ("*.o", 100)]:
        [path] = tmp_path.rglob(pattern)
        os.truncate(path, size)
        found = measurer().check(Plan())
        assert (found.verdict, found.compiled) == ("ok", 1)
    assert measurer().check(Plan()).compiled == 0
    assert measurer().library(Plan()).startswith(b"\x7fELF")


@pytest.mark.slow
def test_threads_agree_on_the_time_of_each_plan_and_of_the_baseline():
    plans = [Plan(), Plan(passes=("FuseOps",))] * 3
    with concurrent.futures.ThreadPoolExecutor(len(plans)) as threads:
        found = list(threads.map(measurer(graphs.dense()).measure, plans))
    assert found == found[:2] * 3
    assert found[0].baseline_seconds == found[1].baseline_seconds > 0
