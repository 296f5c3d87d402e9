"""What the measurement scripts share: how a figure is printed beside its target and its peer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable


def report(name: str, measured: str, target: str, met: bool | None, peer: str = "") -> None:
    """Print one row. `met` is None for a figure that has no target."""
    verdict = {True: "met", False: "MISSED", None: "-"}[met]
    print(f"| {name} | {measured} | {peer or '-'} | {target or '-'} | {verdict} |", flush=True)


def median_seconds(function: Callable[[], object], repeats: int) -> float:
    """The median time of a call, after one call to warm up."""
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
