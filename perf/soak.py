"""A long run, which must lose no work and must not grow. It takes SOAK_MINUTES (60)."""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
from peers import report, run_parts

from relay_gym.agents.runs import load_checkpoint, load_policy
from relay_gym.fuzz.store import FILE

SECONDS_BETWEEN_KILLS = 3
KILLS_PER_SERVER = 40
CAMPAIGN = ("--opset", "all-v1", "-g", "mutation", "--coverage")
ENVIRONMENTS = ("GraphBuild-v1", "Optimize-v1", "Layout-v1")


def start(*arguments: object) -> psutil.Popen:
    command = [sys.executable, "-m", "relay_gym.cli", *map(str, arguments), "--json"]
    command += ["--workers", "1"]
    return psutil.Popen(command, stdout=subprocess.PIPE)


def footprint(owners: list[psutil.Popen]) -> tuple[float, int]:
    """Megabytes and open files of the owners and their fork servers. Workers come and go."""
    lasting = [*owners, *(server for owner in owners for server in owner.children())]
    return sum(p.memory_info().rss for p in lasting) / 1e6, sum(p.num_fds() for p in lasting)


def soak(minutes: float, folder: Path) -> None:
    campaign = *CAMPAIGN, "--policy", "pretrained", "--minutes", minutes
    fuzz = start("fuzz", *campaign, "--out", folder / "fuzz")
    runs = [start("train", "--env", e, "--steps", 10**9, "--out", folder / e) for e in ENVIRONMENTS]
    owners, rng = [fuzz, *runs], random.Random(0)
    seen: set[psutil.Process] = set()
    samples, killed, began = [], 0, time.monotonic()
    try:
        while fuzz.poll() is None and time.monotonic() - began < 60 * minutes + 600:
            time.sleep(SECONDS_BETWEEN_KILLS)
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                samples.append(footprint(owners))
                seen.update(p for owner in owners for p in owner.children(recursive=True))
                server = rng.choice([p for o in owners for p in o.children() if p.children()])
                (
                    rng.choice(server.children()) if (killed + 1) % KILLS_PER_SERVER else server
                ).kill()
                killed += 1
        for run in runs:
            run.send_signal(signal.SIGINT)
        statuses = fuzz.wait(1), *(run.wait(120) for run in runs)
    finally:
        for owner in owners:
            if owner.poll() is None:
                owner.kill()
    left = [p for p in psutil.wait_procs(seen, timeout=5)[1] if p.status() != psutil.STATUS_ZOMBIE]
    summary = json.load(fuzz.stdout)
    with contextlib.closing(sqlite3.connect(folder / "fuzz" / FILE)) as store:
        numbers = [
            number for [number] in store.execute("SELECT number FROM trials ORDER BY number")
        ]
    whole = numbers == list(range(summary["graphs"])) and "SIGKILL" not in str(summary["groups"])
    steps = {e: load_checkpoint(folder / e, load_policy(folder / e)).steps for e in ENVIRONMENTS}
    report(
        f"{minutes:g} min of training and fuzzing, {killed} kills",
        f"{len(numbers):,} graphs ({'none' if whole else 'some'} lost),"
        f" {summary['blocks']:,} blocks reached;"
        f" steps: {', '.join(f'{env} {count:,}' for env, count in steps.items())};"
        f" exit statuses {statuses}, {len(left)} processes left",
        "no hang, loss or leftover",
        whole and statuses == (0, *[130] * len(runs)) and all(steps.values()) and not left,
    )
    for name, column in zip(("megabytes", "open files"), zip(*samples, strict=True), strict=True):
        report_level(f"{name} in that run", column)


def report_level(name: str, samples: Sequence[float]) -> None:
    size = len(samples) // 4
    quarters = [statistics.median(samples[i * size : (i + 1) * size]) for i in range(4)]
    medians = ", ".join(f"{median:.0f}" for median in quarters)
    report(
        name,
        f"{medians} by quarter; {max(samples):.0f} at most",
        "the last quarter within 10% of the second",
        quarters[3] <= 1.1 * quarters[1],
    )


def kills(quick: bool) -> None:
    """Three `train` commands and `fuzz` with coverage run together, while one of their workers or
    fork servers is killed every 3 s. Memory and open files are medians. In a run much shorter than
    an hour, caches are still filling and a slow leak would not show.
    """
    with tempfile.TemporaryDirectory() as folder:
        soak(1 if quick else float(os.environ.get("SOAK_MINUTES", 60)), Path(folder))


if __name__ == "__main__":
    run_parts(__doc__, {"kills": kills})
