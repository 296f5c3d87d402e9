"""Verdicts on a file. TVM gets its graph, and also the user's own module as it is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from relay_gym.compilers import oracle
from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.relax.backend import BACKEND
from relay_gym.compilers.backends.running import execution, run_task, task_runner
from relay_gym.compilers.loading.sources import Loaded, Source
from relay_gym.compilers.oracle import Report, signatures
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Outcome, Task, Verdict
from relay_gym.core.errors import Error
from relay_gym.graph.ir import Graph
from relay_gym.graph.sizes import static

_STAGE = "import"


def check(loaded: Loaded, pipeline: Pipeline, seed: int = 0, cache: bool = True) -> Report:
    """The graph goes first, since a fault in it can be put down to an operation and reduced."""
    graph, source, _ = loaded
    report = oracle.check(graph, pipeline, seed=seed, limits=source.limits, cache=cache)
    own = source.execution(graph)
    if report.verdict.is_fault or not own or pipeline.backend != BACKEND.name:
        return report
    if wrong := _wrong_import(source):
        return wrong
    graph = static(graph) if source.is_built_at_its_sizes else graph
    with _in_place_of(graph, own):
        found = oracle.check(graph, pipeline, seed=seed, limits=source.limits, cache=False)
    if found.verdict is Verdict.OK:
        return report if report.verdict is Verdict.INCONCLUSIVE else found
    return replace(found, message=f"in your own module: {found.message}")


def check_refused(source: Source, error: Error, pipeline: Pipeline) -> Report:
    """Without a graph no result can be judged, but the importer and the build can still fail."""
    if (own := source.execution(Graph())) and pipeline.backend == BACKEND.name:
        if wrong := _wrong_import(source):
            return wrong
        arguments = {**own.arguments, **execution(Graph(), {}, pipeline).arguments}
        outcome = run_task(replace(own, arguments=arguments | {"arguments": None}))
        verdict, stage, message = outcome.verdict, outcome.stage, outcome.message.strip()[:2000]
        if outcome.killed:
            return Report(Verdict.CRASH, stage, message)
        if verdict.is_fault and verdict is not Verdict.TIMEOUT:  # Its size may explain a timeout.
            signature = f"{verdict} in {stage}: {signatures.symptom_of(outcome)}"
            return Report(verdict, stage, f"in your own module: {message}", signature, blamed=stage)
    return Report(Verdict.UNSUPPORTED, message=str(error))


def _wrong_import(source: Source) -> Report | None:
    """The report on a model whose meaning TVM's importer changes."""
    if not (found := source.misread()):
        return None
    op, node = found
    message = f"TVM's importer changes the meaning of {node}"
    signature = f"{Verdict.WRONG_RESULT} in {_STAGE}: {op}"
    return Report(Verdict.WRONG_RESULT, _STAGE, message, signature, blamed=_STAGE)


@contextlib.contextmanager
def _in_place_of(graph: Graph, own: Task) -> Iterator[None]:
    """Run the user's module wherever the oracle asks for the outputs of its graph."""
    outer = task_runner.get(current_pool().run)

    def run(task: Task) -> Outcome:
        program = task.arguments.get("program")
        if program and program.graph.outputs == graph.outputs:
            task = replace(own, arguments={**own.arguments, **task.arguments})
        return outer(task)

    token = task_runner.set(run)
    try:
        yield
    finally:
        task_runner.reset(token)
