"""Train in each v1 environment and fuzz with coverage, while a worker is killed every few seconds.

It takes SOAK_MINUTES (60). Now and then, a fork server is killed in place of a worker.
"""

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
from pathlib import Path

import psutil
from peers import report, run_parts

from relay_gym.agents.runs import load_checkpoint, load_policy
from relay_gym.fuzz.store import FILE

SECONDS_BETWEEN_KILLS = 3
KILLS_PER_SERVER = 40
CAMPAIGN = ("--opset", "all-v1", "--policy", "pretrained", "-g", "mutation", "--coverage")
ENVIRONMENTS = ("GraphBuild-v1", "Optimize-v1", "Layout-v1")


def start(*arguments: object) -> psutil.Popen:
    """Its progress and its errors show on our stderr."""
    command = [sys.executable, "-m", "relay_gym.cli", *map(str, arguments), "--json"]
    command += ["--workers", "1"]
    return psutil.Popen(command, stdout=subprocess.PIPE)


def footprint(owners: list[psutil.Popen]) -> tuple[float, int]:
    """Megabytes and open files of the owners and their fork servers. Workers come and go."""
    lasting = [*owners, *(server for owner in owners for server in owner.children())]
    return sum(p.memory_info().rss for p in lasting) / 1e6, sum(p.num_fds() for p in lasting)


def soak(minutes: float, folder: Path) -> None:
    fuzz = start("fuzz", *CAMPAIGN, "--minutes", minutes, "--out", folder / "fuzz")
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
                server = rng.choice([p for owner in owners for p in owner.children()])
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
    quarter = len(samples) // 4
    for column, name in enumerate(("megabytes", "open files")):
        early, late = (
            statistics.median(sample[column] for sample in part)
            for part in (samples[quarter : 2 * quarter], samples[3 * quarter :])
        )
        measured = f"{early:.0f} in the second quarter, {late:.0f} in the last"
        report(
            f"{name} in that run", measured, "flat (within 10%)", abs(late - early) <= 0.1 * early
        )


def kills(quick: bool) -> None:
    """Memory and files are those of the four commands and their fork servers.

    In a run much shorter than an hour, caches are still filling and a slow leak would not show.
    """
    with tempfile.TemporaryDirectory() as folder:
        soak(1 if quick else float(os.environ.get("SOAK_MINUTES", 60)), Path(folder))


if __name__ == "__main__":
    run_parts(__doc__, {"kills": kills})
