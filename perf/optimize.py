"""Optimize-v1 beside other runtimes, searches and agents.

Every program gets all cores, and has passed the check against the reference. The programs of a row
are timed in turns, and the fastest sample counts. A mean of ratios is geometric. Each search starts
with an empty cache.
"""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import optimize_peers as runtimes
from optimize_peers import THREADS, side_by_side
from peers import report, run_parts

import relay_gym
from relay_gym.agents.scoring import score
from relay_gym.agents.tuning import tune
from relay_gym.agents.tuning.model import Model, shipped
from relay_gym.agents.tuning.players import player
from relay_gym.agents.tuning.ranker import Ranker
from relay_gym.agents.tuning.search import guide_of
from relay_gym.benchmarks import Benchmark, get_dataset
from relay_gym.compilers.runtime.pool import LocalPool, use_pool
from relay_gym.compilers.tuning.loop_space import LoopSpace
from relay_gym.compilers.tuning.measurer import Measurer
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled import rules
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.envs.optimize import OptimizeEnv, TiledOptimizeEnv

mean = statistics.geometric_mean
TARGETS = {"this CPU": "native", "AVX2": "llvm -mcpu=haswell", "SSE": "llvm -mcpu=nehalem"}
RELEASE = "7c111d1"
FOR_METASCHEDULE = "resnet50-strided-28", "inception-3x3-35", "convnext-expand-14"


def kernels(quick: bool) -> list[Benchmark]:
    """OPTIMIZE_SPLIT=valid is for choosing between designs."""
    found = list(get_dataset("kernels-v1").split(os.environ.get("OPTIMIZE_SPLIT", "test")))
    return found[:1] if quick else found


def started(kind: Any, benchmark: Any, **options: Any) -> Any:
    env = kind(benchmark, threads=THREADS, **options)
    env.reset()
    return env


def program_of(draft: Any) -> runtimes.Starter:
    assert draft.measurer.check(draft.plan).verdict == "ok"
    return runtimes.library(draft.measurer.library(draft.plan), draft.measurer.arguments)


def plan_of(env: Any, agent: Any) -> Any:
    return env.draft.follow(guide_of(agent, env)).plan


def milliseconds(times: Mapping[str, float], *names: str) -> str:
    return ", ".join(f"{name} {1e3 * times[name]:.3g} ms" for name in names)


@contextlib.contextmanager
def empty_cache() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ["RELAY_GYM_CACHE"] = folder
        with use_pool(LocalPool()):
            yield Path(folder)


def command(*arguments: object) -> tuple[bytes, float]:
    """The library that `relay-gym optimize` writes, and the seconds that the command takes."""
    with tempfile.TemporaryDirectory() as folder:
        spent = _run(*arguments, "--out", folder)
        return Path(folder, "library.so").read_bytes(), spent


def _run(*arguments: object) -> float:
    with empty_cache():
        words = sys.executable, "-m", "relay_gym.cli", "optimize", *map(str, arguments)
        start = time.monotonic()
        done = subprocess.run(words, capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr
        return time.monotonic() - start


def models(quick: bool) -> None:
    """The library that `relay-gym optimize` writes, beside ONNX Runtime and OpenVINO in float32.

    The four built-in models were used to design the kernels. MiniLM (128 tokens, from its published
    ONNX file) was read to see what must fuse, and no choice was made on its times.
    """
    seconds, gains, waits = 2 if quick else 60, {}, {}
    for name in ("bert-layer",) if quick else (*runtimes.MODELS, "minilm"):
        path, feed = runtimes.exported(name)
        sizes = runtimes.sizes_of(feed)
        source = path if sizes else f"benchmark://models-v0/{name}"
        dims = [f"--dim={dim}={size}" for dim, size in sizes.items()]
        made = {t: command(source, *dims, "--seconds", t) for t in (0, seconds)}
        waits[name] = made[0][1], made[seconds][1]
        env = started(TiledOptimizeEnv, relay_gym.load(path, dims=sizes) if sizes else source)
        arguments = [feed.get(v.name, feed.get("x")) for v in env.benchmark.graph.inputs]
        programs = {
            "searched": runtimes.library(made[seconds][0], arguments),
            "pretrained": runtimes.library(made[0][0], arguments),
            "heuristic": program_of(env.draft.follow(State.heuristic)),
            "ONNX Runtime": runtimes.onnx_runtime(path, feed),
            "OpenVINO": runtimes.openvino(path, feed),
        }
        np.testing.assert_allclose(
            programs["searched"]()()[0].numpy(), programs["OpenVINO"]()()[0], atol=1e-3
        )
        times = side_by_side(programs, rounds=2 if quick else 30)
        gains[name] = [times[peer] / times["searched"] for peer in ("ONNX Runtime", "OpenVINO")]
        ours = milliseconds(times, "pretrained", "heuristic")
        report(
            f"{name} after {seconds} s",
            f"{1e3 * times['searched']:.3g} ms; with no search: {ours}",
            "no slower than ONNX Runtime",
            gains[name][0] >= 1,
            milliseconds(times, "ONNX Runtime", "OpenVINO"),
        )
    gains.pop("minilm", None)
    first, second = (mean(column) for column in zip(*gains.values(), strict=True))
    what = "Speed of the built-in models over"
    report(f"{what} ONNX Runtime", f"{first:.2f}x", "1.25x", first >= 1.25, runtimes.versions())
    report(f"{what} OpenVINO", f"{second:.2f}x", "", None)
    for name, (none, some) in waits.items():
        target, met = f"the search adds at most {1.2 * seconds:g} s", some - none <= 1.2 * seconds
        spent = f"{none:.1f} s with `--seconds 0`, {some:.1f} s with `--seconds {seconds}`"
        report(f"The command for {name}, with `--out`", spent, target, met)


def waiting(quick: bool) -> None:
    """`relay-gym optimize --seconds 0` from start to exit, beside the first release's.

    They take turns three times, and the medians count.
    """
    uri = f"benchmark://models-v0/{'mlp' if quick else 'resnet18'}"
    with tempfile.TemporaryDirectory() as folder:
        root, tree, target = Path(__file__).parents[1], Path(folder, "tree"), Path(folder, "site")
        tree.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=root)
        subprocess.run(["tar", "x"], input=archive, cwd=tree, check=True)
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, tree
        subprocess.run(pip, check=True, capture_output=True)
        ours, theirs = [], []
        for _ in range(1 if quick else 3):
            ours.append(_run(uri, "--seconds", 0))
            with mock.patch.dict(os.environ, PYTHONPATH=str(target)):
                theirs.append(_run(uri, "--seconds", 0))
    met = statistics.median(ours) <= max(10, statistics.median(theirs) / 3)
    said, peer = (
        f"{statistics.median(runs):.1f} s ({min(runs):.1f} to {max(runs):.1f})"
        for runs in (ours, theirs)
    )
    target = "10 s, or a third of the peer's"
    report(uri.rpartition("/")[2], said, target, met, f"{RELEASE}: {peer}")


def agents(quick: bool) -> None:
    """The held-out kernels of `kernels-v1`, with no measurement.

    `pretrained` is the ranker's pick among the policy's candidates. Neither was trained on vectors
    as narrow as SSE's. All three targets run on this CPU.
    """
    model = shipped()
    players = {
        "heuristic": player(rules.by_rules),
        "pretrained": player(model.tiling),
        "the policy alone": player(model.sample),
    }
    for label, target in TARGETS.items():
        gains: dict[str, list[float]] = {}
        for benchmark in kernels(quick):
            env = started(TiledOptimizeEnv, benchmark, target=target)
            plans = [plan_of(env, agent) for agent in players.values()]
            measurer, distinct = env.draft.measurer, list(dict.fromkeys(plans))
            assert all(measurer.check(plan).verdict == "ok" for plan in distinct)
            fastest = np.min([measurer.time_plans(distinct) for _ in range(6)], 0)
            times = [fastest[distinct.index(plan)] for plan in plans]
            gains[benchmark.uri.rpartition("/")[2]] = [times[0] / each for each in times[1:]]
        both, alone = (mean(column) for column in zip(*gains.values(), strict=True))
        order = sorted(gains, key=gains.__getitem__)
        ends = " to ".join(f"{gains[name][0]:.2f}x ({name})" for name in (order[0], order[-1]))
        measured = f"{both:.2f}x, from {ends}; the policy alone {alone:.2f}x"
        target, met = ("1.1x", both >= 1.1) if target == "native" else ("", None)
        report(f"Speed of `pretrained`, {label}", measured, target, met, "`heuristic`: 1x")
        if target:
            each = ", ".join(f"{name} {pair[0]:.2f}" for name, pair in gains.items())
            report("The same for each kernel", each, "", None)


class Unlearned(Model):
    """The same search, from the rules' tiling and with their count of cycles for a ranker."""

    def __init__(self) -> None:
        super().__init__(Ranker(), {})

    def sample(self, profile: Any, cpu: Any, values: Any = (), rng: Any = None) -> Any:
        return rules.by_rules(profile, cpu, values)

    def tiling(self, profile: Any, cpu: Any, values: Any = ()) -> Any:
        return self.sample(profile, cpu, values)


@contextlib.contextmanager
def counting() -> Iterator[list[object]]:
    """The candidates that searches time, each as often as it is timed."""
    timed: list[object] = []

    def counted(kind: type, name: str, position: int) -> Any:
        method = getattr(kind, name)

        def call(*arguments: Any) -> Any:
            timed.extend(arguments[position])
            return method(*arguments)

        return mock.patch.object(kind, name, call)

    with (
        counted(Measurer, "time_plans", 1),
        counted(LoopSpace, "time_kernel", 2),
        counted(TiledSpace, "time_kernel", 2),
    ):
        yield timed


def measurements(quick: bool) -> None:
    """Every fourth held-out kernel. v0's search runs for 20 s, and its measurements are counted.

    v1's search gets a quarter of them. v1 also has the wider space, so a third search shows the
    model's own part: it has v1's space, the rules in place of the shipped model, and all of them.
    """
    gains = []
    for benchmark in kernels(quick)[::4]:
        with empty_cache(), counting() as timed:
            old = tune(started(OptimizeEnv, benchmark), 2 if quick else 20)
            programs, counts = {"v0": program_of(old.draft)}, {"v0": len(timed)}
        for name, model, share in ("v1", shipped(), 4), ("rules", Unlearned(), 1):
            with empty_cache(), counting() as timed:
                env = started(TiledOptimizeEnv, benchmark, baseline="heuristic")
                most = counts["v0"] / share - 10  # A race and the last comparison still follow.
                best = tune(env, 600, model=model, stop=functools.partial(_has, timed, most))
                programs[name], counts[name] = program_of(best.draft), len(timed)
        times = side_by_side(programs, rounds=4)
        gains.append([times[name] / times["v1"] for name in ("v0", "rules")])
        said = {name: f"{1e3 * times[name]:.3g} ms after {counts[name]}" for name in times}
        peers = f"v0: {said['v0']}; v1 by the rules: {said['rules']}"
        report(benchmark.uri.rpartition("/")[2], said["v1"], "", None, peers)
    first, second = (mean(column) for column in zip(*gains, strict=True))
    what = "With a quarter of the measurements: speed over"
    report(f"{what} v0's search", f"{first:.2f}x", "1x", first >= 1)
    report(f"{what} v1's search by the rules", f"{second:.2f}x", "", None)


def _has(timed: list[object], most: float) -> bool:
    return len(timed) >= most


def metaschedule(quick: bool) -> None:
    """30 s of our search beside TVM's MetaSchedule with 1,000 trials, on three test kernels.

    MetaSchedule gets v0's graph passes, weights that are repacked at compile time, and our
    stopwatch. It evolves 96 candidates twice for each 50 trials; its default of 512 and four times
    would take half an hour a kernel.
    """
    seconds, trials = (2, 16) if quick else (30, 1000)
    for name in FOR_METASCHEDULE[: 1 if quick else None]:
        uri, script = f"benchmark://kernels-v1/{name}", "optimize_metaschedule.py"
        ours, _ = command(uri, "--seconds", seconds)
        with empty_cache() as folder:
            draft = tune(started(OptimizeEnv, uri), 0).draft
            options = uri, trials, THREADS, draft.space.machine.target, folder / "theirs.so"
            words = sys.executable, Path(__file__).with_name(script), *options, *draft.plan.passes
            start = time.monotonic()
            done = subprocess.check_output([*map(str, words)], text=True).splitlines()[-1]
            spent, theirs = time.monotonic() - start, (folder / "theirs.so").read_bytes()
            libraries = {"ours": ours, "MetaSchedule": theirs}
            arguments = draft.measurer.arguments
            times = side_by_side({k: runtimes.library(v, arguments) for k, v in libraries.items()})
        peer = f"{milliseconds(times, 'MetaSchedule')} after {done} trials in {spent:.0f} s"
        met = times["ours"] <= times["MetaSchedule"]
        report(name, f"{1e3 * times['ours']:.3g} ms after {seconds} s", "no slower", met, peer)


def scoreboard(quick: bool) -> None:
    """`relay-gym score` on the test split, with one timing of each program."""
    options, episodes = {"baseline": "heuristic"}, len(kernels(quick))
    for each in score("Optimize-v1", ["random", "pretrained"], episodes, options=options):
        speeds = (2**x for x in (each.mean_return, each.low, each.high))
        measured = "{:.3g}x (95%: {:.3g} to {:.3g})".format(*speeds)
        report(f"Speed of `{each.agent}`", measured, "", None, "`heuristic`: 1x")


def noise(quick: bool) -> None:
    """`pretrained` is timed ten times against the heuristic, where their test programs differ."""
    rewards = []
    for benchmark in kernels(quick):
        env = started(TiledOptimizeEnv, benchmark)
        plans = [plan_of(env, player(f)) for f in (shipped().tiling, rules.by_rules)]
        if quick or plans[0] != plans[1]:
            own, baseline = np.log2([env.draft.measurer.time_plans(plans) for _ in range(10)]).T
            rewards += list(baseline - own - np.median(baseline - own))
    low, high = np.quantile(rewards, [0.05, 0.95])
    spread = f"{low:.2f} to {high:.2f} in nine of ten; deviation {np.std(rewards):.2f}"
    report(f"Reward about its median, {len(rewards)} timings", spread, "", None)


if __name__ == "__main__":
    with empty_cache():
        parts = models, waiting, agents, scoreboard, measurements, metaschedule, noise
        run_parts(__doc__, {part.__name__: part for part in parts})
