"""GraphBuild-v0: the default training run, exact masks, the cost of a step, and worker recovery."""

from __future__ import annotations

import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import gymnasium
import numpy as np
from forking import measure_peer
from peers import report, run_parts

import relay_gym
from relay_gym.compilers.backends.relax import register_pass
from relay_gym.compilers.backends.running import infer_types, rewriting_passes
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.graph.ir import Graph


def masked_random_graph(env: Any, seed: int) -> Graph:
    """Uniform choices, except that it never finishes early."""
    rng = np.random.default_rng(seed)
    env.reset(seed=seed)
    while env.choice:
        env.step(1 + int(rng.choice(np.flatnonzero(env.action_masks()[1:]))))
    return env.graph


def accepted(graph: Graph, backend: str) -> bool:
    """Whether TVM infers the type that we do for every result, inner ones too."""
    results = tuple(value for node in graph.nodes for value in node.outputs)
    outcome = infer_types(Graph(graph.values, graph.nodes, results), backend)
    inferred = [(tuple(shape), dtype) for shape, dtype in outcome.value or ()]
    return inferred == [value.type for value in results]


def training(quick: bool) -> None:
    """The mean return is the number of passes that rewrite the graph, on 100 unseen episodes."""
    for seed in range(1 if quick else 3):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "relay_gym.cli", "train", "--out", folder, "--json"]
            command += ["--env", "GraphBuild-v0"]
            command += ["--seed", str(seed), *(["--steps", "8000", "--episodes", "20"] * quick)]
            began = time.perf_counter()
            run = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
            minutes = (time.perf_counter() - began) / 60
        ratio, distinct = run["mean_return"] / run["baseline_return"], run["distinct_share"]
        report(
            f"`train`, seed {seed}",
            f"return {run['mean_return']:.2f} ({ratio:.2f} times), "
            f"{distinct:.1%} distinct, {minutes:.1f} min",
            "2 times, 90%, 10 min",
            ratio >= 2 and distinct >= 0.9 and minutes <= 10,
            f"uniform policy {run['baseline_return']:.2f}",
        )


def types(quick: bool) -> None:
    count, env = 300 if quick else 10_000, gymnasium.make("relay_gym/GraphBuild-v0")
    with concurrent.futures.ThreadPoolExecutor(current_pool().size) as threads:
        jobs = [
            threads.submit(accepted, masked_random_graph(env, n), "relax") for n in range(count)
        ]
    good = sum(job.result() for job in jobs)
    name = "masked-random graphs on whose every shape Relax agrees"
    report(name, f"{good:,} of {count:,}", "all", good == count)


def step(quick: bool) -> None:
    theirs = measure_peer(quick=True)[0]
    env: Any = gymnasium.make("relay_gym/GraphBuild-v0")
    rng, total, steps = np.random.default_rng(0), 0.0, 10_000 if quick else 100_000
    env.reset(seed=0)
    mask = env.action_masks()
    for _ in range(steps):
        action = int(rng.choice(np.flatnonzero(mask)))
        began = time.perf_counter()
        over = env.step(action)[2]
        mask = env.action_masks()
        total += time.perf_counter() - began
        if over:
            env.reset()
            mask = env.action_masks()
    ours = total / steps
    measured = f"{ours * 1e6:.0f} us, {ours / theirs:.3f} of the peer"
    peer = f"CompilerGym's empty step {theirs * 1e3:.2f} ms"
    report(
        "a step with observation, mask and `diversity`", measured, "0.1", ours <= theirs / 10, peer
    )


def recovery(quick: bool) -> None:
    graph = relay_gym.parse("def @main(%x: Tensor[(2), float32]) { nn.relu(%x) }")
    register_pass("Abort", lambda module: os.abort())
    waits = []
    for _ in range(5 if quick else 30):
        assert rewriting_passes(graph, passes=["Abort"]).verdict == "crash"
        began = time.perf_counter()
        infer_types(graph).unwrap()
        waits.append(time.perf_counter() - began)
    measured = f"{statistics.median(waits) * 1e3:.0f} ms, at worst {max(waits) * 1e3:.0f} ms"
    report("from a crash to the next finished job", measured, "300 ms", max(waits) <= 0.3)


if __name__ == "__main__":
    run_parts(__doc__, {"step": step, "recovery": recovery, "types": types, "training": training})
