"""A quick look at the command's first plans, on one thread, against the peers' stored times.

Run `optimize_prepare.py` first. The figures are for development, and prove no target.
"""

from __future__ import annotations

import argparse
import fnmatch
import statistics
import time
import traceback
from pathlib import Path

import gymnasium
from optimize_store import FORMAT, STORE

import relay_gym
from relay_gym.agents.tuning.advisors import usual
from relay_gym.compilers.tuning.preparing import prepared
from relay_gym.core.storage import read_record
from relay_gym.graph.inputs import read_inputs, with_inputs


def tried(folder: Path, env_id: str, shows_plan: bool) -> float:
    """Prints a row, and returns the speed over the fastest peer: 0 if the check fails."""
    case, peers = (read_record(folder / f"{x}.json", FORMAT, 1) for x in ("case", "peers"))
    start = time.monotonic()
    graph = relay_gym.load(folder / case["source"], case["dims"])
    graph = with_inputs(graph, read_inputs(folder / "inputs.npz"))
    graph = prepared(graph, centring=env_id != "Optimize-v2").graph
    env = gymnasium.make(f"relay_gym/{env_id}", benchmark=graph, threads=1).unwrapped
    env.reset()
    draft = env.draft.follow(usual)
    checked, ready = draft.measurer.check(draft.plan), time.monotonic() - start
    (seconds,) = draft.measurer.time_plans([draft.plan])
    peer, theirs = min(peers["times"].items(), key=lambda pair: pair[1])
    print(
        f"{folder.name:26} {theirs / seconds:5.2f}x {1e3 * seconds:8.2f} ms  {peer:13}"
        f" {1e3 * theirs:7.2f} ms  ready in {ready:4.1f} s  {checked.verdict} {checked.message}",
        *draft.describe().splitlines() * shows_plan,
        sep="\n    ",
        flush=True,
    )
    return theirs / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="valid, models, or patterns such as 'conv*'")
    parser.add_argument("--env", default="Optimize-v2")
    parser.add_argument("--brief", action="store_true", help="leave the plans out")
    arguments, speeds = parser.parse_args(), []
    for path in sorted(STORE.glob("*/peers.json")):
        names = path.parent.name, read_record(path, FORMAT, 1)["group"]
        if any(fnmatch.filter(names, pattern) for pattern in arguments.names):
            try:
                speeds.append(tried(path.parent, arguments.env, not arguments.brief))
            except Exception:
                print(f"{names[0]} failed:\n{traceback.format_exc(-4)}", flush=True)
                speeds.append(0)
    if not speeds:
        parser.error(f"nothing of those names has been prepared in {STORE}")
    if passed := [speed for speed in speeds if speed]:
        mean = statistics.geometric_mean(passed)
        print(f"{len(passed)} of {len(speeds)} pass: mean {mean:.2f}x, least {min(passed):.2f}x")


if __name__ == "__main__":
    main()
