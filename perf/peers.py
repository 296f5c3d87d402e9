"""What the measurement scripts share: how a figure is printed and stored, beside its peer."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import relay_gym
from relay_gym.compilers.runtime.pool import cpu_name, usable_cores
from relay_gym.core.storage import write_record

RESULTS = Path(__file__).with_name("results")
FORMAT = "relay-gym measurement"

_rows: list[dict[str, object]] = []


def report(name: str, measured: str, target: str, met: bool | None, peer: str = "") -> None:
    """Print one row. `met` is None for a figure that has no target."""
    verdict = {True: "met", False: "MISSED", None: "-"}[met]
    print(f"| {name} | {measured} | {peer or '-'} | {target or '-'} | {verdict} |", flush=True)
    row = {"what": name, "measured": measured, "peer": peer, "target": target}
    _rows.append(row | {"met": None if met is None else bool(met)})


def run_parts(description: str | None, parts: Mapping[str, Callable[[bool], None]]) -> None:
    """A script's command line: run the named parts, or all. Each is told whether to be quick.

    The rows of a part that ran in full replace those in `results/SCRIPT.PART.json`.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--quick", action="store_true", help="a short run, which proves no target")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; valid: {', '.join(parts)}")
    for name in arguments.parts or parts:
        _rows.clear()
        parts[name](arguments.quick)
        if _rows and not arguments.quick:
            machine = f"{cpu_name()}; cores: {usable_cores()}; relay-gym {relay_gym.__version__}"
            fields = {"machine": machine, "rows": _rows}
            write_record(RESULTS / f"{Path(sys.argv[0]).stem}.{name}.json", FORMAT, 1, fields)


def median_seconds(function: Callable[[], object], repeats: int) -> float:
    """The median time of a call, after one call to warm up."""
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
