"""Campaigns at equal wall time: the causes that each source finds, and what it reaches of TVM.

Each campaign takes CAMPAIGN_MINUTES (10), with a worker on each usable core. Finished ones are kept
in CAMPAIGN_FOLDER (`perf-campaigns` in the cache) and not run again: empty it after a change to
the code. The rows are of the first CAMPAIGN_SEEDS (3) seeds, and of fewer after Ctrl-C.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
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
PASSES = "blocks in relax/transform"

Record = dict[str, Any]
MEASURES: dict[str, Callable[[Record], int]] = {
    "causes": lambda record: record["causes"],
    "blocks": lambda record: record["blocks"],
    PASSES: lambda record: record["blocks_by_part"]["relax"]["relax/transform"],
    "graphs": lambda record: record["graphs"],
}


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


class Comparison:
    """The sources take turns within each seed. Only seeds that all have finished count."""

    def __init__(self, sources: Sequence[str], quick: bool) -> None:
        sites_of()  # The table of blocks is made once, and not within a campaign.
        minutes = 0.05 if quick else float(os.environ.get("CAMPAIGN_MINUTES", 10))
        self._seeds: list[dict[str, Record]] = []
        with contextlib.suppress(KeyboardInterrupt):
            for seed in range(1 if quick else int(os.environ.get("CAMPAIGN_SEEDS", 3))):
                self._seeds.append({name: campaign(name, seed, minutes) for name in sources})
        if not self._seeds:
            sys.exit("no seed is complete")
        self.effort = f"{minutes:g} min; cores: {usable_cores()}; seeds: {len(self._seeds)}"

    def mean(self, source: str, measure: str) -> float:
        return statistics.mean(self._counts(source, measure))

    def ratio(self, source: str, peer: str, measure: str) -> float:
        return self.mean(source, measure) / (self.mean(peer, measure) or float("nan"))

    def shown(self, source: str, measure: str, peer: str = "") -> str:
        each = "; ".join(f"{count:,}" for count in self._counts(source, measure))
        times = f", {self.ratio(source, peer, measure):.2f}x" if peer else ""
        return f"{self.mean(source, measure):,.1f} ({each}){times}"

    def _counts(self, source: str, measure: str) -> list[int]:
        return [MEASURES[measure](records[source]) for records in self._seeds]


def sources(quick: bool) -> None:
    """Means over the seeds, on `all-v1` with coverage. `both` mutates what `pretrained` builds.

    All share the steering, the choice of passes and the reductions, whose time counts. Those under
    way at the end are finished. Causes are merged by evidence, known ones included. `pretrained`
    chooses among drafts, whose blocks count too; its training, given under Goals, does not.
    """
    runs = Comparison(tuple(SOURCES), quick)
    for measure in MEASURES:
        for source in tuple(SOURCES)[1:]:
            ratio = runs.ratio(source, "constrained", measure)
            targets = {"causes": ("1.3x", ratio >= 1.3), "blocks": ("more", ratio > 1)}
            target = targets.get(measure) if source == "pretrained" else None
            report(
                f"{measure}: `{source}` ({runs.effort})",
                runs.shown(source, measure, "constrained"),
                *(target or ("", None)),
                f"`constrained` {runs.shown('constrained', measure)}",
            )


if __name__ == "__main__":
    run_parts(__doc__, {"sources": sources})
