"""Shrink a program and its pipeline while the same fault remains."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.compilers.backends import Checker, Pipeline, get_backend
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.oracle import Report, check, expectation
from relay_gym.compilers.oracle.signatures import symptom_of
from relay_gym.compilers.runtime.tasks import Limits, LoweringError
from relay_gym.core.errors import TypeCheckError, UsageError
from relay_gym.fuzz.editing import as_input, edited, with_dtype, with_shape
from relay_gym.graph.builder import free_attrs
from relay_gym.graph.inputs import inputs_of, with_inputs
from relay_gym.graph.ir import FLOATS, Graph, Shape, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.operators.registry import MAX_RANK
from relay_gym.graph.reference import trace
from relay_gym.graph.sizes import marked


class Case(NamedTuple):
    """A program, how it is compiled, the seed of its inputs, and what the oracle says to that."""

    graph: Graph
    pipeline: Pipeline
    seed: int
    report: Report


Edit = Callable[[], Graph]
"""Makes a simpler graph, or raises `TypeCheckError`."""


def reduce(
    graph: Graph,
    pipeline: Pipeline = Pipeline(),  # noqa: B008  (it is immutable)
    *,
    seed: int = 0,
    seconds: float = math.inf,
    limits: Limits | None = None,
    on_progress: Callable[[Case], None] | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    cache: bool = True,
) -> Case:
    """The smallest case found within `seconds` that has the same signature as the given one.

    Your own `inputs` shrink with the program, and stay with it as the `data` of its inputs.
    Raises `UsageError` if the program shows no fault.
    """
    graph = with_inputs(graph, inputs)
    report = check(graph, pipeline, seed=seed, limits=limits, cache=cache)
    if not report.signature:
        found = f"{report.verdict}: {report.message}" if report.message else report.verdict
        raise UsageError(f"there is no fault to reduce: the verdict is {found}")
    reducer = Reducer(Case(graph, pipeline, seed, report), seconds, limits, on_progress, cache)
    return reducer.run(lambda found: found.signature == report.signature)


class Reducer:
    """Holds the simplest case so far, and tries simpler ones until its time is up."""

    def __init__(
        self,
        case: Case,
        seconds: float,
        limits: Limits | None = None,
        on_progress: Callable[[Case], None] | None = None,
        cache: bool = True,
    ) -> None:
        self.case, self._on_progress, self._limits = case, on_progress, limits
        self._check = functools.partial(check, limits=limits, cache=cache)
        self._deadline = time.monotonic() + seconds
        self._test: Callable[[Case], Case | None] = lambda case: None
        self._failures: dict[object, str] = {}
        self._reports: dict[tuple[str, Pipeline, int], Report] = {}

    def run(
        self, wanted: Callable[[Report], bool], details: bool = True, same_stage: bool = True
    ) -> Case:
        """Shrink while the report is `wanted`. Without `details`, only parts are left out.

        With `same_stage`, a failure within a pass is looked for by running the passes alone, and
        only the last case is built and judged.
        """
        start, report = self.case, self.case.report
        in_pass = same_stage and report.stage == report.blamed and report.stage.startswith("pass:")
        if in_pass and (failure := self._failure_of_passes(start)):
            self._shrink(
                lambda case: case if self._failure_of_passes(case) == failure else None, details
            )
            if wanted(report := self._report(self.case)):
                self.case = self.case._replace(report=report)
                return self.case
            self.case = start

        def judged(case: Case) -> Case | None:
            return case._replace(report=found) if wanted(found := self._report(case)) else None

        self._shrink(judged, details)
        return self.case

    def _shrink(self, test: Callable[[Case], Case | None], details: bool) -> None:
        self._test, before = test, None
        with contextlib.suppress(TimeoutError):
            while self.case is not before:
                before = self.case
                self._shrink_passes()
                self._shrink_operators()
                if details:
                    self._shrink_details()
            if details:  # It comes last, since LLVM's optimiser slows every try.
                self._accepts(pipeline=replace(self.case.pipeline, opt_level=3))

    def _shrink_passes(self) -> None:
        passes = self.case.pipeline.passes
        culprit = self.case.report.blamed.removeprefix("pass:")
        blamed = [i for i, name in enumerate(passes) if culprit in (name, name.partition(":")[0])]

        def keeping(kept: Sequence[int]) -> bool:
            fewer = tuple(passes[index] for index in kept)
            return self._accepts(pipeline=replace(self.case.pipeline, passes=fewer))

        if not keeping(blamed[:1]):
            _minimise(range(len(passes)), keeping)

    def _shrink_operators(self) -> None:
        graph, blamed = self.case.graph, self.case.report.operation
        every, leaf = range(len(graph.nodes)), _with_data_at_cuts(self.case)

        def keeping(kept: Sequence[int]) -> bool:
            cut = {*every} - {*kept}
            return self._accepts_edit(functools.partial(edited, graph, cut=cut, leaf=leaf))

        if blamed is None or not keeping([blamed]):
            _minimise(every, keeping)

    def _shrink_details(self) -> None:
        self._accepts(pipeline=replace(self.case.pipeline, target="llvm"))
        self._accepts(seed=0)
        for edits in (_bypasses, _leaves, _shapes, _attributes):
            while any(map(self._accepts_edit, edits(self.case.graph))):
                pass

    def _accepts_edit(self, edit: Edit) -> bool:
        try:
            graph = edit()
            return bool(graph.nodes) and self._accepts(graph=graph)
        except (TypeCheckError, LoweringError):
            return False

    def _accepts(self, **changes: Any) -> bool:
        """Whether the changed case is a different one that shows the fault. If so, it is kept."""
        if time.monotonic() > self._deadline:
            raise TimeoutError
        if _key(case := self.case._replace(**changes)) == _key(self.case):
            return False
        self.case = (accepted := self._test(case)) or self.case
        if self._on_progress:
            self._on_progress(self.case)
        return accepted is not None

    def _report(self, case: Case) -> Report:
        if (key := _key(case)) not in self._reports:
            self._reports[key] = self._check(case.graph, case.pipeline, seed=case.seed)
        return self._reports[key]

    def _failure_of_passes(self, case: Case) -> str:
        """Its stage and symptom, or "" if there is none."""
        if (key := (case.graph.content_hash, case.pipeline.passes)) not in self._failures:
            backend = get_backend(case.pipeline.backend)
            task = backend.request(Checker.text, backend.encode(case.graph), case.pipeline.passes)
            outcome = run_task(task.within(self._limits))
            failed = outcome.verdict.is_fault
            self._failures[key] = f"{outcome.stage}: {symptom_of(outcome)}" if failed else ""
        return self._failures[key]


def _key(case: Case) -> tuple[str, Pipeline, int]:
    return case.graph.content_hash, case.pipeline, case.seed


def _with_data_at_cuts(case: Case) -> Callable[[Value], Value]:
    """With the user's own data, an input that replaces a result holds what that result was."""
    graph = case.graph
    if not inputs_of(graph):
        return lambda value: value
    exact = trace(graph, expectation(graph, case.pipeline, case.report.seed).arguments)

    @np.errstate(over="ignore")
    def leaf(value: Value) -> Value:
        is_cut = value.id in graph.producers
        return value._replace(data=np.array(exact[value.id], value.dtype)) if is_cut else value

    return leaf


def _minimise(items: Sequence[int], keeping: Callable[[Sequence[int]], bool]) -> None:
    """Drop runs of items, from halves down to single ones, as far as `keeping` the rest works."""
    kept, size = list(items), len(items)
    while size > 1:
        size = (min(size, len(kept)) + 1) // 2
        for start in reversed(range(0, len(kept), max(size, 1))):
            if keeping(rest := kept[:start] + kept[start + size :]):
                kept = rest


def _bypasses(graph: Graph) -> Iterator[Edit]:
    """Take an operation out of the middle of a chain."""
    for position, node in enumerate(graph.nodes):
        for value in dict.fromkeys(node.inputs):
            if value.id in graph.producers or value.kind == "input":
                yield functools.partial(edited, graph, bypass={position: value})


def _leaves(graph: Graph) -> Iterator[Edit]:
    """Plain inputs in place of weights and constants, and float32 in place of other floats."""

    def single(value: Value) -> Value:
        return with_dtype(value, "float32") if value.dtype in FLOATS else value

    def freed(*chosen: Value) -> Edit:
        return functools.partial(edited, graph, leaf=lambda v: as_input(v) if v in chosen else v)

    if weights := graph.parameters + graph.constants:
        yield from [freed(*weights), *map(freed, weights)]
    if any(single(value) != value for value in graph.values if value.kind != "result"):
        yield functools.partial(edited, graph, leaf=single)


def _shapes(graph: Graph) -> Iterator[Edit]:
    """Dimensions that are equal often must stay so: all of them shrink, or two, or one."""
    leaves = [value for value in graph.values if value.kind != "result"]

    def reshaped(shapes: dict[int, Shape], lost_axis: int = MAX_RANK) -> Edit:
        def leaf(value: Value) -> Value:
            if value.id not in shapes:
                return value
            symbols = [s for i, s in enumerate(value.symbols) if i != lost_axis]
            return with_shape(marked(value, symbols), shapes[value.id])

        return functools.partial(edited, graph, leaf=leaf)

    for dim in sorted({dim for value in leaves for dim in value.shape if dim > 1}, reverse=True):
        places = [(v.id, axis) for v in leaves for axis, d in enumerate(v.shape) if d == dim]
        few = places[:8]
        pairs = [{a, b} for a in few for b in few if a[0] < b[0]]
        for smaller in sorted({1, min(2, dim - 1), dim // 2, dim - 1}):
            for chosen in [{*places}, *({place} for place in places), *pairs]:
                yield reshaped(
                    {
                        v.id: tuple(
                            smaller if (v.id, axis) in chosen else d
                            for axis, d in enumerate(v.shape)
                        )
                        for v in leaves
                    }
                )
    for value in leaves:
        for axis in (a for a, dim in enumerate(value.shape) if dim == 1 and len(value.shape) > 1):
            yield reshaped({value.id: value.shape[:axis] + value.shape[axis + 1 :]}, axis)


def _attributes(graph: Graph) -> Iterator[Edit]:
    """An attribute goes back to its default, or one of its numbers moves towards 0."""
    for position, node in enumerate(graph.nodes):
        declared = get_operator(node.op).attrs
        for name, value in free_attrs(node).items():
            if value != declared[name].default:
                for simpler in (None, *_smaller(value)):
                    yield functools.partial(edited, graph, attrs={position: {name: simpler}})


def _smaller(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from ((*value[:index], less, *value[index + 1 :]) for less in _smaller(item))
    elif type(value) is int:
        yield from (less for less in sorted({0, 1, value // 2}) if 0 <= less < value)
