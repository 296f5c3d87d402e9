"""The verdict on a program: compile it, run it, compare it with the reference, and lay blame."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from relay_gym.compilers import cache as disk_cache
from relay_gym.compilers import signatures
from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.comparison import Expectation, Judgement, choose_arguments, judge
from relay_gym.compilers.relax_backend import BACKEND as RELAX
from relay_gym.compilers.running import execute, toolchain_version
from relay_gym.compilers.tasks import Limits, Outcome, ToolchainError, Verdict
from relay_gym.graph import reference
from relay_gym.graph.builder import main_results
from relay_gym.graph.errors import whole_number
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.operators import OPSETS

__all__ = ["Expectation", "Judgement", "Report", "check", "judge"]

_ATTEMPTS_IF_KILLED = 3


@dataclass(frozen=True)
class Report:
    """What became of one program under one pipeline."""

    verdict: Verdict
    stage: str = ""
    """Where it failed: "infer", "pass:NAME", "compile" or "run"."""
    message: str = ""
    signature: str = ""
    """For a fault, the name of its kind. Programs that fail for one cause share it."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The time that TVM spent in each stage, when the verdict was first reached."""
    culprit: int | None = None
    """For a wrong result that no pass causes: the position of the first operation to diverge."""
    seed: int = 0
    """The seed of the inputs, for `choose_arguments`."""


def check(
    graph: Graph,
    pipeline: Pipeline = Pipeline(),  # noqa: B008  (it is immutable)
    *,
    seed: int = 0,
    limits: Limits | None = None,
    cache: bool = True,
) -> Report:
    """Compile the graph, run it on seeded inputs, and compare it with the reference.

    A wrong result is put down to the first pass, or else the first operator, that diverges.
    """
    seed, limits = whole_number("seed", seed, 0), limits or Limits()
    key = _cache_key(graph, pipeline, seed, limits) if cache else None
    if key and (record := disk_cache.load(key)):
        return Report(**record | {"verdict": Verdict(record["verdict"])})
    report = _check(graph, pipeline, seed, limits)
    if key and report.verdict is not Verdict.TIMEOUT:
        disk_cache.store(key, dataclasses.asdict(report))
    return report


def expectation(graph: Graph, pipeline: Pipeline, arguments: Mapping[str, Array]) -> Expectation:
    return Expectation(graph, arguments, any("FastMath" in name for name in pipeline.passes))


def _check(graph: Graph, pipeline: Pipeline, seed: int, limits: Limits) -> Report:
    expected = expectation(graph, pipeline, choose_arguments(graph, seed))
    outcome = _execute(expected, pipeline, limits)
    report = Report(outcome.verdict, outcome.stage, seconds=outcome.seconds, seed=seed)
    if outcome.verdict is not Verdict.OK:
        signature = signatures.of_failure(outcome) if outcome.verdict.is_fault else ""
        return replace(report, message=outcome.message.strip()[:2000], signature=signature)
    verdict, message = expected.judge(outcome.value)
    report = replace(report, verdict=verdict, message=message)
    return _blamed(report, expected, pipeline, limits) if verdict.is_fault else report


def _execute(expected: Expectation, pipeline: Pipeline, limits: Limits) -> Outcome:
    for _ in range(_ATTEMPTS_IF_KILLED):
        if not (outcome := execute(expected.graph, expected.arguments, pipeline, limits)).killed:
            return outcome
    raise ToolchainError("something keeps killing TVM's worker; the machine may lack memory")


def _blamed(report: Report, expected: Expectation, pipeline: Pipeline, limits: Limits) -> Report:
    def is_wrong_after(count: int) -> bool:
        outcome = _execute(expected, replace(pipeline, passes=pipeline.passes[:count]), limits)
        return outcome.verdict is Verdict.OK and expected.judge(outcome.value).verdict.is_fault

    if pipeline.passes and not is_wrong_after(0):
        good, bad = 0, len(pipeline.passes)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (good, middle) if is_wrong_after(middle) else (middle, bad)
        stage = f"pass:{pipeline.passes[good]}"
        return replace(report, stage=stage, signature=f"{report.verdict} in {stage}")
    graph = expected.graph
    results = [(i, value) for i, node in enumerate(graph.nodes) for value in main_results(node)]
    exposed = Expectation(replace(graph, outputs=tuple(v for _, v in results)), expected.arguments)
    outcome = _execute(exposed, replace(pipeline, passes=()), limits)
    if outcome.verdict is Verdict.OK and (wrong := next(exposed.wrong_outputs(outcome.value), ())):
        culprit = results[wrong[0]][0]
        op = graph.nodes[culprit].op
        return replace(
            report,
            stage="compile",
            message=f"{report.message}; the first to diverge is {op}, operation {culprit}",
            signature=f"{report.verdict} in {signatures.family(op)}",
            culprit=culprit,
        )
    return replace(report, stage="compile", signature=f"{report.verdict} in compile")


def _cache_key(graph: Graph, pipeline: Pipeline, seed: int, limits: Limits) -> str | None:
    """None if a user's code takes part, since nothing tells when that changes."""
    own = all(node.op in OPSETS["all"] for node in graph.nodes)
    users = {*RELAX.user_passes, *RELAX.user_lowerings}
    if not own or users & {*pipeline.passes, *(node.op for node in graph.nodes)}:
        return None
    toolchain = toolchain_version(pipeline.backend), platform.machine(), _own_code()
    return repr((graph.content_hash, pipeline, seed, limits, toolchain))


@functools.cache
def _own_code() -> str:
    """A hash of the lowerings, the reference and the oracle, on which every verdict rests."""
    folders = Path(__file__).parent, Path(reference.__file__).parent
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
