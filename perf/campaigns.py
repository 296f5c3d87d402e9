"""Fuzzing campaigns of equal length: the causes of faults that each source of graphs finds."""

# Each campaign takes CAMPAIGN_MINUTES (10). Finished ones are kept in CAMPAIGN_FOLDER
# (`perf-campaigns` in the cache) and not run again, so empty it after a change to the code.
# The rows are of the first CAMPAIGN_SEEDS (3) seeds, and of fewer after Ctrl-C.

from __future__ import annotations

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from peers import report, run_parts

from relay_gym.compilers.coverage import sites_of
from relay_gym.compilers.runtime.pool import usable_cores
from relay_gym.core.storage import cache_dir, write_file

SOURCES = {
    "constrained": "--opset all-v1",
    "pretrained": "--opset all-v1 --policy pretrained",
    "mutation": "--opset all-v1 -g mutation",
    "both": "--opset all-v1 --policy pretrained -g mutation",
}

Record = dict[str, Any]


def campaign(source: str, seed: int, minutes: float, core: int | None = None) -> Record:
    """What `fuzz --json` says. It has a process of its own, and no verdicts of earlier ones.

    It has either all cores and coverage, or one `core` and none.
    """
    root = Path(os.environ.get("CAMPAIGN_FOLDER", cache_dir() / "perf-campaigns"))
    cores = f"{usable_cores()}cores" if core is None else "plain"
    folder = root / f"{minutes:g}min-{cores}" / f"{source}-{seed}"
    if not (kept := folder.with_suffix(".json")).exists():
        shutil.rmtree(folder, ignore_errors=True)
        options = f"{SOURCES[source]} --json --seed {seed} --minutes {minutes}".split()
        command = [sys.executable, "-m", "relay_gym.cli", "fuzz", "--out", folder, *options]
        command = (
            [*command, "--coverage"] if core is None else ["taskset", f"{1 << core:x}", *command]
        )
        with tempfile.TemporaryDirectory() as cache:
            for entry in cache_dir().iterdir():
                if not entry.name.startswith("verdicts"):
                    Path(cache, entry.name).symlink_to(entry.resolve())
            environment = os.environ | {"RELAY_GYM_CACHE": cache}
            write_file(kept, subprocess.check_output(command, env=environment, text=True))
    return json.loads(kept.read_text())


def agent(quick: bool) -> None:
    """The shipped agent and the generator run at the same time on `all-v1`, on a core each and
    without coverage. Brackets hold each seed's causes, known ones included. The time of reductions
    counts, and that of training the agent does not.
    """
    names, cores = ["constrained", "pretrained"], sorted(os.sched_getaffinity(0))

    def both(seed: int, minutes: float) -> dict[str, Record]:
        with ThreadPoolExecutor(2) as threads:
            records = threads.map(campaign, names, [seed] * 2, [minutes] * 2, cores)
            return dict(zip(names, records, strict=True))

    _compare(both, quick)


def sources(quick: bool) -> None:
    """Each source in turn, with coverage. `both` mutates what `pretrained` builds."""
    sites_of()  # The table of blocks is made once, and not within a campaign.
    _compare(lambda *how: {name: campaign(name, *how) for name in SOURCES}, quick)


def _compare(run: Callable[[int, float], dict[str, Record]], quick: bool) -> None:
    minutes = 0.05 if quick else float(os.environ.get("CAMPAIGN_MINUTES", 10))
    seeds = []
    with contextlib.suppress(KeyboardInterrupt):
        for seed in range(1 if quick else int(os.environ.get("CAMPAIGN_SEEDS", 3))):
            seeds.append(run(seed, minutes))
    if not seeds:
        sys.exit("no seed is complete")
    for name in seeds[0]:
        causes, blocks, graphs = (
            statistics.mean(records[name].get(key) or 0 for records in seeds)
            for key in ("causes", "blocks", "graphs")
        )
        each = ", ".join(str(records[name]["causes"]) for records in seeds)
        reached = f"{blocks:,.0f} blocks; " * bool(blocks)
        measured = f"{causes:.1f} causes ({each}); {reached}{graphs:.0f} graphs"
        report(f"`{name}`, {minutes:g} min", measured, "", None)


if __name__ == "__main__":
    run_parts(__doc__, {"agent": agent, "sources": sources})
