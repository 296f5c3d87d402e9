"""The verdict on a program: compile it, run it, compare it with the reference, and lay blame."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import hashlib
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from numpy.typing import ArrayLike

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.relax.backend import BACKEND as RELAX
from relay_gym.compilers.backends.running import (
    build_identity,
    execute,
    host_cpu,
    toolchain_version,
)
from relay_gym.compilers.oracle.arguments import choose_arguments
from relay_gym.compilers.oracle.comparison import Expectation
from relay_gym.compilers.oracle.signatures import family, place_of, symptom_of
from relay_gym.compilers.runtime import cache as disk_cache
from relay_gym.compilers.runtime import memory
from relay_gym.compilers.runtime.calls import spend
from relay_gym.compilers.runtime.tasks import CompilerError, Limits, Outcome, Verdict
from relay_gym.compilers.runtime.worker.protocol import NOTHING_RAN
from relay_gym.core.errors import TooLarge, whole_number
from relay_gym.graph import reference
from relay_gym.graph.builder import main_results
from relay_gym.graph.costs import check_comparison
from relay_gym.graph.inputs import with_inputs
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.sizes import both_sizes

_ATTEMPTS_IF_INCONCLUSIVE = 2
_STEPS_A_SECOND = 5e8
"""Unscheduled kernels do at least this many, so that a timeout is not due to the program's size."""
_OPERATORS_A_MINUTE = 5000
_IN_PLACE = "DataflowUseInplaceCalls"
_ERRORS = {Verdict.COMPILE_ERROR, Verdict.RUN_ERROR, Verdict.CRASH}
_RAN = {Verdict.OK, Verdict.INCONCLUSIVE, Verdict.WRONG_RESULT}


@dataclass(frozen=True)
class Report:
    """What became of one program under one pipeline."""

    verdict: Verdict
    stage: str = ""
    """The last stage that began: "infer", "pass:NAME", "compile" or "run"."""
    message: str = ""
    signature: str = ""
    """For a fault, the name of its kind. Programs that fail in one way share it.

    It is empty for any other verdict, and for the `crash` of a worker that was killed from outside.
    """
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The time that TVM spent in each stage, when the verdict was first reached."""
    blamed: str = ""
    """For a fault: "pass:NAME", a stage of the default build, or an operator."""
    operation: int | None = None
    """If an operator is blamed: its position in the graph."""
    seed: int = 0
    """The seed of the inputs that gave the verdict, for `expectation`."""
    fired: Sequence[str] = ()
    """The pipeline's passes that changed the program. `ok` says nothing about the others."""
    ran: bool = False
    """Whether compiled code ran. For a target that cannot, `ok` means only that it compiles."""
    place: str = ""
    """For an error: the file and the line of TVM's that raised it."""
    judged: float | None = None
    """If outputs were compared: the share of their elements that are shown right or wrong."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "fired", tuple(self.fired))


class _Killed(CompilerError):
    """Something else kept killing the worker, which says nothing about the program."""


def check(
    graph: Graph,
    pipeline: Pipeline = Pipeline(),  # noqa: B008  (it is immutable)
    *,
    seed: int = 0,
    limits: Limits | None = None,
    cache: bool = True,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> Report:
    """Compile the graph, run it on seeded inputs, and compare it with the reference.

    A fault is put down to the first pass that brings it about, and a wrong result otherwise to
    the first operator that diverges. Inconclusive inputs are replaced once by others.
    A program too large for the `limits` is `unsupported`.
    `inputs` gives your own data for some or all of them.
    """
    graph = with_inputs(graph, inputs)
    seed, limits = whole_number("seed", seed, 0), limits or Limits()
    key = _cache_key(graph, pipeline, seed, limits) if cache else None
    if key and (record := disk_cache.load(key)):
        for _ in range(record.pop("calls")):
            spend()
        return Report(**record | {"verdict": Verdict(record["verdict"])})
    inquiry = _Inquiry(pipeline, limits)
    try:
        with memory.reserved(_bytes_needed(graph, limits)):
            report = inquiry.report(graph, seed)
    except _Killed as killed:
        return Report(
            killed.outcome.verdict, killed.outcome.stage, killed.outcome.message, seed=seed
        )
    except (TooLarge, MemoryError) as error:
        message = f"too large to check: {str(error) or 'out of memory'}"
        return Report(Verdict.UNSUPPORTED, message=message, seed=seed)
    if key and report.verdict is not Verdict.TIMEOUT:
        disk_cache.store(key, dataclasses.asdict(report) | {"calls": inquiry.calls})
    return report


def expectation(graph: Graph, pipeline: Pipeline, seed: int) -> Expectation:
    """The arguments that `check` uses for a `Report.seed`, and what they must give."""
    fast_math = "fast-math" in pipeline.target or any("FastMath" in p for p in pipeline.passes)
    half = any(name.startswith("ToMixedPrecision") for name in pipeline.passes)
    requantized = any(name.startswith("FakeQuantizationToInteger") for name in pipeline.passes)
    strict_nan = pipeline.strict_nan and "fast-math" not in pipeline.target  # It assumes no NaN.
    options = fast_math, half, strict_nan, requantized
    first, *again = (
        Expectation(each, choose_arguments(each, seed), *options)
        for each in (graph, *both_sizes(graph)[1:])
    )
    return replace(first, again=tuple(again))


def _bytes_needed(graph: Graph, limits: Limits) -> int:
    """Raises `TooLarge` for a program that could pass a limit by its size alone."""
    seconds = max(limits.seconds, 120)
    if len(graph.nodes) > (most := int(_OPERATORS_A_MINUTE * seconds / 60)):
        raise TooLarge(f"it has {len(graph.nodes)} operators, and the limit is {most}")
    steps = _STEPS_A_SECOND * seconds
    return sum(check_comparison(sized, limits.megabytes, steps) for sized in both_sizes(graph))


@dataclass
class _Inquiry:
    """The runs that lead to one report. `calls` counts them, so that a cached one costs as much."""

    pipeline: Pipeline
    limits: Limits
    calls: int = 0

    def report(self, graph: Graph, seed: int) -> Report:
        for attempt in range(seed, seed + _ATTEMPTS_IF_INCONCLUSIVE):
            expected = expectation(graph, self.pipeline, attempt)
            report = replace(self._observe(expected, self.pipeline.passes), seed=attempt)
            if report.verdict is not Verdict.INCONCLUSIVE:
                break
        if report.verdict is Verdict.WRONG_RESULT:
            report = self._blame_wrong_result(report, expected)
        elif self.pipeline.passes and report.verdict in _ERRORS:
            report = self._blame_failure(report, expected)
        if not report.verdict.is_fault:
            return replace(report, signature="")
        blamed = report.blamed or report.stage
        signature = f"{report.verdict} in {blamed}: {report.signature}"
        return replace(report, blamed=blamed, signature=signature)

    def _execute(self, expected: Expectation, passes: tuple[str, ...]) -> Outcome:
        self.calls += 1
        pipeline = replace(self.pipeline, passes=passes)
        again = [each.arguments for each in expected.again]
        outcome = execute(expected.graph, expected.arguments, pipeline, self.limits, again)
        if outcome.killed:
            raise _Killed(outcome)
        return outcome

    def _observe(self, expected: Expectation, passes: tuple[str, ...]) -> Report:
        """One run. The signature holds only the symptom so far."""
        outcome = self._execute(expected, passes)
        verdict, message = outcome.verdict, outcome.message.strip()[:2000]
        symptom, ran, judged = symptom_of(outcome), outcome.stage == "run", None
        if verdict is Verdict.OK:
            verdict, message = expected.judge_runs(outcome.value)
            symptom, judged = _kind_of_difference(message), expected.share_judged(outcome.value)
        elif message.startswith(NOTHING_RAN):
            verdict = Verdict.OK
        elif "SIGILL" in message and ran and not _is_for_this_cpu(self.pipeline):
            verdict, ran = Verdict.OK, False
            message = f"{NOTHING_RAN}: this CPU lacks an instruction of {self.pipeline.target}"
        elif ran and any(each.bounds().hazardous for each in (expected, *expected.again)):
            verdict = Verdict.INCONCLUSIVE
            message += ", but an index or an integer divisor is undefined for these inputs"
        report = Report(verdict, outcome.stage, message, symptom, outcome.seconds)
        place = place_of(outcome) if verdict.is_fault else ""
        return replace(report, fired=outcome.fired, ran=ran, place=place, judged=judged)

    def _blame_failure(self, report: Report, expected: Expectation) -> Report:
        """A failure that the default build has too is the build's, whichever pass meets it."""
        plain = self._observe(expected, ())
        if plain.signature == report.signature:
            return replace(report, blamed=plain.stage)
        if report.stage.startswith("pass:") or plain.verdict not in _RAN:
            return report
        return self._blame_pass(report, expected)

    def _blame_wrong_result(self, report: Report, expected: Expectation) -> Report:
        graph, passes = expected.graph, self.pipeline.passes
        plain = self._observe(expected, ()).verdict if passes else report.verdict
        if plain in _RAN - {Verdict.WRONG_RESULT}:
            return self._blame_pass(report, expected)
        used = (value for node in graph.needed_for(graph.outputs).nodes for value in node.inputs)
        live = {value.id for value in (*graph.outputs, *used)}  # Dead code is to blame for nothing.
        nodes = enumerate(graph.nodes)
        results = [(i, v) for i, node in nodes for v in main_results(node) if v.id in live]
        exposed = expected.of_values([value for _, value in results])
        outcome = self._execute(exposed, () if plain in _RAN else passes)
        runs = exposed.by_run(outcome.value) if outcome.verdict is Verdict.OK else ()
        if wrong := next((found for run, part in runs for found in run.wrong_outputs(part)), None):
            position = results[wrong[0]][0]
            op = graph.nodes[position].op
            return replace(
                report,
                message=f"{report.message}; the first to diverge is operation {position}, {op}",
                signature=_kind_of_difference(wrong[1]),
                blamed=family(op),
                operation=position,
            )
        return replace(report, blamed="compile")  # It shows only where values are not kept.

    def _blame_pass(self, report: Report, expected: Expectation) -> Report:
        """Bisect for the first pass after which the program fails."""
        passes = self.pipeline.passes

        def fails_after(last: int) -> bool:
            return self._observe(expected, passes[: last + 1]).verdict is report.verdict

        name = passes[first := bisect.bisect_left(range(len(passes) - 1), True, key=fails_after)]
        if report.verdict is Verdict.WRONG_RESULT and _IN_PLACE in passes[:first]:
            why = f"{name} cannot follow {_IN_PLACE}, which overwrites values that it finds dead"
            return replace(report, verdict=Verdict.UNSUPPORTED, message=why)
        is_variant = name not in RELAX.user_passes and not name.endswith(":off")
        blamed = name.partition(":")[0] if is_variant else name
        return replace(report, blamed=f"pass:{blamed}", message=f"after {name}: {report.message}")


def _is_for_this_cpu(pipeline: Pipeline) -> bool:
    target, here = pipeline.target_config, host_cpu(pipeline.backend)
    return "mattr" not in target and target.get("mcpu", here) == here


def _kind_of_difference(message: str) -> str:
    if message.endswith("not nan"):
        return "a lost NaN"
    if message.endswith(("not inf", "not -inf")):
        return "a lost infinity"
    return "values" if "is wrong in" in message else "type"


def _cache_key(graph: Graph, pipeline: Pipeline, seed: int, limits: Limits) -> str | None:
    """None if a user's code takes part, since nothing tells when that changes."""
    own = all(OPERATORS.is_built_in(node.op) for node in graph.nodes)
    users = {*RELAX.user_passes, *RELAX.user_lowerings}
    if not own or users & {*pipeline.passes, *(node.op for node in graph.nodes)}:
        return None
    build = toolchain_version(pipeline.backend), build_identity(pipeline.backend)
    toolchain = build, platform.machine(), _own_code()
    return repr((graph.content_hash, pipeline, seed, limits, toolchain))


@functools.cache
def _own_code() -> str:
    """A hash of the lowerings, the reference and the oracle, on which every verdict rests."""
    folders = Path(__file__).parents[1], Path(reference.__file__).parent
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
