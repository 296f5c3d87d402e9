"""The cost model on a generated collection like upstream's, whose cost function is known."""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from peers import report, run_parts

from relay_gym.graph.ir import Array, Shape

BLOCK, LARGEST = 20, 43_615
COLLECTIONS = {
    "layout-xla-random": (78, 14_105, 11_648),
    "layout-nlp-random": (244, 5_659, 66_089),
}
"""The sizes that are assumed: graphs, and the mean nodes and configurations of one."""
KERNELS, KERNEL_NODES, TILINGS = 6_988, 40, 1_842
"""Likewise for `tile-xla`."""
LONG_RUN = 20_000

TRAIN = """
import itertools, json, re, sys, time, torch
from relay_gym.agents import cost_model
from relay_gym.benchmarks.tpugraphs import find_files
torch.set_num_threads(1)
root, steps, stop = sys.argv[1], *map(int, sys.argv[2:])
start = time.process_time()
for file in find_files(root):
    file.load()
converting, clock = time.process_time() - start, {}
model = cost_model.fit(
    find_files(root, split="train"), cost_model.Settings(steps=steps, batch=16), "cpu",
    lambda step, loss: clock.update({step: time.process_time()}), lambda: stop in clock,
    root + "/checkpoint",
)
results = [] if stop else cost_model.evaluate(model, find_files(root, split="valid"), 64)
taus = [result.metrics["kendall_tau"] for result in results]
memory = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([converting, list(clock.items()), taus, memory]))
"""


def append_configs(path: Path, rows: Iterable[Array], shape: Shape, dtype: str) -> None:
    """Add `node_config_feat` to a file, a row at a time."""
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("node_config_feat.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for row in rows:
            member.write(row.tobytes())


def write_planted(path: Path, nodes: int, configs: int, rng: np.random.Generator) -> None:
    """A chain of blocks: a weight, a convolution, an activation, and a tail without layouts.

    A convolution costs its size, padded to 8 along its output's innermost axis, times a factor
    for its layouts. A change of layout between two costs a copy.
    """
    blocks = int(nodes) // BLOCK
    shapes = rng.choice([3, 8, 12, 20, 32], (blocks, 4))
    features = np.zeros((blocks, BLOCK, 140), np.float32)
    features[..., 21:25], features[..., 28] = shapes[:, None], shapes.prod(1)[:, None]
    features[..., 134:138] = 3, 2, 1, 0
    opcodes = np.tile(np.array([63, 26, 57, *[70] * (BLOCK - 3)], np.uint8), blocks)
    convolutions = BLOCK * np.arange(blocks) + 1
    edges = [(node, node - BLOCK + 1) for node in convolutions[1:]]
    edges += [(node, node - 1) for node in range(blocks * BLOCK) if node % BLOCK]

    choices = np.array(list(itertools.product((0, 3), (0, 3), (2, 3))))
    layouts = np.full((8, 3, 6), -1, np.int8)
    layouts[..., 0], layouts[..., 1] = choices, np.abs(choices - [3, 3, 5])
    inner = shapes[:, choices[:, 0]]
    factors = np.random.default_rng(0).uniform(1, 2, 8)
    costs = shapes.prod(1)[:, None] * factors * (-inner % 8 + inner) / inner
    codes = rng.integers(8, size=(configs, blocks), dtype=np.uint8)
    changes = choices[codes[:, :-1], 0] != choices[codes[:, 1:], 1]
    runtimes = costs[np.arange(blocks), codes].sum(1) + changes @ shapes.prod(1)[:-1]
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        path,
        node_feat=features.reshape(-1, 140),
        node_opcode=opcodes,
        edge_index=np.array(edges),
        node_config_ids=convolutions,
        config_runtime=runtimes.astype(np.int64),
    )
    append_configs(path, (layouts[row] for row in codes), (configs, blocks, 18), "|i1")


def write_tiles(path: Path, rng: np.random.Generator) -> None:
    """A chain over one matrix. Each tile costs a fixed time, and its size padded to 8 by 128."""
    shape = rng.integers(256, 4096, 2)
    features = np.zeros((KERNEL_NODES, 140), np.float32)
    features[:, 21:23], features[:, 28] = shape, shape.prod()
    tiles = np.ceil(shape ** rng.random((TILINGS, 2)))
    settings = np.zeros((TILINGS, 24), np.float32)
    settings[:, 8:10], settings[:, 14], settings[:, 15] = tiles, tiles.sum(1), tiles.prod(1)
    runtimes = np.ceil(shape / tiles).prod(1) * (2048 + (-tiles % (8, 128) + tiles).prod(1))
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        path,
        node_feat=features,
        node_opcode=rng.integers(120, size=KERNEL_NODES, dtype=np.uint8),
        edge_index=np.arange(KERNEL_NODES - 1)[:, None] + (1, 0),
        config_feat=settings,
        config_runtime=runtimes.astype(np.int64),
        config_runtime_normalizers=np.full(TILINGS, shape.prod()),
    )


def train_in_halves(root: str, what: str, steps: int) -> tuple[float, float]:
    """Report on a run that another process resumes. Return the seconds to convert and of a step."""

    def train(stop: int) -> list:
        command = [sys.executable, "-c", TRAIN, root, str(steps), str(stop)]
        cache = {"RELAY_GYM_CACHE": f"{root}/.cache"}
        return json.loads(subprocess.check_output(command, env=os.environ | cache))

    converting, before, _, first_peak = train(steps // 2)
    _, after, taus, second_peak = train(0)
    peak, resumed = max(first_peak, second_peak), after[0][0] == before[-1][0] + 1
    step = np.concatenate([np.diff([t for _, t in clock]) for clock in (before, after)]).mean()
    report(
        f"training on {what}",
        f"tau {np.mean(taus):.2f} on {len(taus)} unseen graphs after {steps} steps, "
        f"{16 / step:.0f} configurations a second, {peak / 1e6:.0f} MB, "
        f"resumed at step {after[0][0]}",
        "recovers the order (tau 0.8), resumes, under 2 GB",
        np.mean(taus) >= 0.8 and resumed and peak < 2e9,
    )
    return converting, step


def estimate(name: str, size: tuple[int, int, int], converting: float, step: float) -> None:
    report(
        "{}, if {:,} graphs of {:,} nodes and {:,} configurations".format(name, *size),
        f"an estimated {converting / 3600:.2f} h to convert, and "
        f"{LONG_RUN * step / 3600:.2f} h for {LONG_RUN:,} steps of 16 configurations",
        "",
        None,
    )


def planted(quick: bool) -> None:
    """Graphs of up to 43,615 nodes, of which one in 20 is configurable, as in `layout-xla`. The
    largest has 10,760 configurations, and the others 500. Training is stopped half way and resumed.
    The hours are scaled from its CPU time on one core, by nodes and configurations. How many steps
    the real data need is not known.
    """
    rng = np.random.default_rng(0)
    sizes = rng.gamma(1.5, 14_105 / 1.5, 8 if quick else 68).clip(372, LARGEST).astype(int)
    sizes[1] = LARGEST
    configs = np.where((np.arange(len(sizes)) == 1) & (not quick), 10_760, 500)
    is_valid = np.arange(len(sizes)) % 10 == 0
    with tempfile.TemporaryDirectory() as root:
        for number, (nodes, count) in enumerate(zip(sizes, configs, strict=True)):
            split = "valid" if is_valid[number] else "train"
            write_planted(
                Path(root, f"layout/xla/planted/{split}/{number}.npz"), nodes, int(count), rng
            )
        what = f"{len(sizes)} planted graphs of {sizes.mean():,.0f} nodes on average"
        converting, step = train_in_halves(root, what, 20 if quick else 160)
    for name, size in COLLECTIONS.items():
        more_data, more_nodes = np.prod(size) / (sizes @ configs), size[1] / sizes[~is_valid].mean()
        estimate(name, size, converting * more_data, step * more_nodes)


def tiles(quick: bool) -> None:
    """The same for 500 generated kernels of the mean size of those in `tile-xla`."""
    rng, count = np.random.default_rng(0), 20 if quick else 500
    with tempfile.TemporaryDirectory() as root:
        for number in range(count):
            split = "train" if number % 10 else "valid"
            write_tiles(Path(root, f"tile/planted/{split}/{number}.npz"), rng)
        what = f"{count} planted tile kernels of {KERNEL_NODES} nodes"
        converting, step = train_in_halves(root, what, 20 if quick else 500)
    estimate("tile-xla", (KERNELS, KERNEL_NODES, TILINGS), converting * KERNELS / count, step)


if __name__ == "__main__":
    run_parts(__doc__, {"planted": planted, "tiles": tiles})
