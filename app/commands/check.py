"""`relay-gym check`: TVM's verdict on programs in Relay text, ONNX or TVMScript."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from relay_gym.commands._data import Data, Dims, Inputs, RunPython, StrictNan
from relay_gym.commands._shared import (
    BackendName,
    Json,
    Passes,
    Ray,
    Seed,
    Target,
    WithCoverage,
    Workers,
    emit,
    say,
    split_names,
    workers,
)
from relay_gym.core.errors import Error, TypeCheckError, UsageError

if TYPE_CHECKING:
    from relay_gym.compilers.backends import Pipeline
    from relay_gym.compilers.oracle import Report
    from relay_gym.compilers.runtime.tasks import Limits

OptLevel = Annotated[int, typer.Option(min=0, max=3, help="LLVM's opt-level; 0 is the fastest.")]
Timeout = Annotated[float, typer.Option(help="The seconds that TVM may take for a program.")]
Megabytes = Annotated[int, typer.Option(help="The memory that checking a program may take.")]
Cache = Annotated[bool, typer.Option(help="Reuse and keep verdicts on disk.")]


def register(app: typer.Typer) -> None:
    app.command()(check)


def check(
    files: Annotated[list[Path], typer.Argument(help=".relay, .onnx or .py files, or folders.")],
    passes: Passes = "",
    backend: BackendName = "relax",
    target: Target = "llvm",
    opt_level: OptLevel = 3,
    seed: Seed = 0,
    timeout: Timeout = 120,
    megabytes: Megabytes = 8192,
    dim: Dims = None,
    inputs: Inputs = None,
    strict_nan: StrictNan = False,
    run_python: RunPython = False,
    cache: Cache = True,
    coverage: WithCoverage = False,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Compile and run programs, and compare their results with the reference."""
    from concurrent.futures import ThreadPoolExecutor

    from relay_gym.compilers.backends import Pipeline
    from relay_gym.compilers.coverage import coverage_if_possible
    from relay_gym.compilers.runtime.pool import current_pool
    from relay_gym.compilers.runtime.tasks import Limits

    pipeline = Pipeline(backend, split_names(passes), target, opt_level, strict_nan)
    data = Data.from_options(dim, inputs, run_python)
    limits, status = Limits(timeout, megabytes), 0
    paths = [path for given in files for path in _programs(given, run_python)]

    def examine(path: Path) -> tuple[Report, dict[str, int | None]]:
        if not (reach := coverage and coverage_if_possible(backend)):
            report = _report(path, data, pipeline, seed, limits, cache)
            return report, dict.fromkeys(("blocks", "lines") if coverage else ())
        with reach.recording():
            report = _report(path, data, pipeline, seed, limits, cache=False)
        return report, {"blocks": reach.blocks, "lines": reach.lines}

    with workers(ray, count):
        threads = ThreadPoolExecutor(current_pool().size)
        try:
            futures = [threads.submit(examine, path) for path in paths]
            for path, future in zip(paths, futures, strict=True):
                try:
                    report, counts = future.result()
                except Error as error:
                    say(f"error: {error}" if str(path) in str(error) else f"error: {path}: {error}")
                    status = 2
                    continue
                fields = {
                    name: getattr(report, name) for name in ("verdict", "message", "signature")
                }
                reached = f" ({counts['blocks']} blocks)" if counts.get("blocks") else ""
                line = f"{path}: {report.verdict}{reached}  {' '.join(report.message.split()):.300}"
                emit({"file": str(path), **fields, **counts}, as_json, line.rstrip())
                status = max(status, int(report.verdict != "ok"))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    raise typer.Exit(status)


def _programs(given: Path, run_python: bool) -> list[Path]:
    from relay_gym.compilers.loading import program_files

    found = program_files(given, run_python) if given.is_dir() else [given]
    if not found:
        raise UsageError(f"{given} holds no .relay or .onnx files")
    return found


def _report(
    path: Path, data: Data, pipeline: Pipeline, seed: int, limits: Limits, cache: bool
) -> Report:
    from relay_gym.compilers import loading, oracle
    from relay_gym.compilers.runtime.tasks import CompilerError, Verdict
    from relay_gym.graph.text import UnsupportedConstruct

    try:
        loaded = data.read(path, limits)
    except UnsupportedConstruct as error:
        return oracle.Report(Verdict.UNSUPPORTED, message=str(error))
    except TypeCheckError as error:
        return oracle.Report(Verdict.INVALID, message=str(error))
    except CompilerError as error:
        return loading.failed_import(error)
    wrong = loading.wrong_import(loaded, seed, limits)
    return wrong or oracle.check(loaded.graph, pipeline, seed=seed, limits=limits, cache=cache)
