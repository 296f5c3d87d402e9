"""The libraries of `relay-gym optimize`, beside other runtimes and searches.

The programs of a row are timed in turns, and the fastest sample counts. A mean of ratios is
geometric. Each run of the command starts with an empty cache, and is timed from start to exit.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import optimize_peers as runtimes
from optimize_cases import Case
from optimize_held_out import TEST
from optimize_peers import THREADS, side_by_side
from optimize_programs import VALID
from optimize_store import FORMAT, STORE, TOLERANCES, distance
from peers import report, run_parts

import relay_gym
from relay_gym.agents.scoring import score
from relay_gym.agents.tuning import tune
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.runtime.pool import LocalPool, use_pool
from relay_gym.core.storage import read_record, write_record
from relay_gym.envs.optimize import OptimizeEnv

FOR_METASCHEDULE = "resnet50-strided-28", "inception-3x3-35", "convnext-expand-14"

Row = dict[str, Any]


class Outcome(NamedTuple):
    library: bytes | None
    seconds: float
    verdict: str


@contextlib.contextmanager
def empty_cache() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ["RELAY_GYM_CACHE"] = folder
        with use_pool(LocalPool()):
            yield Path(folder)


def command(*arguments: object, limit: float = 300) -> Outcome:
    """`relay-gym optimize --out`, for up to `limit` seconds."""
    with empty_cache() as folder:
        words = sys.executable, "-m", "relay_gym.cli", "optimize", *map(str, arguments)
        out, start = folder / "out" / "library.so", time.monotonic()
        try:
            done = subprocess.run(
                [*words, "--json", "--out", out.parent], capture_output=True, timeout=limit
            )
        except subprocess.TimeoutExpired:
            return Outcome(None, limit, "cut off")
        seconds = time.monotonic() - start
        if done.returncode:
            print((done.stdout + done.stderr).decode()[-1000:], file=sys.stderr)
        verdict = json.loads(done.stdout)["verdict"] if done.stdout else "refused"
        return Outcome(out.read_bytes() if out.exists() else None, seconds, verdict)


def measured(case: Case, limit: float, rounds: int) -> Row:
    """The command's seconds and verdict, the time of its library, and that of each peer."""
    case.save()
    options = "--seconds", 0, "--threads", case.threads, "--inputs", case.folder / "inputs.npz"
    library, seconds, verdict = command(case.source, *options, limit=limit)
    calls: dict[tuple[str, str], runtimes.Call] = case.peers()
    if library:
        call = runtimes.library(library, list(case.feed.values()))
        if (error := distance(call(), case.expected)) <= TOLERANCES[case.precision]:
            calls["ours", ""] = call
        else:
            verdict = f"{verdict}, but off by {error:.2g}"
    times = runtimes.by_runtime(side_by_side(calls, case.threads, rounds))
    return {"seconds": seconds, "verdict": verdict, "ours": times.pop("ours", None), "peers": times}


def speed(row: Row) -> float:
    return min(row["peers"].values()) / row["ours"] if row["ours"] else 0.0


def _table(
    part: str, cases: Mapping[str, Callable[[], Case]], limit: float, least: float, quick: bool
) -> dict[str, Row]:
    """Each row is stored at once, so an interrupted run goes on unless the source has changed."""
    folders = sorted(Path(relay_gym.__file__).parent.iterdir())
    source = b"".join(path.read_bytes() for f in folders for path in sorted(f.glob("**/*.py")))
    folder, rows = STORE / f"{part}-{quick}-{hashlib.sha256(source).hexdigest()[:12]}", {}
    for name, make in cases.items():
        if not (path := folder / f"{name}.json").exists():
            write_record(path, FORMAT, 1, measured(make(), limit, 2 if quick else 6))
        rows[name] = row = read_record(path, FORMAT, 1)
        said = f"no library ({row['verdict']}) after {row['seconds']:.0f} s"
        if row["ours"]:
            said = f"{speed(row):.2f}x: {_ms(row['ours'])}, ready in {row['seconds']:.0f} s"
        order = sorted(row["peers"].items(), key=lambda pair: pair[1])
        beside = ", ".join(f"{peer} {_ms(seconds)}" for peer, seconds in order)
        report(name, said, f"{least:g}x", speed(row) >= least, beside)
    shutil.rmtree(folder)
    return rows


def _summary(what: str, rows: Mapping[str, Row], target: float, least: float) -> None:
    speeds = {name: speed(row) for name, row in rows.items() if row["ours"]}
    mean = statistics.geometric_mean(speeds.values()) if speeds else math.nan
    said = f"{mean:.2f}x over the {len(speeds)} of {len(rows)} that gave a library"
    if speeds:
        worst, lost = min(speeds, key=speeds.__getitem__), sum(x < 1 for x in speeds.values())
        said += f"; {lost} slower than a peer, the worst at {speeds[worst]:.2f}x ({worst})"
    met = mean >= target and all(speed(row) >= least for row in rows.values())
    goal = f"{target:g}x, none under {least:g}x"
    report(f"**{what}**", said, goal, met, f"the fastest of {runtimes.versions()}")


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms"


def programs(quick: bool) -> None:
    """Short PyTorch programs with `--seconds 0`, on one thread, over the fastest of four peers.

    The kernels were designed on the first 33, and the last 30 are held out. A held-out program that
    leads to a change joins the first, and a new one of its kind takes its place. ONNX Runtime and
    OpenVINO also get attention and group norms as single operators, PyTorch also gets the layout
    with channels last, and `torch.compile` has its default mode with frozen weights. The fastest
    variant of each counts. All outputs are compared with PyTorch's, and a peer that fails or
    differs is not named. A program in int8 comes from ONNX Runtime's quantiser and is compared with
    that runtime, while PyTorch uses its own quantiser.
    """
    makers = list((VALID | TEST).items())[: 2 if quick else None]
    cases = {name: functools.partial(Case.of, name, make) for name, make in makers}
    rows = _table("programs", cases, 60, 0.8, quick)
    for what, half in () if quick else (("Designed on", VALID), ("Held out", TEST)):
        _summary(what, {name: rows[name] for name in half}, 1.5, 0.8)
    _summary("All", rows, 1.5, 0.8)
    waits = [row["seconds"] for row in rows.values()]
    in_time = sum(bool(row["ours"]) and row["seconds"] <= 30 for row in rows.values())
    said = f"{in_time} of {len(rows)}; median {statistics.median(waits):.0f} s"
    said += f", longest {max(waits):.0f} s"
    report("**A checked library within 30 s**", said, "all", in_time == len(rows))


def models(quick: bool) -> None:
    """Whole models from ONNX files with `--seconds 0`, on all cores, over the same peers.

    None was held out. The images are one photograph of 224 by 224 pixels. The text encoders get two
    passages padded to 128 tokens, and distilgpt2 gets one. Its step has a cache of 127 tokens.
    Whisper gets a synthetic sound of 5 s, padded to 30 s. ConvNeXt and EfficientNet have random
    weights. MiniLM's files are the published ones.
    """
    from optimize_models import MODELS

    names = ["minilm"] if quick else MODELS
    cases = {name: functools.partial(MODELS[name], name) for name in names}
    _summary("All", _table("models", cases, 180, 1, quick), 1.3, 1)


def waiting(quick: bool) -> None:
    """`relay-gym optimize --seconds 0 --out` on a built-in model: the median of three runs."""
    name = "mlp" if quick else "resnet18"
    uri = f"benchmark://models-v0/{name}"
    outcomes = [command(uri, "--seconds", 0) for _ in range(1 if quick else 3)]
    assert all(outcome.library for outcome in outcomes)
    middle = statistics.median(runs := [outcome.seconds for outcome in outcomes])
    report(name, f"{middle:.1f} s ({min(runs):.1f} to {max(runs):.1f})", "10 s", middle <= 10)


def scoreboard(quick: bool) -> None:
    """`relay-gym score` on the test split of Optimize-v1, with one timing of each program."""
    episodes = 1 if quick else len(list(get_dataset("kernels-v1").split("test")))
    options = {"baseline": "heuristic"}
    with empty_cache():
        scores = list(score("Optimize-v1", ["random", "pretrained"], episodes, options=options))
    for each in scores:
        speeds = (2**x for x in (each.mean_return, each.low, each.high))
        said = "{:.3g}x (95%: {:.3g} to {:.3g})".format(*speeds)
        report(f"Speed of `{each.agent}`", said, "", None, "`heuristic`: 1x")


def metaschedule(quick: bool) -> None:
    """30 s of our search beside TVM's MetaSchedule with 1,000 trials, on three test kernels.

    Both get all cores. MetaSchedule gets v0's graph passes, weights that are repacked at compile
    time, and our stopwatch. It evolves 96 candidates twice for each 50 trials; its default of 512
    and four times would take half an hour a kernel.
    """
    seconds, trials = (2, 16) if quick else (30, 1000)
    for name in FOR_METASCHEDULE[: 1 if quick else None]:
        uri, script = f"benchmark://kernels-v1/{name}", "optimize_metaschedule.py"
        ours = command(uri, "--seconds", seconds).library
        with empty_cache() as folder:
            env = OptimizeEnv(uri, threads=THREADS)
            env.reset()
            draft = tune(env, 0).draft
            options = uri, trials, THREADS, draft.space.machine.target, folder / "theirs.so"
            words = sys.executable, Path(__file__).with_name(script), *options, *draft.plan.passes
            start = time.monotonic()
            done = subprocess.check_output([*map(str, words)], text=True).splitlines()[-1]
            spent, theirs = time.monotonic() - start, (folder / "theirs.so").read_bytes()
            libraries, arguments = {"ours": ours, "theirs": theirs}, draft.measurer.arguments
            calls = {key: runtimes.library(each, arguments) for key, each in libraries.items()}
        times = side_by_side(calls, THREADS)
        peer = f"MetaSchedule {_ms(times['theirs'])} after {done} trials in {spent:.0f} s"
        met = times["ours"] <= times["theirs"]
        report(name, f"{_ms(times['ours'])} after {seconds} s", "no slower", met, peer)


if __name__ == "__main__":
    parts = programs, models, waiting, scoreboard, metaschedule
    run_parts(__doc__, {part.__name__: part for part in parts})
