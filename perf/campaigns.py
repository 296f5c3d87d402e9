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


def campaign(source: str, seed: int, minutes: float) -> Record:
    """What `fuzz --json` says. It has a process of its own, and no verdicts of earlier ones."""
    root = Path(os.environ.get("CAMPAIGN_FOLDER", cache_dir() / "perf-campaigns"))
    folder = root / f"{minutes:g}min-{usable_cores()}cores" / f"{source}-{seed}"
    if not (kept := folder.with_suffix(".json")).exists():
        shutil.rmtree(folder, ignore_errors=True)
        options = f"{SOURCES[source]} --coverage --json --seed {seed} --minutes {minutes}".split()
        command = [sys.executable, "-m", "relay_gym.cli", "fuzz", "--out", folder, *options]
        with tempfile.TemporaryDirectory() as cache:
            for entry in cache_dir().iterdir():
                if not entry.name.startswith("verdicts"):
                    Path(cache, entry.name).symlink_to(entry.resolve())
            environment = os.environ | {"RELAY_GYM_CACHE": cache}
            write_file(kept, subprocess.check_output(command, env=environment, text=True))
    return json.loads(kept.read_text())


def sources(quick: bool) -> None:
    """Means over the seeds, on `all-v1` with coverage. Brackets hold each seed's causes, known ones
    included. `both` mutates what `pretrained` builds. The time of reductions counts, and that of
    training the agent does not.
    """
    sites_of()  # The table of blocks is made once, and not within a campaign.
    minutes = 0.05 if quick else float(os.environ.get("CAMPAIGN_MINUTES", 10))
    seeds = []
    with contextlib.suppress(KeyboardInterrupt):
        for seed in range(1 if quick else int(os.environ.get("CAMPAIGN_SEEDS", 3))):
            seeds.append({name: campaign(name, seed, minutes) for name in SOURCES})
    if not seeds:
        sys.exit("no seed is complete")
    for name in SOURCES:
        causes, blocks, graphs = (
            statistics.mean(records[name][key] for records in seeds)
            for key in ("causes", "blocks", "graphs")
        )
        each = ", ".join(str(records[name]["causes"]) for records in seeds)
        measured = f"{causes:.1f} causes ({each}); {blocks:,.0f} blocks; {graphs:.0f} graphs"
        report(f"`{name}`, {minutes:g} min", measured, "", None)


if __name__ == "__main__":
    run_parts(__doc__, {"sources": sources})
