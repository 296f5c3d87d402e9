"""Layout: the cost model against ridge and on unseen graphs, the agents, and a large file."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from layout_planted import append_configs
from peers import median_seconds, report, run_parts
from scipy.stats import rankdata

from relay_gym.agents import cost_model
from relay_gym.agents.layouts.regression import Terms, posterior
from relay_gym.agents.scoring import Score, score
from relay_gym.benchmarks import tpugraphs
from relay_gym.benchmarks.tpugraphs import kendall_tau
from relay_gym.benchmarks.tpugraphs.preprocess import signed_log
from relay_gym.envs.layout import LayoutEnv
from relay_gym.envs.layout_search import LayoutSearchEnv
from relay_gym.graph.ir import Array

NAMES = ("random", "heuristic", "search", "pretrained")
FAMILIES = f"tpugraphs://{tpugraphs.SHIPPED_FAMILIES}"
SHARED = Path(__file__).resolve().parents[2] / "shared" / "tpugraphs"
REAL_GRAPHS = (
    "derived/cleaned_alexnet.npz",
    "npz/layout/xla/default/train/unet3d.npz",
    "npz/layout/xla/default/valid/unet_3d.4x4.bf16.npz",
)
FRESH = 2000  # No design saw a split with a seed from here on.
RIDGE_PENALTIES = (1e-8, 1e-6, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0, 100.0)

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


def one_hot(series: Iterable[Array]) -> Array:
    """A column for each value that each series takes, unless that is only one."""
    codes = (np.unique(each, axis=0, return_inverse=True)[1].ravel() for each in series)
    return np.hstack([np.eye(each.max() + 1)[each] for each in codes if each.any()])


def ridge_features(settings: Array, terms: Terms) -> list[Array]:
    """One-hot node layouts, one-hot slots, the slots' values, and the linear layer's columns."""
    slots = settings.reshape(len(settings), -1).astype(float)
    slots = slots[:, slots.std(0) > 0]
    return [one_hot(settings.swapaxes(0, 1)), one_hot(slots.T), slots / slots.std(0), terms.values]


def ridge_taus(features: Array, runtimes: Array, seen: Array, unseen: Array) -> list[float]:
    """The held-out tau for each penalty, regressing on ranks, on logarithms and on times."""
    left, strengths, right = np.linalg.svd(features[seen] - features[seen].mean(0), False)
    times, held_out = runtimes[seen] / runtimes[seen].min(), features[unseen] @ right.T
    return [
        kendall_tau(held_out @ (strengths / (strengths**2 + penalty) * seen_part), runtimes[unseen])
        for target in (rankdata(times), np.log(times), times)
        for seen_part in [(target - target.mean()) @ left]
        for penalty in RIDGE_PENALTIES
    ]


def against_ridge(path: Path, splits: int) -> None:
    graph, model = tpugraphs.read(path), cost_model.pretrained_model()
    configs = np.random.default_rng(FRESH).permutation(graph.num_configs)[:3000]
    settings, runtimes = graph.configs(configs), graph.runtimes[configs]
    # What `fitted_scores` does, with the part that no split changes done once.
    prior = model.scores(graph, configs) if model.fits(graph) else np.zeros(len(configs))
    terms = Terms.of(graph.kind, signed_log(settings))
    encodings = ridge_features(settings, terms)
    for count in min(500, len(configs) // 2), 50:
        ours, alone, theirs = [], [], []
        for seed in range(FRESH + 1, FRESH + 1 + splits):
            seen, unseen = np.split(np.random.default_rng(seed).permutation(len(configs)), [count])
            known = runtimes.copy()
            known[unseen] = np.nan
            for taus, guess in (ours, prior), (alone, 0 * prior):
                taus.append(kendall_tau(posterior(terms, guess, known)[unseen], runtimes[unseen]))
            theirs.append(np.ravel([ridge_taus(x, runtimes, seen, unseen) for x in encodings]))
        ridge = np.array(theirs)[:, np.mean(theirs, 0).argmax()]
        report(
            f"{path.stem}, {count} measured",
            f"{np.mean(ours):.4f}, ahead in {(ours > ridge).sum()} of {splits}",
            "above the best ridge" if count == 50 else "not below the best ridge",
            np.mean(ours) > ridge.mean(),
            f"ridge {ridge.mean():.4f}; no network {np.mean(alone):.4f}",
        )


def ridge(quick: bool) -> None:
    """Kendall's tau on real TPU graphs, over ten random splits. The shipped cost model is told some
    run times, and ranks the other configurations of at most 3,000. Ridge regression gets the
    encoding, penalty and target that are best in hindsight. Our linear layer was designed on other
    splits of these graphs, so its figures are somewhat optimistic, and Kaggle's competitors
    distrusted the U-Net labels. `cleaned_alexnet` has columns that the network cannot read.
    """
    for name in REAL_GRAPHS[1:2] if quick else REAL_GRAPHS:
        if (SHARED / name).exists():
            against_ridge(SHARED / name, 1 if quick else 10)
        else:
            report(f"cost model on {name}", "the file is absent", "above ridge", None)


def unseen(quick: bool) -> None:
    """The shipped network, with no measurement, on families that it never saw.

    Families share their sizes of layer, so most layers have been seen. What noise allows is the
    tau of a perfect model: the two timings' tau, carried over to their mean as for normal errors.
    """
    files = tpugraphs.find_files(FAMILIES, split="test")[:: 10 if quick else 1]
    notes = json.loads((files[0].path.parents[1] / "recording.json").read_text())["graphs"]
    repeats = np.array([notes[f"test/{file.name}"]["repeat_tau"] for file in files])
    correlations = np.sin(repeats * np.pi / 2)
    allowed = np.arcsin(np.sqrt(2 * correlations / (1 + correlations))).mean() * 2 / np.pi
    results = cost_model.evaluate(cost_model.pretrained_model(), files)
    taus = np.array([result.metrics["kendall_tau"] for result in results])
    names = np.array([file.name.rstrip("0123456789") for file in files])
    each = ", ".join(f"{name} {taus[names == name].mean():.2f}" for name in np.unique(names))
    report(
        f"cost model on {len(files)} graphs of unseen families (CPU)",
        f"tau {taus.mean():.3f} ({each})",
        "0.75, or 90% of what noise allows",
        taus.mean() >= min(0.75, 0.9 * allowed),
        f"two timings agree at {repeats.mean():.3f}; noise allows {allowed:.3f}",
    )


def told(each: Score) -> str:
    return f"{each.mean_return:.2f} ({each.low:.2f} to {each.high:.2f})"


def agents(quick: bool) -> None:
    """The mean return in Layout-v1 and its 95% interval, with one episode for each test graph."""
    episodes = 6 if quick else len(tpugraphs.find_files(FAMILIES, split="test"))
    for budget in 8, 1:
        *others, best = score("Layout-v1", NAMES, episodes, options={"budget": budget})
        peers = "; ".join(f"{each.agent} {told(each)}" for each in others)
        report(f"pretrained, {episodes} test graphs, {budget=}", told(best), "", None, peers)


def speed(quick: bool) -> None:
    """Random picks in Layout-v1 with its defaults, resets and masks included, on known graphs."""
    env, rng = LayoutSearchEnv(), np.random.default_rng(0)

    def steps_a_second() -> float:
        start, episodes = time.process_time(), range(50 if quick else 1000)
        for seed in episodes:
            env.reset(seed=seed)
            while not env.step(1 + rng.choice(np.flatnonzero(env.action_masks()[1:])))[2]:
                pass
        return len(episodes) * env.settings["budget"] / (time.process_time() - start)

    _, rate = steps_a_second(), steps_a_second()
    report("steps for a second of CPU", f"{rate:,.0f}", "4,000", rate >= 4000)


def real(quick: bool) -> None:
    """The same agents and settings on TPU files, on which none was trained or chosen.

    A quarter of each layout file's configurations lie within 0.11% of the best, so there the
    return is about very small differences. Tile files are those with 10 configurations or more.
    """
    if not SHARED.exists():
        return report("Layout-v1 on TPU files", "the files are absent", "", None)
    tiles = [
        f.path for f in tpugraphs.find_files(SHARED / "derived/tile") if f.load().num_configs >= 10
    ]
    groups = {Path(name).stem: [SHARED / name] for name in REAL_GRAPHS} | {
        f"{len(tiles)} tile files": tiles
    }
    for name, paths in groups.items():
        episodes = 2 if quick else 24 // len(paths)
        scores = [score("Layout-v1", NAMES, episodes, options={"benchmark": p}) for p in paths]
        *others, best = (
            told(each[0]) if len(each) == 1 else f"{np.mean([s.mean_return for s in each]):.2f}"
            for each in zip(*scores, strict=True)
        )
        peers = "; ".join(map(" ".join, zip(NAMES, others, strict=False)))
        report(
            f"pretrained on {name} (TPU), {episodes * len(paths)} episodes", best, "", None, peers
        )
    return None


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
    rows = (layouts[rng.integers(8, size=configurable)] for _ in range(configs))
    append_configs(path, rows, (configs, configurable, 18), "<f4")


def on_a_large_file(path: Path, configs: int) -> None:
    write_large_file(path, configs)
    printed = subprocess.check_output([sys.executable, "-c", PLAY, path], text=True)
    convert_seconds, kilobytes = map(float, printed.split())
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
    seconds = median_seconds(LayoutEnv(path).reset, 20)
    met, peer = load_seconds >= 100 * seconds, f"dict(np.load) {load_seconds:.2f} s"
    report("reset on that file, cached", f"{seconds * 1e3:.1f} ms", "100 times faster", met, peer)


def large(quick: bool) -> None:
    """A generated file of the size of upstream's large ones."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, RELAY_GYM_CACHE=scratch),
    ):
        on_a_large_file(Path(scratch, "large.npz"), 1000 if quick else 10_760)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = large, unseen, ridge, agents, speed, real
    run_parts(__doc__, {part.__name__: part for part in parts})
