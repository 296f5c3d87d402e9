"""Record the table from which the ranker and the policy learn."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from relay_gym.agents.tuning import candidates
from relay_gym.agents.tuning.ranker import Ranker
from relay_gym.benchmarks import Benchmark, get_dataset
from relay_gym.compilers.backends.plans import Machine
from relay_gym.compilers.kernels.stages import Fused
from relay_gym.compilers.kernels.views import Unviewable
from relay_gym.compilers.runtime.pool import cpu_name
from relay_gym.compilers.tuning.tiled import rules
from relay_gym.compilers.tuning.tiled.grouping import FUSIONS, group_nodes
from relay_gym.compilers.tuning.tiled.profiles import profile_of
from relay_gym.compilers.tuning.tiled.rewriting import LAYOUTS
from relay_gym.compilers.tuning.tiled.simplifying import frozen, simplified
from relay_gym.compilers.tuning.tiled.space import time_tilings
from relay_gym.compilers.tuning.tiled.table import Race, add_to_table, load_table
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, cpu_of
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.core.storage import PathLike
from relay_gym.graph.ir import Graph

BENCHMARKS = "benchmark://kernels-v1/train"
FOOTPRINTS = (0, 0, 4 << 20), (16 << 20, 64 << 20, 64 << 20)
"""Bytes of weights in small programs, and in large ones."""

_RACES_BETWEEN_FITS = 200
_SECONDS_BETWEEN_SAVES = 30
_MOST_FAILURES = 20


def record(
    path: PathLike,
    rows: int,
    machine: Machine,
    benchmarks: str = BENCHMARKS,
    listener: Callable[[float, str], None] = lambda done, status: None,
    stop: Callable[[], bool] = lambda: False,
) -> list[Race]:
    """Add races to the table at `path` until it has `rows` rows, and return them all.

    A race has the rules' tiling, what a ranker of the rows so far likes, some neighbours of its
    favourite, and one tiling at random.
    """
    whole_number("rows", rows, 1)
    path = Path(path).expanduser()
    races = load_table(path) if path.exists() else []
    add_to_table(path, [])
    suite = get_dataset(benchmarks)
    if not (names := list(itertools.islice(suite.benchmark_uris(), 100_000))):
        raise UsageError(f"{benchmarks} has no benchmarks")
    ranker, fitted_on, saved_at, failures = Ranker(), 0, time.monotonic(), 0
    saved = len(races)
    try:
        while (done := sum(len(race.times) for race in races)) < rows and not stop():
            listener(done, f"{done} rows")
            if len(races) >= max(fitted_on + _RACES_BETWEEN_FITS, 1.25 * fitted_on):
                ranker, fitted_on = Ranker.fit(races, trees=200), len(races)
            rng = np.random.default_rng([len(races), failures])
            benchmark = suite.benchmark(names[rng.integers(len(names))])
            races += (new := _races(benchmark, machine, ranker, rng))
            if (failures := failures + (not new)) > _MOST_FAILURES + len(races):
                raise UsageError(f"too few benchmarks of {benchmarks} have a tiled kernel")
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                add_to_table(path, races[saved:])
                saved, saved_at = len(races), time.monotonic()
    finally:
        add_to_table(path, races[saved:])
    return races


def _races(
    benchmark: Benchmark, machine: Machine, ranker: Ranker, rng: np.random.Generator
) -> list[Race]:
    """Compiling takes longest. So a kernel with weights runs as part of two sizes of program."""
    if (kernel := next(settings_of(benchmark.graph, rng), None)) is None:
        return []
    footprints = [int(rng.choice(sizes)) for sizes in FOOTPRINTS] if any(kernel.constant) else [0]
    cpu, profile = cpu_of(machine), profile_of(kernel, int(rng.choice(footprints)))
    scores = candidates.climb(profile, cpu, ranker, candidates.by_rules(profile, cpu))
    liked = candidates.pick(scores, (), 4, 0.04, rng) + candidates.pick(scores, (), 3, 0.25, rng)
    around = TILINGS.neighbours(profile, liked[0], cpu)
    near = [around[i] for i in rng.permutation(len(around))[:3]]
    others = [rules.by_rules(profile, cpu), TILINGS.at_random(profile, cpu, rng)]
    tilings, races = list(dict.fromkeys(liked + near + others)), []
    for footprint in footprints:
        times = dict(zip(tilings, time_tilings(kernel, tilings, machine, footprint), strict=True))
        races.append(Race(benchmark.uri, cpu_name(), cpu, profile_of(kernel, footprint), times))
    return [race for race in races if math.inf not in race.times.values()]


def settings_of(graph: Graph, rng: np.random.Generator) -> Iterator[Fused]:
    """Kernels of a graph, without end. Its images get layouts as they might in a larger model."""
    grouping = group_nodes(simplified(frozen(graph)), FUSIONS)
    while grouping.groups:
        group = grouping.groups[rng.integers(len(grouping.groups))]
        call, anchor = grouping.call(group, {}), next(iter(group.nodes.values()))
        is_image = "NCHW" in (
            anchor.attrs.get("data_layout"),
            anchor.attrs.get("layout"),
        )
        images = [
            v
            for v in (*call.arguments, call.result)
            if v.kind != "constant" and v.shape[1:2] > (3,)
        ]
        layout = int(rng.choice([0, 0, 0, *LAYOUTS])) if is_image else 0
        try:
            yield grouping.call(group, {value.id: layout for value in images}).kernel
        except Unviewable:
            yield call.kernel
