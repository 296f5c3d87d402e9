"""`relay-gym optimize`: its options, and what it reports."""

from __future__ import annotations

import contextlib
import enum
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from relay_gym.commands import _shared
from relay_gym.commands._data import Inputs, RunPython
from relay_gym.commands._shared import BackendName, Json, Ray, Seed, Workers, emit, say
from relay_gym.commands._stopping import gentle_stop
from relay_gym.core.errors import UsageError

if TYPE_CHECKING:
    from relay_gym.commands.optimize.searching import Winner


class Search(enum.StrEnum):
    GUIDED = "guided"
    RANDOM = "random"
    GREEDY = "greedy"
    BEAM = "beam"


def register(app: typer.Typer) -> None:
    app.command("optimize")(optimize)


def optimize(
    benchmark: Annotated[
        str, typer.Argument(metavar="FILE_OR_URI", help="A program's file, or a benchmark's URI.")
    ],
    seconds: Annotated[float, typer.Option(min=0, help="How long to search, in all.")] = 30,
    threads: Annotated[
        int | None, typer.Option(min=1, help="The program's threads; by default one a core.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the library and the replayable actions.")
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(help="A run of `train`, or a model of `tilings fit`, that guides the search."),
    ] = None,
    search: Annotated[Search, typer.Option(help="How to search.")] = Search.GUIDED,
    backend: BackendName = "relax",
    target: Annotated[str, typer.Option(help="native, or a TVM target that runs here.")] = "native",
    seed: Seed = 0,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N,...", help="An unknown size, such as batch=4 or seq=32,128."),
    ] = None,
    run_python: RunPython = False,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
    env_id: Annotated[
        str | None,
        typer.Option("--env", help="A version of Optimize; by default the newest that fits."),
    ] = None,
    inputs: Inputs = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="No Winograd, fast math or rewriting.")
    ] = False,
) -> None:
    """Search for the fastest way to compile a graph, and compare it with TVM's default."""
    from relay_gym.commands.optimize import folder, programs
    from relay_gym.commands.optimize.methods import choose_method
    from relay_gym.commands.optimize.searching import Searcher

    if not math.isfinite(seconds):
        raise UsageError(f"--seconds must be a finite number, not {seconds}")
    sizes = programs.sizes_of(dim)
    method = choose_method(env_id, backend, search.value, policy, len(sizes) > 1)
    with (
        folder.claim(out) if out else contextlib.nullcontext(),
        _shared.workers(ray, count),
        gentle_stop() as stop,
    ):
        found = programs.read(benchmark, sizes, inputs, run_python, method.starts_from_tvm)
        if backend == "relay" and (demands := found[0].demands):
            raise UsageError(f"a library of Relay cannot raise if {demands[0]}: use relax")
        searcher = Searcher(method, target, threads, exact, seed, stop, bool(out))
        winners = searcher.winners(found, seconds)
        records = list(map(_record, winners))
        passed = all(record["verdict"] == "ok" for record in records)
        paths = {}
        if out and passed:
            paths = {"library": str(out / folder.LIBRARY), "actions": str(out / folder.ACTIONS)}
            for record, saved in zip(records, folder.write(out, winners), strict=True):
                record |= paths | ({"benchmark": saved} if dim or run_python else {})
        for winner, record in zip(winners, records, strict=True):
            if not ((default := winner.default).passed or default.is_cut_off):
                gives = f"{default.verdict} {default.message:.300}"
                say(f"notice: TVM's default pipeline gives {gives}")
            heading = f"size     {winner.program.size}\n" * (len(sizes) > 1)
            emit(record, as_json, heading + _summary(winner, record) + "\n" * bool(heading))
        for name, path in () if as_json else paths.items():
            emit({}, False, f"{name:8} {path}")
    if not passed:
        if out:
            size = f" for {winners[0].program.size}" * (len(sizes) > 1)
            say(f"error: no program{size} passed its check, so {out} is as it was")
        raise typer.Exit(1)
    if any(math.isnan(record["baseline_ms"]) for record in records):
        say("error: the winner is correct, but has no baseline, since TVM's default pipeline fails")
        raise typer.Exit(1)


def _record(winner: Winner) -> dict[str, Any]:
    result, default = winner.result, winner.default
    return {
        "benchmark": winner.program.uri,
        "dims": winner.program.dims,
        "baseline_ms": 1e3 * result.baseline_seconds,
        "best_ms": 1e3 * result.seconds,
        "speedup": result.speedup,
        "verdict": result.verdict,
        "message": result.message,
        "largest_error": result.error,
        "default_verdict": "inconclusive" if default.is_cut_off else default.verdict,
        "baseline_cut_off": default.is_cut_off,
        "spread": result.spread,
        "threads": winner.env.settings["threads"],
        "env": winner.env.env_id,
        "rewrites": winner.program.rewrites,
    }


def _summary(winner: Winner, record: dict[str, Any]) -> str:
    lines, over = [winner.env.draft.describe(), ""], "more than " * record["baseline_cut_off"]
    lines += [f"rewrite  {count} x {rule}" for rule, count in record["rewrites"].items()]
    if not math.isnan(record["baseline_ms"]):
        lines.append(f"before   {over}{record['baseline_ms']:.3f} ms with TVM's default pipeline")
    if not math.isnan(record["best_ms"]):
        gain = f"{over}{record['speedup']:.1f} times as fast, " * (record["speedup"] >= 1)
        lines.append(f"after    {record['best_ms']:.3f} ms, {gain}threads: {record['threads']}")
    lines.append(f"verdict  {record['verdict']} {record['message']}".rstrip())
    if not math.isnan(record["largest_error"]):
        lines.append(
            f"error    up to {record['largest_error']:.2g} on the inputs that were checked"
        )
    return "\n".join(lines)
