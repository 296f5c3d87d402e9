"""The fixed rows on which TpuGraphs' paper scores a layout graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from relay_gym.benchmarks.tpugraphs.convert import row_times
from relay_gym.benchmarks.tpugraphs.measurements import Measurements
from relay_gym.benchmarks.tpugraphs.npz import NpzFile
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.core.storage import PathLike, read_json, storage_errors
from relay_gym.graph.ir import Array

PAPERS_KS = (1, 10, 100)
"""The paper reports the slowdown at these."""


def read_rows(path: PathLike) -> dict[str, list[int]]:
    """A JSON file that maps each graph's name to a list of its rows."""
    rows = read_json(path)
    if not isinstance(rows, dict) or not rows:
        raise FormatError(f"{path} must map the names of graphs to lists of row numbers")
    for name, numbers in rows.items():
        if not (isinstance(numbers, list) and numbers and all(type(n) is int for n in numbers)):
            raise FormatError(f"{path} has no list of row numbers for {name!r}: {numbers!r:.60}")
    return {name.removesuffix(".npz"): numbers for name, numbers in rows.items()}


def at_rows(graph: Measurements, rows: Sequence[int]) -> tuple[Array, Array]:
    """Each row's configuration, and its own run time, not the least of its configuration's."""
    for row in rows:
        if not 0 <= row < graph.num_rows:
            raise UsageError(f"{graph.path} has the rows 0 to {graph.num_rows - 1}, not {row}")
    graph.require_labels()
    with storage_errors("read", graph.path), graph.path.open("rb") as file:
        times = row_times(NpzFile(graph.path, file), graph.num_rows, graph.kind == "tile")
    chosen = np.array(rows)
    if len(missing := chosen[np.isnan(times[chosen])]):
        raise UsageError(f"row {missing[0]} of {graph.path} has no run time")
    return graph.config_of_row[chosen], times[chosen]
