"""Fit the trees behind Optimize-v2's reward `model`, and write them into the package.

They learn from kernels of the training programs, timed here on one thread, and from the shipped
table of tilings, which also has other CPUs and two threads.
"""

from __future__ import annotations

import argparse
import itertools
import math
from collections.abc import Iterator, Sequence

import lightgbm
import numpy as np
from scipy.optimize import least_squares

from relay_gym.agents.tuning.model import TABLE, shipped
from relay_gym.benchmarks import Benchmark, get_dataset
from relay_gym.compilers.runtime.pool import cpu_name
from relay_gym.compilers.tuning.measurer import NATIVE, Measurer, find_machine
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.program_space import ProgramSpace
from relay_gym.compilers.tuning.tiled.table import load_table
from relay_gym.compilers.tuning.tiled.tilings import TILINGS
from relay_gym.core.storage import write_record
from relay_gym.envs.optimize import estimates
from relay_gym.envs.optimize.estimates import Case, Work

Timed = tuple[Case, float]

TREES = {"objective": "huber", "alpha": 0.3, "num_leaves": 20, "learning_rate": 0.08}
TREES |= {"min_data_in_leaf": 8, "feature_fraction": 0.5, "verbosity": -1, "num_threads": 1}
ROUNDS = 200
WEIGHT_OF_THE_TABLE = 0.1


def start_of(benchmark: Benchmark) -> State:
    return State(Measurer(ProgramSpace(benchmark.graph, "relax", find_machine(NATIVE, 1), ())))


def strayed(state: State, chance: float, rng: np.random.Generator) -> State:
    """The heuristic's episode, in which each action is a random one by some chance."""

    def guide(state: State) -> Sequence[float]:
        return rng.random(len(state.options)) if rng.random() < chance else state.heuristic()

    return state.follow(guide)


def timed_kernels(seed: int = 0) -> Iterator[Timed]:
    """Each kernel has one likely tiling, and one that is near it or random."""
    rng, programs, seen = np.random.default_rng(seed), get_dataset("programs-v0/train"), set()
    while True:
        end = strayed(start_of(programs.random_benchmark(rng)), rng.choice([0, 0.1, 0.3, 1]), rng)
        space, jobs = end.space, [job for job in end.kernels if job.key not in seen]
        for job in (jobs[i] for i in rng.permutation(len(jobs))[:4]):
            seen.add(job.key)
            drawn = shipped().sample(job.profile, space.cpu, (), rng)
            likely = drawn if rng.random() < 0.5 else space.by_rules(job)
            near = TILINGS.neighbours(job.profile, likely, space.cpu) or [likely]
            wild = TILINGS.at_random(job.profile, space.cpu, rng)
            tilings = [
                *{likely: 0, near[rng.integers(len(near))] if rng.random() < 0.5 else wild: 0}
            ]
            for tiling, seconds in zip(tilings, space.time_kernel(job, tilings), strict=True):
                if seconds < math.inf:
                    yield estimates.case_of(job, tiling, space.cpu), seconds


def fitted_costs(rows: Sequence[Timed]) -> np.ndarray:
    """The seconds for each count. A weak pull towards a tenth of a nanosecond keeps all above 0."""
    counts = np.array([estimates.counts(case) for case, _ in rows])
    wanted = np.log([seconds for _, seconds in rows])
    start = np.log([1e-10] * (counts.shape[1] - 1) + [3e-7])

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.append(np.log(counts @ np.exp(logs)) - wanted, 0.1 * (logs - start))

    return np.exp(least_squares(errors, start, loss="soft_l1", f_scale=0.2).x)


def from_the_table(costs: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
    """Inputs and errors. Its machine was another, so only differences between tilings count."""
    for _, _, cpu, p, times in load_table(TABLE):
        size = p.batch * p.rows * p.columns
        work = Work(4 * (size + p.left_size), steps=size * p.steps)
        rows = [estimates.inputs(Case(p, tiling, cpu, work, True), costs) for tiling in times]
        errors = np.log([*times.values()]) - [row[0] for row in rows]
        yield from zip(rows, errors - np.median(errors), strict=True)


def fit(rows: Sequence[Timed]) -> None:
    costs = fitted_costs(rows)
    own = [(x := estimates.inputs(case, costs), math.log(seconds) - x[0]) for case, seconds in rows]
    inputs, errors = map(np.array, zip(*own, *from_the_table(costs), strict=True))
    weights = np.where(np.arange(len(errors)) < len(own), 1, WEIGHT_OF_THE_TABLE)
    trees = lightgbm.train(TREES, lightgbm.Dataset(inputs, errors, weight=weights), ROUNDS)
    fields = {"processor": cpu_name(), "rows": len(rows), "costs": costs.tolist()}
    fields["trees"] = trees.model_to_string()
    write_record(estimates.MODEL.resolve(), estimates.FORMAT, estimates.VERSION, fields)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1500, help="timings; each takes 0.1 s")
    fit([*itertools.islice(timed_kernels(), parser.parse_args().rows)])
