"""How cost grows with workers, with Ray and with the size of a graph, and two fixed costs."""

from __future__ import annotations

import concurrent.futures
import functools
import importlib
import itertools
import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from peers import median_seconds, report, run_parts

import relay_gym
from relay_gym.compilers.backends.relax import register_pass
from relay_gym.compilers.backends.running import infer_types, rewriting_passes
from relay_gym.compilers.oracle import check
from relay_gym.compilers.runtime.pool import LocalPool, Pool, use_pool
from relay_gym.compilers.runtime.ray_pool import RayPool
from relay_gym.graph.generators import generate
from relay_gym.graph.ir import Graph
from relay_gym.graph.reference import random_inputs


def graphs_per_second(pool: Pool, graphs: list[Graph]) -> float:
    """The full check of each graph, once every worker has started."""
    checker = functools.partial(check, cache=False)
    with use_pool(pool), concurrent.futures.ThreadPoolExecutor(pool.size) as threads:
        list(threads.map(checker, graphs[:4]))
        began = time.perf_counter()
        list(threads.map(checker, graphs))
        return len(graphs) / (time.perf_counter() - began)


def workers(quick: bool) -> None:
    """The pools take turns on the same 8-operator graphs, since a shared machine's speed drifts.

    Ray runs only during its own turns.
    """
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    ray_cluster = importlib.import_module("ray_cluster").ray_cluster
    graphs = [sample.graph for sample in itertools.islice(generate(max_ops=8), 8 if quick else 60)]
    rounds = []
    for _ in range(1 if quick else 3):
        local = [graphs_per_second(LocalPool(size), graphs) for size in (1, 2)]
        with ray_cluster(nodes=2) as cluster:
            rounds.append((*local, graphs_per_second(RayPool(cluster.address), graphs)))
    one, two, on_ray = map(statistics.harmonic_mean, zip(*rounds, strict=True))
    each = ", ".join(f"{b / a:.2f}" for a, b, _ in rounds)
    measured = f"{two:.2f} graphs/s, {two / one:.2f} times ({each})"
    report("two workers", measured, "1.8 times", two >= 1.8 * one, f"one worker {one:.2f}")
    each = ", ".join(f"{b / c - 1:+.1%}" for _, b, c in rounds)
    measured = f"{on_ray:.2f} graphs/s, {two / on_ray - 1:+.1%} time ({each})"
    peer = f"two local workers {two:.2f}"
    report("two Ray nodes of one CPU", measured, "under +10%", two / on_ray < 1.1, peer)


def masked_random_graph(env: Any, seed: int) -> Graph:
    """Uniform choices, except that it never finishes early."""
    rng = np.random.default_rng(seed)
    env.reset(seed=seed)
    while env.choice:
        env.step(1 + int(rng.choice(np.flatnonzero(env.action_masks()[1:]))))
    return env.graph


def size(quick: bool) -> None:
    def jobs(ops: int) -> dict[str, Any]:
        env = gymnasium.make("relay_gym/GraphBuild-v0", max_ops=ops)
        graphs = [next(generate(max_ops=ops, seed=seed)).graph for seed in range(640 // ops)]
        texts = [relay_gym.to_relay(graph) for graph in graphs]
        return {
            "an episode": lambda n: masked_random_graph(env, n),
            "generating": lambda n: next(generate(max_ops=ops, seed=n)),
            "printing": lambda n: relay_gym.to_relay(graphs[n]),
            "parsing": lambda n: relay_gym.parse(texts[n]),
            "the reference": lambda n: relay_gym.evaluate(graphs[n], random_inputs(graphs[n])),
        }

    def costs(job: Any, ops: int) -> tuple[float, float]:
        """For each operator. Each graph is handled alone, so the peak is that of one."""
        seconds = median_seconds(lambda: [job(n) for n in range(640 // ops)], 2 if quick else 7)
        tracemalloc.start()
        job(0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds / 640, peak / ops

    small, large = jobs(32), jobs(320)
    for name in small:
        (time_32, memory_32), (time_320, memory_320) = (
            costs(small[name], 32),
            costs(large[name], 320),
        )
        ratios = time_320 / time_32, memory_320 / memory_32
        measured = f"time {ratios[0]:.2f} times, memory {ratios[1]:.2f} times"
        peer = f"at 32: {time_32 * 1e6:.0f} us, {memory_32 / 1e3:.1f} kB"
        report(f"{name}, for each of 320 operators", measured, "2 times", max(ratios) <= 2, peer)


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


def start_up(quick: bool) -> None:
    def seconds(*arguments: str) -> float:
        return median_seconds(lambda: subprocess.check_output([sys.executable, *arguments]), 7)

    ours, peer = seconds("-m", "relay_gym.cli", "--help"), seconds("-c", "import gymnasium")
    report(
        "`relay-gym --help`",
        f"{ours:.2f} s",
        "0.5 s",
        ours < 0.5,
        f"importing Gymnasium {peer:.2f} s",
    )


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (start_up, size, workers, recovery)})
