"""A campaign: check graphs on all workers, and reduce each new kind of failure to its cause."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import queue
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from relay_gym.compilers.backends import Pipeline, ScriptWriter, get_backend
from relay_gym.compilers.backends.running import build_identity, toolchain_version
from relay_gym.compilers.coverage import Coverage, coverage_if_possible
from relay_gym.compilers.oracle import Report, check
from relay_gym.compilers.oracle.signatures import normalised, without_particulars
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Limits, LoweringError, ToolchainError, Verdict
from relay_gym.core.errors import Notice, UsageError, look_up, whole_number
from relay_gym.core.storage import PathLike
from relay_gym.fuzz.causes import Evidence, Known, causes_of
from relay_gym.fuzz.corpus import Corpus, read_seeds
from relay_gym.fuzz.explorer import Explorer, Sampler, Trial
from relay_gym.fuzz.page import write_page
from relay_gym.fuzz.reduction import Case, Reducer
from relay_gym.fuzz.reproducer import write_group
from relay_gym.fuzz.store import Store, Summary
from relay_gym.fuzz.suite import KNOWN_FAULTS
from relay_gym.graph.generators import GENERATORS
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import get_opset
from relay_gym.graph.sizes import static

LIMITS = Limits(seconds=60)
SECONDS_TO_REDUCE = 90
"""A short campaign allows less, or one stubborn fault could take most of it."""
MUTATION = "mutation"
_SECONDS_BETWEEN_PAGES = 60
"""Drawing the page takes as long as several trials."""


class Progress(NamedTuple):
    """The seconds of this run, and the counts of the whole campaign."""

    seconds: float
    verdicts: Counter[str]
    faults: int
    blocks: int | None = None


def run_campaign(
    folder: PathLike,
    *,
    minutes: float = 10,
    graphs: int | None = None,
    generator: str = "constrained",
    opset: str = "all",
    policy: PathLike | None = None,
    backends: Sequence[str] = ("relax",),
    seed: int = 0,
    coverage: bool = False,
    corpus: PathLike | None = None,
    known: Sequence[PathLike] = (KNOWN_FAULTS,),
    on_progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Start or resume the campaign in `folder`, and leave its page and its groups there.

    It goes on for `minutes`, or until it has checked `graphs` on this build of TVM, and then
    finishes the reductions that it has begun. On another build, it first checks its faults again.
    The graphs come from `policy` if given: a run, or "pretrained".
    With `coverage`, it records what they reach of TVM's code. The generator "mutation"
    mutates those that reach new code, and the programs in `corpus`, which implies it.
    A cause is new unless one of the campaigns or suites in `known` has it.
    """
    if not minutes >= 0:
        raise UsageError(f"minutes must be 0 or more, not {minutes}")
    if not backends:
        raise UsageError("a campaign needs a back end")
    most = math.inf if graphs is None else whole_number("graphs", graphs, 0)
    look_up("generator", generator, {**GENERATORS, MUTATION: None})
    mutating = generator == MUTATION or corpus is not None
    generator = "constrained" if generator == MUTATION else generator
    known_faults = Known(known)
    seeds = [] if corpus is None else read_seeds(corpus)
    get_opset(opset)
    for backend in backends:
        get_backend(backend).require(ScriptWriter)
    source: str | Sampler = generator
    origin = f"{generator} on {opset}"
    if policy is not None:
        from relay_gym.fuzz.policies import policy_source  # It loads PyTorch.

        source, origin, opset = policy_source(policy, opset)
    settings = {
        "source": f"{MUTATION} of {origin}" if mutating else origin,
        "seed": str(whole_number("seed", seed, 0)),
        "compiler": ", ".join(map(toolchain_version, backends)),
    }
    with contextlib.closing(Store(Path(folder), settings)) as store:
        first = _move_to_build(store, " ".join(map(build_identity, backends)), minutes, most)
        numbers = itertools.takewhile(lambda n: n < first + most, itertools.count(first))
        kept = Corpus(store, opset, backends, seeds) if mutating else None
        explorer = Explorer(source, opset, backends, seed, LIMITS, kept)
        watched = dict.fromkeys(backends if coverage or mutating else ())
        covered = filter(None, map(coverage_if_possible, watched))
        run = _CampaignRun(Path(folder), store, explorer, covered, known_faults, minutes, numbers)
        try:
            run.run(on_progress or (lambda progress: None))
        except KeyboardInterrupt:
            run.publish()
            raise
        return run.publish()


def _move_to_build(store: Store, build: str, minutes: float, graphs: float) -> int:
    """Check the faults of another build again. Returns the number of this build's first trial.

    A campaign that has not recorded its build keeps its count of graphs, unless that would leave
    this build untried.
    """
    earlier, first = store.build()
    if earlier == build:
        return first
    number, seconds = max(store.trial_numbers(), default=-1) + 1, store.summary().seconds
    for cause, case in store.causes().items():
        with contextlib.suppress(LoweringError):
            report = _check_afresh(case.graph, case.pipeline, case.seed)
            if report.verdict is Verdict.INCONCLUSIVE:
                continue
            store.set_mended(cause, mended := _symptom(report) != normalised(cause))
            if mended and report.signature:  # It fails in another way now.
                store.add_trial(number, seconds, case._replace(report=report), report.signature, ())
                number += 1
            elif earlier and not mended and cause.endswith(": values"):
                store.reopen(cause, case)  # Here it may not need what made it a known fault.
    first = number if earlier or (minutes and number >= graphs) else 0
    store.set_build(build, first)
    return first


class _Stopped(Exception):
    """Ends a thread's work after an interrupt, or after an error in another thread."""


class _CampaignRun:
    """One stretch of a campaign. Threads do the work, and the caller's thread reports on it."""

    def __init__(
        self,
        folder: Path,
        store: Store,
        explorer: Explorer,
        coverage: Iterable[Coverage],
        known: Known,
        minutes: float,
        numbers: Iterable[int],
    ) -> None:
        self._folder, self._store, self._explorer = folder, store, explorer
        self._known = known
        self._coverage = {store.resume_coverage(each): each for each in coverage}
        earlier, done = store.summary(), store.trial_numbers()
        self._verdicts, self._earlier_seconds = earlier.verdicts, earlier.seconds
        self._reduced, self._unreduced = store.reduced(), store.unreduced()
        self._numbers = (number for number in numbers if number not in done)
        self._began, seconds = time.monotonic(), 60 * minutes
        self._deadline = self._began + seconds
        self._seconds_to_reduce = min(
            SECONDS_TO_REDUCE, max(seconds / 6, 20) if seconds else math.inf
        )
        self._lock, self._stopped = threading.Lock(), False
        self._published: dict[int, Graph] = {}
        self._left_out: LoweringError | None = None
        self._checked = 0

    def run(self, on_progress: Callable[[Progress], None]) -> None:
        endings: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                for job in self._jobs():
                    job()
            except Exception as error:
                endings.put(error)
            else:
                endings.put(None)

        running, shown, next_page = current_pool().size, self._faults(), 0.0
        for _ in range(running):
            threading.Thread(target=work, daemon=True).start()
        try:
            while running:
                with contextlib.suppress(queue.Empty):
                    if error := endings.get(timeout=0.5):
                        raise error
                    running -= 1
                faults = self._faults()
                blocks = sum(each.blocks for each in self._coverage.values()) or None
                seconds = time.monotonic() - self._began
                on_progress(Progress(seconds, self._verdicts.copy(), faults, blocks))
                if running and faults > shown and seconds >= next_page:
                    shown, next_page = len(self.publish().faults), seconds + _SECONDS_BETWEEN_PAGES
        finally:
            self._stopped = True
        if self._left_out and not self._checked:  # No fault was found, since nothing was tried.
            raise self._left_out

    def publish(self) -> Summary:
        """Write the folders of the groups, and the page."""
        summary = self._store.summary()
        faults = [
            Evidence.of(graph, pipeline.backend, Report(Verdict.OK) if mended else report)
            for _, (graph, pipeline, _, report), *_, mended in summary.groups
        ]
        summary = summary._replace(causes=causes_of(faults, self._known))
        for group in summary.groups:
            if self._published.get(group.number) != group.case.graph:
                write_group(self._folder, group)
                self._published[group.number] = group.case.graph
        write_page(self._folder, summary)
        return summary

    def _faults(self) -> int:
        return len({case.report.signature for case in list(self._reduced.values())} - {""})

    def _jobs(self) -> Iterator[Callable[[], None]]:
        while not self._stopped:
            with self._lock:
                if self._unreduced:
                    job = functools.partial(self._find_cause, *self._unreduced.popitem())
                elif time.monotonic() < self._deadline:
                    if (number := next(self._numbers, None)) is None:
                        return
                    job = functools.partial(self._try, number)
                else:
                    return
            yield job

    def _try(self, number: int) -> None:
        try:
            with self._recording() as reached:
                graph, pipeline, seed, triggered = trial = self._explorer.draw(number)
                report = _check_afresh(graph, pipeline, seed)
        except LoweringError as error:  # It is our mistake, and no reason to lose the run.
            warnings.warn(f"graph {number} is left out: {error}", Notice, stacklevel=1)
            self._left_out = error
            return
        case, symptom = Case(graph, pipeline, seed, report), _symptom(report)
        self._go_on()
        is_new = self._store.add_trial(number, self._seconds(), case, symptom, triggered)
        with self._lock:
            self._verdicts[str(report.verdict)] += 1
            self._checked += 1
        if self._explorer.corpus and not symptom:  # A failure's mutants would mostly repeat it.
            sites = sum(map(len, reached.values())) if reached else None
            self._explorer.corpus.offer(graph, pipeline, sites, triggered)
        if is_new:
            self._find_cause(symptom, case)
        self._learn(trial, symptom)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[dict[int, list[int]]]:
        """For each build of TVM, the sites that this thread's jobs are the first to reach."""
        with contextlib.ExitStack() as stack:
            new = {b: stack.enter_context(each.recording()) for b, each in self._coverage.items()}
            try:
                yield new
            finally:
                for build, sites in new.items():
                    if sites and not self._stopped:
                        self._store.add_reached(build, self._seconds(), sites)

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._began

    def _learn(self, trial: Trial, symptom: str) -> None:
        """Only an operator that fails alone is avoided, since a pattern is rare anyway."""
        cause = self._reduced.get(symptom)
        alone = cause and len(cause.graph.nodes) == 1 and not cause.pipeline.passes
        suspects = [cause.graph.nodes[0].op] if cause and alone else []
        self._explorer.learn(trial, suspects if symptom else None)

    def _find_cause(self, symptom: str, case: Case) -> None:
        """Shrink the case with its symptom, and then with any fault.

        One cause has many symptoms, depending on what comes after it. A part of a minimal case
        that fails in some other way is the cause of the whole.
        """
        if _symptom(_check_afresh(case.graph, case.pipeline, case.seed)) != symptom:
            self._go_on()
            self._store.add_cause(symptom, "", case, {})
            return
        reducer = Reducer(case, self._seconds_to_reduce, LIMITS, lambda case: self._go_on())
        if case.report.verdict.is_fault or not _needs_passes(case):
            case = reducer.run(lambda report: _symptom(report) == symptom, details=False)
        elsewhere = {}
        if case.report.verdict.is_fault:
            cause = reducer.run(_is_any_fault, details=False, same_stage=False).report
            if cause.signature not in self._reduced:
                reducer.run(lambda report: report.signature == cause.signature)
                elsewhere = _verdicts_elsewhere(reducer.case)
        case, name = reducer.case, _symptom(reducer.case.report)
        self._go_on()
        with self._lock:
            case = self._reduced.get(name, case)
            self._store.add_cause(symptom, _symptom(case.report), case, elsewhere)
            self._reduced[symptom] = self._reduced[name] = case

    def _go_on(self) -> None:
        if self._stopped:
            raise _Stopped


def _check_afresh(graph: Graph, pipeline: Pipeline, seed: int) -> Report:
    """A worker that is killed from outside each time, as for want of memory, proves nothing."""
    for _ in range(2):
        report = check(graph, pipeline, seed=seed, limits=LIMITS, cache=False)
        if report.signature or not report.verdict.is_fault:
            return report
    return replace(report, verdict=Verdict.INCONCLUSIVE)


def _is_any_fault(report: Report) -> bool:
    return bool(report.signature)


def _symptom(report: Report) -> str:
    """A refusal is no fault, but it hides faults too, so it also has a symptom."""
    if report.verdict in (Verdict.UNSUPPORTED, Verdict.INVALID):
        return f"{report.verdict}: {without_particulars(report.message)}"
    return report.signature


def _needs_passes(case: Case) -> bool:
    """Such a refusal is not worth reducing, since no operator can be avoided for it."""
    plain = _check_afresh(case.graph, replace(case.pipeline, passes=()), case.seed)
    return _symptom(plain) != _symptom(case.report)


def _verdicts_elsewhere(case: Case) -> dict[str, str]:
    """Does the fault need its passes, its target, its opt-level, its back end?"""
    graph, pipeline, seed, _ = case
    other = "relay" if pipeline.backend == "relax" else "relax"
    level = 0 if pipeline.opt_level else 3
    variants = {
        "with no passes": replace(pipeline, passes=()),
        "on plain llvm": replace(pipeline, target="llvm"),
        f"at opt-level {level}": replace(pipeline, opt_level=level),
        f"on {other}": Pipeline(other),
    }
    verdicts = {}
    if graph.dims:
        known = check(static(graph), pipeline, seed=seed, limits=LIMITS)
        verdicts["with known sizes"] = str(known.verdict)
    for name, variant in variants.items():
        if variant != pipeline:
            with contextlib.suppress(ToolchainError):  # The other back end is not installed.
                verdicts[name] = str(check(graph, variant, seed=seed, limits=LIMITS).verdict)
    return verdicts
