"""A run time without compiling: a cost for each thing it does, corrected by boosted trees."""

from __future__ import annotations

import collections
import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.kernels.stages import OF_FLOATS, REDUCTIONS, Fused, Product, Rows, Tiling
from relay_gym.compilers.tuning.space import Space
from relay_gym.compilers.tuning.tiled.features import features, imbalance
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.rules import cycles
from relay_gym.compilers.tuning.tiled.space import Job
from relay_gym.compilers.tuning.tiled.tilings import Cpu, cpu_of
from relay_gym.core.storage import read_record
from relay_gym.graph.ir import Array

MODEL = Path(__file__).with_name("run-times.json")
"""The seconds for each of `counts`, and the trees in LightGBM's own text format."""
FORMAT, VERSION = "relay-gym model of run times", 1

_KINDS = dict.fromkeys(OF_FLOATS, "functions") | dict.fromkeys(["divide", "sqrt"], "divisions")
_KINDS |= dict.fromkeys(REDUCTIONS, "sums") | dict.fromkeys(["max", "min"], "extrema")
_CYCLES_TO_WAKE_THREADS = 6000


class Work(NamedTuple):
    """What a kernel does in one call, whatever its tiling. Most are counts of elements."""

    bytes: int = 0
    """Of its result and its operands."""
    stages: int = 0
    handed: int = 0
    """From one stage to the next."""
    multiplications: int = 0
    taps: int = 0
    """Of pools and depthwise convolutions."""
    steps: int = 0
    divisions: int = 0
    functions: int = 0
    """Such as `exp`."""
    scattered: int = 0
    """Loads and stores that do not follow the columns."""
    sums: int = 0
    extrema: int = 0
    """The terms of reductions."""
    groups: int = 0
    """The results of reductions along rows."""
    rows: int = 0
    """Of the stages that are a formula alone."""


@functools.lru_cache(maxsize=4096)
def work_of(kernel: Fused) -> Work:
    counts = collections.Counter(bytes=kernel.bytes, stages=len(kernel.stages))
    for stage in kernel.stages:
        formula = stage.formula
        batch, rows, columns = formula.target.view.shape
        size, is_full = batch * rows * columns, list[bool]()
        counts["handed"] += size * (formula.target.argument < 0)
        for view in (x.view for x in formula.operands if x.view.innermost(2)[1] > 1):
            counts["scattered"] += math.prod(n for axis in view.axes for n, step in axis if step)
        if isinstance(stage, Rows):
            counts["rows"] += batch * rows
        elif isinstance(stage, Product):
            counts["multiplications"] += size * stage.left.view.shape[2]
        else:
            counts["taps"] += size * stage.image.taps
        for op, operands, _, source, _ in formula.steps:  # What a row shares is done once for it.
            varies = any(is_full[i] for i in operands) or op == "own"
            varies |= bool(source and source.view.innermost(2)[1])
            is_full.append(varies and op not in REDUCTIONS)
            counts[_KINDS.get(op, "steps")] += size * varies
            if op in REDUCTIONS and isinstance(stage, Rows) and not stage.down:
                counts["groups"] += size // stage.across
    return Work(**counts)


def estimate(space: Space[Any], plan: Plan) -> float:
    """Seconds, on a CPU that is as fast as the one that was measured."""
    tilings, cpu = dict(plan.schedules), cpu_of(space.machine)
    jobs = space.kernels(plan)
    return sum(
        job.calls * seconds(case_of(job, tilings.get(job.key, Tiling()), cpu)) for job in jobs
    )


class Case(NamedTuple):
    """All that the model knows of a kernel."""

    profile: Profile
    tiling: Tiling
    cpu: Cpu
    work: Work
    fast_math: bool


def case_of(job: Job, tiling: Tiling, cpu: Cpu) -> Case:
    return Case(job.profile, tiling, cpu, work_of(job.kernel), job.kernel.fast_math)


@functools.lru_cache(maxsize=1 << 16)
def seconds(case: Case) -> float:
    costs, trees = _model()
    row = inputs(case, costs)
    return math.exp(row[0] + trees.predict(row[None], num_threads=1)[0])


def counts(case: Case) -> Array:
    """What takes time, for the thread that has most to do."""
    p, tiling, cpu, work, fast_math = case
    tiles = cycles(p._replace(steps=0, gathers=0, gathers_down=0), tiling, cpu) if p.form else 0
    later = work.multiplications / (p.batch * p.rows * p.columns * max(p.terms, 1)) - 1
    of_tiles = tiles * p.multiplies, tiles * (not p.multiplies), tiles * max(later, 0)
    in_vectors = (
        *(work.taps * p.multiplies, work.handed, work.steps, work.divisions),
        *(work.functions * fast_math, work.sums, work.extrema),
    )
    one_by_one = work.functions * (not fast_math), work.scattered, work.groups, work.rows
    memory = work.bytes, max(work.bytes - 1024 * cpu.second_cache, 0)
    shared = np.array([*of_tiles, *np.divide(in_vectors, tiling.lanes), *one_by_one, *memory])
    shared *= imbalance(p, tiling, cpu) / cpu.threads
    shared[0] += _CYCLES_TO_WAKE_THREADS * (tiling.split != "none")
    return np.append(shared, 1)  # The call itself.


def inputs(case: Case, costs: Array) -> Array:
    """The trees add to the first, which is the logarithm of the seconds by the counts."""
    parts, facts = counts(case) * costs, features(*case[:3])
    return np.array([math.log(parts.sum()), *parts / parts.sum(), case.work.stages, *facts])


@functools.cache
def _model() -> tuple[Array, Any]:
    import lightgbm  # It takes a second.

    fields = read_record(MODEL, FORMAT, VERSION)
    return np.array(fields["costs"]), lightgbm.Booster(model_str=fields["trees"])
