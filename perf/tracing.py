"""Tracing beside torch.export, and its growth with the program."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from peers import median_seconds, report, run_parts

import relay_gym
from relay_gym.benchmarks.suites import models
from relay_gym.graph.tracing import trace_unchecked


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
            functools.partial(trace_unchecked, chain, library.ones(8), library, n) for n in sizes
        ]
        each = [median_seconds(run, 3) / n for run, n in zip(traces, sizes, strict=True)]
        report(
            f"Tracing time an operator, {library.__name__}, without the check",
            ", ".join(f"{t * 1e6:.0f} µs at {n:,}" for t, n in zip(each, sizes, strict=True)),
            "linear: the last within 1.5 times the first",
            each[-1] < 1.5 * each[0],
        )


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (export, growth)})
