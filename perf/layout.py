"""TpuGraphs: the cost model against ridge, unseen graphs, and a file of the largest size."""

from __future__ import annotations

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import torch
from peers import median_seconds, report, run_parts
from scipy.stats import rankdata

from relay_gym.agents import cost_model, runs
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.training import train
from relay_gym.benchmarks import tpugraphs
from relay_gym.benchmarks.tpugraphs import Measurements, kendall_tau
from relay_gym.envs.layout import LayoutEnv
from relay_gym.graph.ir import Array

SHARED = Path(__file__).resolve().parents[2] / "shared" / "tpugraphs"
REAL_GRAPHS = (
    "derived/cleaned_alexnet.npz",
    "npz/layout/xla/default/train/unet3d.npz",
    "npz/layout/xla/default/valid/unet_3d.4x4.bf16.npz",
)
ONE_GRAPH = cost_model.Settings(width=16, layers=1, steps=800)
RIDGE_PENALTIES = (1e-6, 1e-4, 0.01, 0.1, 1.0, 10.0)

PLAY = """
import re, sys, time, gymnasium, relay_gym
from relay_gym.benchmarks import get_benchmark
env = gymnasium.make("relay_gym/Layout-v0").unwrapped
env.reset(seed=0)
start = time.perf_counter()
env.reset(benchmark=sys.argv[1])
first = time.perf_counter() - start
for _ in range(50):
    env.reset()
    env.multistep(range(16))
print(first, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def one_hot_layouts(graph: Measurements) -> Array:
    """A column for each layout that a node takes."""
    columns = []
    for settings in graph.configs(slice(None)).transpose(1, 0, 2):
        codes = np.unique(settings, axis=0, return_inverse=True)[1].ravel()
        columns.append(np.eye(codes.max() + 1)[codes])
    return np.hstack(columns)


def ridge_taus(features: Array, runtimes: Array, seen: Array, unseen: Array) -> list[float]:
    """The held-out tau for each penalty, regressing on ranks, on logarithms and on times."""
    centred = features[seen] - features[seen].mean(0)
    taus = []
    times = runtimes[seen] / runtimes[seen].min()
    for target in (rankdata(times), np.log(times), times):
        for penalty in RIDGE_PENALTIES:
            gram = centred.T @ centred + penalty * np.eye(centred.shape[1])
            weights = np.linalg.solve(gram, centred.T @ (target - target.mean()))
            taus.append(kendall_tau(features[unseen] @ weights, runtimes[unseen]))
    return taus


def against_ridge(path: Path, splits: int) -> None:
    """Ridge gets its best penalty in hindsight. The model never sees a held-out run time."""
    graph = tpugraphs.read(path)
    features = one_hot_layouts(graph)
    ours, theirs = [], []
    for seed in range(splits):
        order = np.random.default_rng(seed).permutation(graph.num_configs)
        seen, unseen = np.split(order, [min(500, graph.num_configs // 2)])
        known = graph.runtimes.copy()
        known[unseen] = np.nan
        model = cost_model.fit(
            [dataclasses.replace(graph, runtimes=known)], dataclasses.replace(ONE_GRAPH, seed=seed)
        )
        ours.append(kendall_tau(model.scores(graph, unseen), graph.runtimes[unseen]))
        theirs.append(ridge_taus(features, graph.runtimes, seen, unseen))
    on_ranks, on_times = np.split(np.array(theirs), [len(RIDGE_PENALTIES)], axis=1)
    for name, variants in ("ranks", on_ranks), ("run times", on_times):
        ridge = variants[:, variants.mean(0).argmax()]
        report(
            f"cost model on {path.stem} (TPU), {splits} splits",
            f"tau {np.mean(ours):.3f}, ahead in {(ours > ridge).sum()}",
            f"above ridge on {name}",
            bool(np.mean(ours) > ridge.mean()),
            f"ridge on {name} {ridge.mean():.3f}",
        )


def on_unseen_graphs(folder: Path, seeds: int, quick: bool) -> None:
    uri = f"tpugraphs://{tpugraphs.SHIPPED}"
    seen, unseen = (tpugraphs.find_files(uri, split=split) for split in ("train", "test"))
    models, agents, uniform = [], [], []
    for seed in range(seeds):
        model = cost_model.fit(seen, cost_model.Settings(seed=seed, steps=200 if quick else 1000))
        results = list(cost_model.evaluate(model, unseen))
        models.append(cost_model.mean_metrics(results)["kendall_tau"])
        train(runs.Settings.of("layout", 3000 if quick else None, seed), folder / str(seed))
        played = evaluate_run(folder / str(seed))
        agents.append(played["mean_return"])
        uniform.append(played["baseline_return"])
    for name, taus, target in ("cost model", models, 0.6), ("trained agent", agents, 0.4):
        report(
            f"{name} on unseen graphs (CPU), {seeds} seeds",
            f"tau {np.mean(taus):.2f} ({min(taus):.2f} to {max(taus):.2f})",
            f"at least {target}",
            bool(np.mean(taus) >= target),
            f"random order {np.mean(uniform):.2f}",
        )


def write_large_file(path: Path, configs: int) -> None:
    """A file like the largest upstream: 43,615 nodes, of which 2,251 take one of a few layouts."""
    rng = np.random.default_rng(0)
    nodes, configurable = 43_615, 2_251
    consumers = rng.integers(1, nodes, 73_000)
    np.savez_compressed(
        path,
        node_feat=rng.integers(512, size=(500, 140))[rng.integers(500, size=nodes)].astype("f4"),
        node_opcode=rng.integers(120, size=nodes, dtype=np.uint8),
        edge_index=np.stack([consumers, (consumers - rng.integers(1, 50, 73_000)).clip(0)], 1),
        node_config_ids=np.sort(rng.choice(nodes, configurable, replace=False)),
        node_splits=np.array([[0, nodes]]),
        config_runtime=rng.integers(10**8, 10**9, configs),
    )
    layouts = np.full((8, 3, 6), -1, np.float32)
    layouts[..., :2] = [[rng.permutation(4)[:2] for _ in range(3)] for _ in range(8)]
    header = {"descr": "<f4", "fortran_order": False, "shape": (configs, configurable, 18)}
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive,
        archive.open("node_config_feat.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for _ in range(configs):
            member.write(layouts[rng.integers(8, size=configurable)].tobytes())


def on_a_large_file(path: Path, configs: int) -> None:
    write_large_file(path, configs)

    def play() -> list[float]:
        printed = subprocess.check_output([sys.executable, "-c", PLAY, path], text=True)
        return [float(word) for word in printed.split()]

    convert_seconds, kilobytes = play()
    start = time.perf_counter()
    size = sum(array.nbytes for array in dict(np.load(path)).values())
    load_seconds = time.perf_counter() - start
    report(
        f"convert and play a ({configs}, 2251, 18) file of {path.stat().st_size / 1e6:.0f} MB",
        f"{kilobytes * 1024 / 1e6:.0f} MB, converted in {convert_seconds:.1f} s",
        "under 500 MB",
        kilobytes * 1024 < 500e6,
        f"np.load holds {size / 1e6:.0f} MB",
    )
    env = LayoutEnv(path)
    resets = {"reset": median_seconds(env.reset, 20), "first reset of a process": play()[0]}
    for name, seconds in resets.items():
        report(
            f"{name} on that file, cached",
            f"{seconds * 1e3:.1f} ms, {load_seconds / seconds:.0f} times faster",
            "100 times faster",
            load_seconds >= 100 * seconds,
            f"dict(np.load) {load_seconds:.2f} s",
        )


def main() -> None:
    def large(quick: bool) -> None:
        on_a_large_file(Path(scratch, "large.npz"), 1000 if quick else 10_760)

    def unseen(quick: bool) -> None:
        on_unseen_graphs(Path(scratch), 1 if quick else 3, quick)

    def ridge(quick: bool) -> None:
        for name in REAL_GRAPHS[1:2] if quick else REAL_GRAPHS:
            if (SHARED / name).exists():
                against_ridge(SHARED / name, 1 if quick else 10)
            else:
                report(f"cost model on {name}", "the file is absent", "above ridge", None)

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RELAY_GYM_CACHE"] = scratch
        run_parts(__doc__, {part.__name__: part for part in (large, unseen, ridge)})


if __name__ == "__main__":
    main()
