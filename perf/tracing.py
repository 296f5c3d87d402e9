"""Tracing beside torch.export, its growth with the program, and the kernels' unoptimised times."""

from __future__ import annotations

import functools
import statistics
from typing import Any

import numpy as np
import torch
from peers import median_seconds, report, run_parts

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.benchmarks.suites import models
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.tuning.loop_space import LoopSpace
from relay_gym.compilers.tuning.measurer import find_machine, get_measurer


def export(quick: bool) -> None:
    """Our time includes the check of the graph against the program."""
    repeats = 1 if quick else 7
    module, examples = models.build("resnet18")
    ours = median_seconds(lambda: relay_gym.trace(module, *examples), repeats)
    theirs = median_seconds(lambda: torch.export.export(module, tuple(examples)), repeats)
    report(
        "Tracing ResNet-18",
        f"{ours * 1e3:.0f} ms, {ours / theirs:.2f} times torch.export",
        "under 5 times",
        ours < 5 * theirs,
        f"torch.export: {theirs * 1e3:.0f} ms",
    )


def chain(x: Any, library: Any, operators: int) -> Any:
    for _ in range(operators // 2):
        x = library.tanh(x) + x
    return x


def growth(quick: bool) -> None:
    """A chain of elementwise operators."""
    sizes = (200, 2000) if quick else (500, 5000, 50_000)
    for library in (np, torch):
        traces = [
            functools.partial(relay_gym.trace, chain, library.ones(8), library, n) for n in sizes
        ]
        each = [median_seconds(run, 3) / n for run, n in zip(traces, sizes, strict=True)]
        report(
            f"Tracing time an operator, {library.__name__}",
            ", ".join(f"{t * 1e6:.0f} µs at {n:,}" for t, n in zip(each, sizes, strict=True)),
            "linear: the last within 1.5 times the first",
            each[-1] < 1.5 * each[0],
        )


def kernels(quick: bool) -> None:
    machine = find_machine("llvm", 1)
    benchmarks = list(get_dataset("kernels-v0"))[:: 16 if quick else 1]
    times = [
        get_measurer(LoopSpace, benchmark.graph, "relax", machine, ()).measure(Plan()).seconds * 1e3
        for benchmark in benchmarks
    ]
    report(
        f"{len(times)} kernels of kernels-v0, unoptimised on one thread",
        f"median {statistics.median(times):.0f} ms, from {min(times):.0f} to {max(times):.0f}",
        "tens of milliseconds",
        statistics.median(times) >= 10 and max(times) < 100,
    )


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (export, growth, kernels)})
