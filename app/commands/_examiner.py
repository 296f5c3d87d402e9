"""How `check` and `reduce` get from a file to its job, and `check` to its result."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import typer

from relay_gym.commands._data import Data
from relay_gym.compilers import loading
from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.coverage import coverage_if_possible
from relay_gym.compilers.oracle import Report
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import CompilerError, Limits, LoweringError, Verdict
from relay_gym.core.errors import TypeCheckError
from relay_gym.fuzz.causes import Evidence, Known
from relay_gym.fuzz.results import Result
from relay_gym.fuzz.suite import fault_beside
from relay_gym.graph.inputs import read_inputs
from relay_gym.graph.ir import Graph
from relay_gym.graph.text import UnsupportedConstruct

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Asked:
    """A reproducer runs as it was stored, but for what the user has asked for."""

    options: Mapping[str, Any]
    """The fields of a `Pipeline` that the user gave."""
    seed: int | None
    data: Data

    @classmethod
    def of(cls, context: typer.Context, pipeline: Pipeline, seed: int, data: Data) -> Asked:
        def is_given(name: str) -> bool:
            return getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"

        options = {name: value for name, value in vars(pipeline).items() if is_given(name)}
        return cls(options, seed if is_given("seed") else None, data)

    def job(self, path: Path) -> tuple[Pipeline, int, Data]:
        if (fault := fault_beside(path)) is None:
            return Pipeline(**self.options), self.seed or 0, self.data
        stored, data = fault.pipeline, self.data
        if self.options.get("backend", stored.backend) != stored.backend:
            stored = dataclasses.replace(stored, passes=())
        if fault.inputs and self.seed is None and not data.dims and data.arrays is None:
            data = data._replace(arrays=read_inputs(fault.inputs))
        seed = fault.seed if self.seed is None else self.seed
        return dataclasses.replace(stored, **self.options), seed, data


@dataclasses.dataclass(frozen=True)
class Examiner:
    asked: Asked
    limits: Limits
    cache: bool
    coverage: bool = False
    known: Known | None = None

    def result(self, path: Path) -> Result:
        pipeline, seed, data = self.asked.job(path)
        reach = coverage_if_possible(pipeline.backend) if self.coverage else None
        with reach.recording() if reach else contextlib.nullcontext():
            graph, report = self._report(path, pipeline, seed, data, self.cache and not reach)
        evidence = Evidence.of(graph, pipeline.backend, report)
        known = self.known.name_of(evidence) if self.known else None
        counts = {unit: getattr(reach, unit, None) for unit in ("blocks", "lines")}
        return Result(path, pipeline, report, known, coverage=counts if self.coverage else {})

    def baseline(self, path: Path) -> Report:
        """An older build may lack an operator that the program needs."""
        try:
            return self._report(path, *self.asked.job(path), self.cache)[1]
        except LoweringError as error:
            return Report(Verdict.UNSUPPORTED, message=str(error))

    def _report(
        self, path: Path, pipeline: Pipeline, seed: int, data: Data, cache: bool
    ) -> tuple[Graph, Report]:
        try:
            loaded = data.read(path, self.limits)
        except (UnsupportedConstruct, CompilerError) as error:
            return Graph(), loading.check_refused(data.source(path, self.limits), error, pipeline)
        except TypeCheckError as error:
            return Graph(), Report(Verdict.INVALID, message=str(error))
        return loaded.graph, loading.check(loaded, pipeline, seed, cache)


@contextlib.contextmanager
def side_by_side(job: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[list[Future[T]]]:
    """A thread for each worker. An interrupt does not wait for them."""
    threads = ThreadPoolExecutor(current_pool().size)
    try:
        yield [threads.submit(job, path) for path in paths]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
