"""Time our own graphs under random layouts on this CPU, and write them as TpuGraphs files."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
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
from relay_gym.core.storage import PathLike, absolute, atomic_writer, read_record, write_record
from relay_gym.graph.ir import Array, Graph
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
    with _index(root, options, resume=False) as (folder, _, add):
        for (name, graph), split in zip(graphs.items(), itertools.cycle(_SPLIT_CYCLE)):
            path = folder / split / f"{name}.npz"
            add(f"{split}/{name}", recording := record(graph, path, **options))
            yield path, recording


def record_families(
    root: PathLike, graphs: int, configs: int, seed: int = 0, target: str = "llvm"
) -> Iterator[tuple[Path, Recording]]:
    """Record `family_networks` into `layout-cpu-local` under `root`, or go on with that.

    The layouts of all graphs share their compiled kernels, which makes hundreds affordable.
    """
    options = {"families": True, "configs": configs, "seed": seed, "target": target}
    whole_number("configs", configs, 2, 1000)
    networks = family_networks(whole_number("graphs", graphs, 1))
    with _index(root, options, resume=True) as (folder, done, add):
        for position, (name, graph) in enumerate(networks):
            path = folder / f"{name}.npz"
            if name not in done or not path.exists():
                drawn = draw_layouts(graph, configs, [seed, position])
                timings, _ = time_layouts(graph, drawn, target)
                add(name, recording := _write(path, graph, drawn, timings, timings.mean(0)))
                yield path, recording


@contextlib.contextmanager
def _index(
    root: PathLike, options: Mapping[str, Any], resume: bool
) -> Iterator[tuple[Path, Container[str], Callable[[str, Recording], None]]]:
    """Hold `layout-cpu-local`. Yields its folder, the graphs in its index, and how to add one."""
    folder = absolute(root) / "npz/layout/cpu/local"
    index = folder / "recording.json"
    fields = {"cpu": cpu_name(), "toolchain": toolchain_version(), "options": options}
    with claim_folder(folder, [index.name], beside_record(index, _FORMAT)):
        before = read_record(index, _FORMAT, VERSION) if resume and index.exists() else {}
        if any(folder.glob("*/*.npz")) and any(before.get(k) != v for k, v in fields.items()):
            held = "another recording" if resume else "a recording already"
            raise UsageError(f"{folder} holds {held}: delete it, or choose another folder")
        done = before.get("graphs", {})

        def add(name: str, recording: Recording) -> None:
            done[name] = {key: round(value, 4) for key, value in recording._asdict().items()}
            write_record(index, _FORMAT, VERSION, {**fields, "graphs": done})

        if resume:
            write_record(index, _FORMAT, VERSION, {**fields, "graphs": done})
        yield folder, done, add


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
