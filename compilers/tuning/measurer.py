"""One graph on one machine: what its passes do, what kernels it has, and how good a plan is."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from relay_gym.compilers.backends import KernelScheduler, PlanRunner, get_backend, target_config
from relay_gym.compilers.backends.plans import Kernel, Machine, Plan, Schedule
from relay_gym.compilers.backends.relax.backend import BACKEND as RELAX
from relay_gym.compilers.backends.relax.backend import WORKER
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.oracle.comparison import Expectation, choose_arguments
from relay_gym.compilers.oracle.rounding import Tolerances
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Limits, Outcome, Task, Verdict
from relay_gym.graph.costs import check_comparison
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.sizes import static

P = ParamSpec("P")
T = TypeVar("T")

NATIVE = "native"
"""The target that stands for the CPU on which the workers run."""

_LIMITS = Limits(seconds=600, megabytes=16384)
_KERNEL_LIMITS = Limits(seconds=60)
_MOST_REMEMBERED = 1024
_SECONDS_PER_PROGRAM = 0.25
_SECONDS_PER_KERNEL = 0.1

AnyPlan = tuple[Any, ...]
"""A `Plan`, or what a subclass of the measurer takes for one."""
_DEFAULT = Plan()

_making = threading.Lock()

_NOT_OPTIMISATIONS = (
    "AnnotateTIROpPattern",
    "FuseTIR",
    "LegalizeOps",
    "Normalize",
    "ToNonDataflow",
)


class Measurement(NamedTuple):
    """What became of a plan. The figures of a program that did not run are NaN."""

    verdict: Verdict
    message: str = ""
    kernels: float = math.nan
    """Kernel calls in one run."""
    memory: float = math.nan
    """Bytes that TVM's memory plan allocates for tensors."""
    code_size: float = math.nan
    """Bytes of compiled kernels."""
    compiled: int = 0
    """How many kernels were not in the cache."""
    seconds: float = math.nan
    baseline_seconds: float = math.nan
    """The time of the default pipeline's program, on the same machine."""
    spread: float = math.nan
    """How far the fastest samples behind `seconds` lie apart, as a share."""
    cpu_seconds: float = math.nan
    """What the run that was checked took of its first thread."""

    @property
    def passed(self) -> bool:
        """Whether the program ran, and the reference does not contradict it."""
        return self.verdict in (Verdict.OK, Verdict.INCONCLUSIVE)

    @property
    def speedup(self) -> float:
        return self.baseline_seconds / self.seconds


@functools.cache
def find_machine(target: str, threads: int) -> Machine:
    config = None if target == NATIVE else target_config(target, 3)
    arguments = {"target": config, "threads": threads}
    machine: Machine = run_task(Task(RELAX, f"{WORKER}.kernels:find_machine", arguments)).unwrap()
    return machine


def pass_names(backend: str) -> tuple[str, ...]:
    """The passes that a plan may hold: all but those that are only steps of others."""
    return tuple(name for name in get_backend(backend).passes if name not in _NOT_OPTIMISATIONS)


def get_measurer(
    graph: Graph, backend: str, machine: Machine, passes: tuple[str, ...], kind: Any = None
) -> Any:
    """The measurer that all environments of this process share for a graph.

    `kind` is its class, by default `Measurer`.
    """
    with _making:
        return _measurer(graph.content_hash, kind or Measurer, graph, backend, machine, passes)


@functools.lru_cache(maxsize=64)
def _measurer(content_hash: str, kind: type[Measurer], *arguments: Any) -> Measurer:
    return kind(*arguments)


class Measurer:
    """Asks the workers about plans, and remembers their answers.

    Parameters that have values are weights: they are compiled into the program. The others stay
    arguments, after the inputs.
    """

    def __init__(
        self, graph: Graph, backend: str, machine: Machine, passes: tuple[str, ...]
    ) -> None:
        check_comparison(graph, _LIMITS.megabytes)
        self.graph, self.backend, self.machine, self.passes = graph, backend, machine, passes
        self._backend = get_backend(backend)
        self.schedules = KernelScheduler in self._backend.capabilities
        """Whether the back end lets us schedule its kernels."""
        arguments = enumerate(graph.inputs + graph.parameters)
        weights = {index: value.data for index, value in arguments if value.data is not None}
        program = self._backend.encode(static(graph))
        self.source: Any = (uuid.uuid4().hex, program, weights, self._plain(machine))
        self._answers: dict[Hashable, _Answer] = {}
        self._lock, self._judging = threading.Lock(), threading.Lock()
        self._baselines: dict[Any, dict[str, float]] = {}
        """By plan, and by the machine that timed it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return get_measurer, (self.graph, self.backend, self.machine, self.passes, type(self))

    def effects(self, passes: tuple[str, ...]) -> Mapping[str, bool | str]:
        """For each pass: whether it would change the program now, or else why it fails."""

        def ask(candidates: Sequence[str]) -> dict[str, bool | str]:
            outcome = self._ask(PlanRunner.effects, passes, candidates)
            if outcome.verdict is Verdict.OK:
                return dict(zip(candidates, outcome.value, strict=True))
            if len(candidates) == 1 or not outcome.stage.startswith("pass"):
                return dict.fromkeys(candidates, f"{outcome.verdict}: {outcome.message}")
            # One of them ended the worker. The stage names it, or a step of it.
            suspects = [name for name in candidates if outcome.stage == f"pass:{name}"]
            suspects = suspects or list(candidates[::2])
            return ask(suspects) | ask([name for name in candidates if name not in suspects])

        return self._remembered(("effects", passes), lambda: ask(self.passes))

    def kernels(self, plan: Plan) -> tuple[Kernel, ...]:
        """The kernels that the plan's passes and layout leave, those with most work first."""

        def ask() -> tuple[Kernel, ...]:
            found = self._ask(KernelScheduler.kernels, self._plain(unscheduled)).value or ()
            return tuple(sorted(found, key=lambda kernel: -kernel.work))

        unscheduled = plan._replace(schedules=())
        return self._remembered(("kernels", unscheduled), ask) if self.schedules else ()

    def check(self, plan: AnyPlan) -> Measurement:
        """Compile and run a plan, and compare its results with the reference."""

        def ask() -> Measurement:
            outcome = self._ask(PlanRunner.run, self._plain(plan), self.arguments)
            if outcome.verdict is not Verdict.OK:
                return _failure(outcome)
            with self._judging:  # Two threads would both work out the bounds.
                verdict, message = self._expectation(plan).judge(outcome.value.pop("outputs"))
            return Measurement(verdict, message, **outcome.value)

        return self._remembered(("check", plan), ask)

    def measure(self, plan: AnyPlan, baseline: AnyPlan = _DEFAULT) -> Measurement:
        """`check`, and time a program that passes. Each plan is timed once, as is the baseline."""
        return self._remembered(
            ("measure", plan, baseline),
            lambda: self._timed(plan, _SECONDS_PER_PROGRAM, baseline, False),
        )

    def measure_again(self, plan: AnyPlan, seconds: float, *, baseline: bool = True) -> Measurement:
        """A new measurement of up to `seconds`, by default in turns with the baseline."""
        return self._timed(plan, seconds, _DEFAULT, baseline)

    def time_plans(self, plans: Sequence[AnyPlan]) -> list[float]:
        """The time of each plan's program, or infinity if it does not pass `check`."""
        runners = [plan for plan in plans if self.check(plan).passed]
        timings = self._time(runners, _SECONDS_PER_PROGRAM).value or ()
        times = {plan: timing.seconds for plan, timing in zip(runners, timings, strict=False)}
        return [times.get(plan, math.inf) for plan in plans]

    def time_schedules(
        self, kernel: Kernel, schedules: Sequence[Schedule | None], patience: float = 60
    ) -> list[float]:
        """The time of a kernel alone under each schedule. They are compiled side by side.

        The time is infinite for a later schedule that fails, takes more than `patience` seconds
        to compile, or gives other results than the first.
        """
        request, machine = self._backend.request, self.machine

        def builds(schedule: Schedule | None) -> bool:
            task = request(KernelScheduler.build, kernel, schedule, machine).within(
                Limits(patience)
            )
            return run_task(task).verdict is Verdict.OK

        with ThreadPoolExecutor(current_pool().size) as threads:
            built = list(threads.map(builds, schedules[1:]))
        runners = [schedules[0], *(s for s, ok in zip(schedules[1:], built, strict=True) if ok)]
        task = request(
            KernelScheduler.time_schedules, kernel, runners, machine, _SECONDS_PER_KERNEL
        )
        outcome = run_task(task.within(_KERNEL_LIMITS, exclusive=True))
        times = dict(zip(runners, outcome.value or (), strict=False))
        return [times.get(schedule, math.inf) for schedule in schedules]

    def text(self, plan: AnyPlan) -> str:
        return str(self._ask(PlanRunner.text, self._plain(plan)).unwrap())

    def kernel_text(self, kernel: Kernel, schedule: Schedule | None) -> str:
        task = self._backend.request(KernelScheduler.kernel_text, kernel, schedule)
        return str(run_task(task).unwrap())

    def library(self, plan: AnyPlan) -> bytes:
        """The plan's program, with its weights, as a shared library that plain TVM loads."""
        return bytes(self._ask(PlanRunner.export, self._plain(plan)).unwrap())

    def _timed(
        self, plan: AnyPlan, seconds: float, baseline: AnyPlan | None, again: bool
    ) -> Measurement:
        """With `again`, the baseline is timed in turns even if its time is known."""
        checked = self.check(plan)
        if not checked.passed:
            return checked
        known = self._baselines.setdefault(baseline, {})
        runners = [baseline] if baseline and not math.isnan(self.check(baseline).kernels) else []
        in_turns = runners and (again or not known)
        outcome = self._time([plan, *(runners if in_turns else ())], seconds)
        if outcome.verdict is not Verdict.OK:
            return _failure(outcome)
        timing, other = outcome.value[0], known.get(outcome.node, math.nan)
        if in_turns:  # Another thread may have timed the baseline meanwhile, and its time stands.
            new = outcome.value[1].seconds
            first = known.setdefault(outcome.node, new)
            other = new if again else first
        elif runners and outcome.node not in known:
            return self._timed(plan, seconds, baseline, True)
        return checked._replace(
            seconds=timing.seconds, baseline_seconds=other, spread=timing.spread
        )

    def _time(self, plans: Sequence[AnyPlan], seconds: float) -> Outcome:
        plain = [self._plain(plan) for plan in plans]
        return self._ask(PlanRunner.time, plain, self.arguments, seconds)

    def expectation(self, fast_math: bool = False, winograd: int = 0) -> Expectation:
        """What programs that take these liberties must give."""
        inputs = self._inputs
        return self._remembered(
            ("expectation", fast_math, winograd),
            lambda: _OutputExpectation(self.graph, inputs, fast_math, winograd=winograd),
        )

    def _expectation(self, plan: AnyPlan) -> Expectation:
        return self.expectation(any("FastMath" in name for name in plan[0]))

    @property
    def _inputs(self) -> dict[str, Array]:
        return self._remembered("inputs", lambda: choose_arguments(self.graph, 0))

    @property
    def arguments(self) -> list[Array]:
        """What programs are checked and timed on."""
        given = [value for value in self.graph.inputs + self.graph.parameters if value.data is None]
        return [self._inputs[value.name] for value in given]

    def _plain(self, record: tuple[Any, ...]) -> Any:
        """The interpreter of a TVM other than Relax may be too old for our classes."""
        foreign = self._backend.interpreter() and not isinstance(self._backend, type(RELAX))
        return tuple(record) if foreign else record

    def _ask(
        self, function: Callable[Concatenate[Any, Any, P], Any], *args: P.args, **kwargs: P.kwargs
    ) -> Outcome:
        task = self._backend.request(function, self.source, *args, **kwargs)
        return run_task(task.within(_LIMITS, exclusive=task.function.endswith(":time")))

    def _remembered(self, key: Hashable, ask: Callable[[], T]) -> T:
        """A thread that asks what another is asking waits for the same answer."""
        with self._lock:
            self._answers[key] = answer = self._answers.pop(key, None) or _Answer()
            if len(self._answers) > _MOST_REMEMBERED:
                del self._answers[next(iter(self._answers))]
        with answer.lock:
            if answer.value is None:
                answer.value = ask()
        return cast("T", answer.value)


class _Answer:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: object = None


class _OutputExpectation(Expectation):
    """Forgets the values inside the graph, which over a whole suite take gigabytes."""

    def bounds(self, *runs: int) -> Tolerances:
        found = super().bounds(*runs)
        inner = {value.id for value in self.graph.values} - {v.id for v in self.graph.outputs}
        for table, number in itertools.product(found[:3], inner):
            cast("dict[int, Array]", table).pop(number, None)
        return found


def _failure(outcome: Outcome) -> Measurement:
    return Measurement(outcome.verdict, f"in the stage {outcome.stage}: {outcome.message}")
