"""Fork and step beside CompilerGym, very many forks, and memory over very many episodes."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from peers import median_seconds, report, run_parts

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.wrappers import CycleOverBenchmarks, IterateOverBenchmarks

ENV_ID = "relay_gym/GraphBuild-v0"
GRAPHS = get_dataset("generator://constrained-v0")


def mean_step_seconds(env: Any, choose: Callable[[], int], steps: int) -> float:
    """Resets and the choice of actions are not timed."""
    total = 0.0
    env.reset()
    for _ in range(steps):
        action = choose()
        start = time.perf_counter()
        result = env.step(action)
        total += time.perf_counter() - start
        if any(result[2:-1]):
            env.reset()
    return total / steps


def fork_seconds(env: Any, repeats: int) -> float:
    twins = []
    seconds = median_seconds(lambda: twins.append(env.fork()), repeats)
    for twin in twins:
        twin.close()
    return seconds


def measure_peer(quick: bool) -> tuple[float, float, float]:
    """A step, a fork as CompilerGym does it, and a fork that starts no process."""
    with tempfile.TemporaryDirectory() as folder:
        for name in "CACHE", "SITE_DATA", "TRANSIENT_CACHE":
            os.environ[f"COMPILER_GYM_{name}"] = f"{folder}/{name}"
        sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
        service = importlib.import_module("compilergym_service")
        with service.make(service.launcher(folder)) as env:
            step = mean_step_seconds(env, env.action_space.sample, 500 if quick else 5000)
            env.reset()
            env.step(0)
            with service.make(service.address(env)) as client:
                client.reset()
                client.step(0)
                return step, fork_seconds(env, 2 if quick else 9), fork_seconds(client, 20)


def speed(quick: bool) -> None:
    """GraphBuild-v0 under a wrapper, in the middle of an episode on 32 operators. The peer is a
    small service that does no compiler work, so its figures are the cost of CompilerGym itself.
    The second fork is the fair one: the first starts a process, which also imports relay-gym.
    """
    their_step, their_fork, their_light_fork = measure_peer(quick)
    env = CycleOverBenchmarks(gymnasium.make(ENV_ID), [GRAPHS[index] for index in range(8)])
    rng = np.random.default_rng(0)

    def choose() -> int:
        return int(rng.choice(np.flatnonzero(env.action_masks())))

    env.reset(seed=0)
    step = mean_step_seconds(env, choose, 5000 if quick else 50_000)
    mean_step_seconds(env, choose, 50)
    fork = fork_seconds(env, 2000)
    for name, ours, theirs, target in (
        ("fork", fork, their_fork, 1000),
        ("fork, where the peer's service is already running", fork, their_light_fork, None),
        ("step", step, their_step, 10),
    ):
        report(
            name,
            f"{ours * 1e6:.0f} µs, {theirs / ours:,.0f} times faster",
            f"{target:,} times" if target else "",
            theirs / ours >= target if target else None,
            f"CompilerGym {theirs * 1e3:,.1f} ms",
        )


def forks(quick: bool) -> None:
    count = 10_000 if quick else 100_000
    for name, chain in ("forks of one parent", False), ("forks in a chain", True):
        env = IterateOverBenchmarks(gymnasium.make(ENV_ID), GRAPHS.benchmark_uris())
        env.reset(seed=0)
        env.step(int(np.flatnonzero(env.action_masks())[-1]))
        family, start = [env], time.perf_counter()
        for _ in range(count):
            family.append(relay_gym.fork(family[-1] if chain else env))
        seconds = time.perf_counter() - start
        works = family[-1].state == env.state and family[-1].reset()[1] == env.reset()[1]
        report(f"{count:,} {name}, all alive", f"{seconds:.1f} s", "they work", works)


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def memory(quick: bool) -> None:
    """Each episode has a new benchmark from an iterator, and a fork that is dropped."""
    episodes = 1000 if quick else 100_000
    env = IterateOverBenchmarks(gymnasium.make(ENV_ID, max_ops=2), GRAPHS.benchmark_uris())
    rng, sizes = np.random.default_rng(0), []
    env.reset(seed=0)
    for episode in range(1, episodes + 1):
        env.fork()
        while not env.step(int(rng.choice(np.flatnonzero(env.action_masks()))))[2]:
            pass
        env.reset()
        if episode in (episodes // 2, episodes):
            sizes.append(resident_megabytes())
    report(
        f"memory over {episodes:,} episodes",
        f"{sizes[0]:.0f} MB half-way, {sizes[1]:.0f} MB at the end",
        "flat (within 5%)",
        None if quick else sizes[1] <= 1.05 * sizes[0],  # Bounded caches take long to fill.
    )


if __name__ == "__main__":
    # Memory comes first, while no freed memory can hide growth.
    run_parts(__doc__, {part.__name__: part for part in (memory, forks, speed)})
