"""Time our own graphs under random layouts on this CPU, and write them as TpuGraphs files."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relay_gym.benchmarks.tpugraphs.families import family_networks
from relay_gym.benchmarks.tpugraphs.features import layout_arrays
from relay_gym.benchmarks.tpugraphs.layouts import Layout, lay_out, layouts_of
from relay_gym.benchmarks.tpugraphs.metrics import kendall_tau
from relay_gym.benchmarks.tpugraphs.sequences import time_layouts
from relay_gym.compilers.backends import target_config
from relay_gym.compilers.backends.relax.backend import BACKEND, WORKER
from relay_gym.compilers.backends.running import toolchain_version
from relay_gym.compilers.runtime.pool import cpu_name, current_pool
from relay_gym.compilers.runtime.tasks import Limits, Task
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.core.ownership import beside_record, claim_folder
from relay_gym.core.storage import PathLike, atomic_writer, read_record, write_record
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Array, Graph, Value
from relay_gym.graph.reference import bind, random_inputs

VERSION = 1

_FORMAT = "relay-gym layout recording"
_LIMITS = Limits(seconds=3600)
_SPLIT_CYCLE = ("train", "train", "valid", "train", "train", "test")


class Recording(NamedTuple):
    """How far a graph's layouts differ, beside how far two timings of the same layouts do."""

    configs: int
    best_ms: float
    worst_over_best: float
    noise: float
    """The median share by which the two timings of a configuration differ."""
    repeat_tau: float
    """Kendall's tau between the two timings: no model can be expected to do better."""


def record(
    graph: Graph,
    path: PathLike,
    configs: int = 48,
    seconds: float = 0.05,
    seed: int = 0,
    target: str = "llvm",
) -> Recording:
    """Write a layout file with up to `configs` distinct random layouts of the graph.

    Each is compiled by TVM and timed twice on one thread, for up to `seconds` each time. The
    file holds the shortest run, in nanoseconds.
    """
    if not 0 < seconds <= 60:
        raise UsageError(f"seconds must be above 0 and at most 60, not {seconds!r}")
    drawn = draw_layouts(graph, whole_number("configs", configs, 2, 1000), seed)
    variants = [lay_out(graph, layouts) for layouts in drawn]
    arguments = {
        "variants": [(BACKEND.encode(g), sources) for g, sources in variants],
        "arrays": bind(graph, random_inputs(graph, seed)),
        "target": target_config(target, opt_level=3),
        "seconds": seconds,
    }
    task = Task(
        BACKEND, f"{WORKER}.layout_timing:time_variants", arguments, _LIMITS, exclusive=True
    )
    timings = np.array(current_pool().run(task).unwrap())
    return _write(path, graph, drawn, timings, timings.min(0))


def _write(
    path: PathLike, graph: Graph, drawn: list[dict[int, Layout]], timings: Array, best: Array
) -> Recording:
    first, second = timings
    arrays = layout_arrays(graph, drawn) | {"config_runtime": np.ceil(best * 1e9).astype(np.int64)}
    with atomic_writer(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
    return Recording(
        configs=len(drawn),
        best_ms=float(best.min() * 1e3),
        worst_over_best=float(best.max() / best.min()),
        noise=float(np.median(abs(first - second) / best)),
        repeat_tau=kendall_tau(first, second),
    )


def record_collection(
    graphs: Mapping[str, Graph], root: PathLike, **options: Any
) -> Iterator[tuple[Path, Recording]]:
    """`record` named graphs into the collection `layout-cpu-local` under `root`.

    Of every six, one is `valid` and one is `test`, which has run times too. `recording.json`
    names the CPU and holds each graph's `Recording`.
    """
    folder = _local(root)
    if any(folder.glob("*/*.npz")):
        raise UsageError(f"{folder} holds a recording already: delete it, or choose another folder")
    done, index = {}, folder / "recording.json"
    with claim_folder(folder, [index.name], beside_record(index, _FORMAT)):
        for (name, graph), split in zip(graphs.items(), itertools.cycle(_SPLIT_CYCLE)):
            path = folder / split / f"{name}.npz"
            recording = record(graph, path, **options)
            done[f"{split}/{name}"] = recording._asdict()
            fields = {"cpu": cpu_name(), "toolchain": toolchain_version(), "options": options}
            write_record(index, _FORMAT, VERSION, {**fields, "graphs": done})
            yield path, recording


def record_families(
    root: PathLike, graphs: int, configs: int, seed: int = 0, target: str = "llvm"
) -> Iterator[tuple[Path, Recording]]:
    """Record `family_networks` into `layout-cpu-local` under `root`, or go on with that.

    The layouts of all graphs share their compiled kernels, which makes hundreds affordable.
    """
    folder = _local(root)
    index = folder / "recording.json"
    options = {"families": True, "configs": configs, "seed": seed, "target": target}
    fields = {"cpu": cpu_name(), "toolchain": toolchain_version(), "options": options}
    whole_number("configs", configs, 2, 1000)
    with claim_folder(folder, [index.name], beside_record(index, _FORMAT)):
        before = read_record(index, _FORMAT, VERSION) if index.exists() else {}
        done = before.get("graphs", {})
        if any(folder.glob("*/*.npz")) and any(before.get(k) != v for k, v in fields.items()):
            raise UsageError(
                f"{folder} holds another recording: delete it, or choose another folder"
            )
        write_record(index, _FORMAT, VERSION, {**fields, "graphs": done})
        for position, (name, graph) in enumerate(
            family_networks(whole_number("graphs", graphs, 1))
        ):
            path = folder / f"{name}.npz"
            if name not in done or not path.exists():
                drawn = draw_layouts(graph, configs, [seed, position])
                timings, _ = time_layouts(graph, drawn, target)
                recording = _write(path, graph, drawn, timings, timings.mean(0))
                done[name] = {key: round(value, 4) for key, value in recording._asdict().items()}
                write_record(index, _FORMAT, VERSION, {**fields, "graphs": done})
                yield path, recording


def _local(root: PathLike) -> Path:
    return Path(os.path.expanduser(root), "npz", "layout", "cpu", "local")


def small_network(number: int) -> Graph:
    """A seeded network of three to six layers that runs in a millisecond or so.

    Three in four are convolutional, some with shortcuts. The others are perceptrons.
    """
    rng = np.random.default_rng([whole_number("number", number, 0), 0x1A70])
    builder = GraphBuilder()
    convolutional = rng.random() < 0.75
    side = rng.choice([12, 16, 28, 40])
    shape = (
        (1, side, side, rng.choice([3, 8, 16, 32]))
        if convolutional
        else rng.choice([16, 64, 160], 2)
    )
    x = builder.input("x", shape)
    for layer in range(rng.integers(3, 7)):
        if convolutional:
            y = _convolution(builder, rng, x, f"w{layer}")
        else:
            weight = builder.parameter(f"w{layer}", (rng.choice([32, 96, 192, 384]), x.shape[1]))
            y = builder.call("nn.dense", x, weight)
        if y.shape == x.shape:
            y = builder.call("add", y, x)
        x = builder.call("nn.relu", y)
    return builder.build()


def _convolution(builder: GraphBuilder, rng: np.random.Generator, x: Value, name: str) -> Value:
    size = int(rng.choice([1, 3, 3]))
    stride = 2 if x.shape[1] > 8 and rng.random() < 0.25 else 1
    weight = builder.parameter(name, (size, size, x.shape[3], rng.choice([8, 16, 32, 64])))
    attrs = {"strides": [stride] * 2, "padding": [size // 2] * 4}
    return builder.call("nn.conv2d", x, weight, data_layout="NHWC", kernel_layout="HWIO", **attrs)


def draw_layouts(graph: Graph, count: int, seed: int | list[int]) -> list[dict[int, Layout]]:
    """Up to `count` distinct configurations, each a layout for every node that has a choice."""
    choices = {at: found for at, node in enumerate(graph.nodes) if (found := layouts_of(node))}
    if not choices:
        raise UsageError("there is no layout to choose: the graph has no nn.conv2d or nn.dense")
    rng = np.random.default_rng(seed)
    drawn: dict[tuple[Layout, ...], None] = {}
    while len(drawn) < min(count, math.prod(map(len, choices.values()))):
        drawn[tuple(found[rng.integers(len(found))] for found in choices.values())] = None
    return [dict(zip(choices, layouts, strict=True)) for layouts in drawn]
