"""`relay-gym check`: TVM's verdict on programs in Relay text, ONNX or TVMScript."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from relay_gym.commands._data import Data, Dims, Inputs, RunPython
from relay_gym.commands._shared import (
    BackendName,
    Json,
    JUnit,
    KnownFaults,
    Passes,
    Python,
    Ray,
    Seed,
    Target,
    WithCoverage,
    Workers,
    emit,
    own_build,
    say,
    split_names,
    workers,
)
from relay_gym.core.errors import Error

OptLevel = Annotated[int, typer.Option(min=0, max=3, help="LLVM's opt-level; 0 is the fastest.")]
Timeout = Annotated[float, typer.Option(help="The seconds that TVM may take for a program.")]
Megabytes = Annotated[int, typer.Option(help="The memory that checking a program may take.")]
StrictNan = Annotated[bool, typer.Option(help="Count a lost NaN as a wrong result.")]
Cache = Annotated[bool, typer.Option(help="Reuse and keep verdicts on disk.")]


def register(app: typer.Typer) -> None:
    app.command()(check)


def check(
    context: typer.Context,
    files: Annotated[
        list[Path],
        typer.Argument(help="Programs (.relay, .onnx, .py), folders, campaigns, or known-faults."),
    ],
    passes: Passes = "",
    backend: BackendName = "relax",
    target: Target = "llvm",
    opt_level: OptLevel = 3,
    seed: Seed = 0,
    timeout: Timeout = 120,
    megabytes: Megabytes = 8192,
    dim: Dims = None,
    inputs: Inputs = None,
    strict_nan: StrictNan = True,
    run_python: RunPython = False,
    cache: Cache = True,
    coverage: WithCoverage = False,
    python: Python = None,
    against: Annotated[
        str | None, typer.Option(metavar="PATH", help="Compare with the TVM of this Python.")
    ] = None,
    known: KnownFaults = None,
    junit: JUnit = None,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Compile and run programs, and compare their results with the reference.

    A campaign's reproducers run with the pipelines and the inputs that were stored with them.
    """
    from concurrent.futures import wait

    from relay_gym.commands._examiner import Asked, Examiner, side_by_side
    from relay_gym.compilers.backends import Pipeline
    from relay_gym.compilers.backends.running import toolchain_version
    from relay_gym.compilers.runtime.tasks import Limits
    from relay_gym.fuzz.causes import Known
    from relay_gym.fuzz.junit import Test, claim_junit, write_junit
    from relay_gym.fuzz.suite import programs_in

    pipeline = Pipeline(backend, split_names(passes), target, opt_level, strict_nan)
    examiner = Examiner(
        Asked.of(context, pipeline, seed, Data.from_options(dim, inputs, run_python)),
        Limits(timeout, megabytes),
        cache,
        coverage,
        Known(known) if known else None,
    )
    paths, tests, changes = programs_in(files, run_python), [], Counter[str]()
    if junit:
        claim_junit(junit)
    with workers(ray, count), own_build(python, backend, ray) as ours:
        baselines = {}
        if against:
            with (
                own_build(against, backend, ray) as theirs,
                side_by_side(examiner.baseline, paths) as reports,
            ):
                wait((baselines := dict(zip(paths, reports, strict=True))).values())
        with side_by_side(examiner.result, paths) as results:
            for path, future in zip(paths, results, strict=True):
                try:
                    before = baselines[path].result() if against else None
                    result = future.result()._replace(before=before)
                except Error as error:
                    say(f"error: {error}" if str(path) in str(error) else f"error: {path}: {error}")
                    tests.append(Test(str(path), "error", str(error)))
                else:
                    emit(result.record(), as_json, result.line())
                    tests.append(result.test())
                    changes[str(result.change)] += 1
        if against:
            counts = (
                f"{changes[kind]} {kind}" for kind in ("fixed", "new", "unchanged", "changed")
            )
            say(f"from {theirs} to {ours or toolchain_version(backend)}: {', '.join(counts)}")
    if not paths:
        say("the campaign has found no fault, so there is nothing to check")
    if junit:
        write_junit(junit, "relay-gym check", tests)
    statuses = {test.status for test in tests}
    raise typer.Exit(2 if "error" in statuses else int("failure" in statuses))
