"""How good a plan is: it is compiled, checked against the reference, and timed."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from relay_gym.compilers.backends import PlanRunner, target_config
from relay_gym.compilers.backends.plans import Machine, Plan
from relay_gym.compilers.backends.relax.backend import BACKEND as RELAX
from relay_gym.compilers.backends.relax.backend import WORKER
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.oracle.acceptance import Acceptance
from relay_gym.compilers.runtime.pool import usable_cores
from relay_gym.compilers.runtime.tasks import Outcome, Task, Verdict
from relay_gym.compilers.tuning.space import Space
from relay_gym.graph.ir import Array, Graph, Value

NATIVE = "native"
"""The target that stands for the CPU on which the workers run."""
DEFAULT = Plan()

_SECONDS_PER_PROGRAM = 0.25
_SLOW_DEFAULT = 0.25
"""Seconds. A default program that takes longer is timed by the one run that checks it."""

_making = threading.Lock()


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
    error: float = math.nan
    """The largest difference between a finite output and the reference."""

    @property
    def is_cut_off(self) -> bool:
        """Whether the program was stopped after `cpu_seconds`, for want of patience."""
        return self.verdict is Verdict.TIMEOUT and not math.isnan(self.cpu_seconds)

    @property
    def passed(self) -> bool:
        """Whether the program ran, and the reference does not contradict it."""
        return self.verdict in (Verdict.OK, Verdict.INCONCLUSIVE)

    @property
    def speedup(self) -> float:
        return self.baseline_seconds / self.seconds


class Borrowed(NamedTuple):
    """A plan for an equivalent graph, which a measurer judges by its own."""

    space: Space[Any]
    plan: Plan


@functools.cache
def find_machine(target: str, threads: int) -> Machine:
    config = None if target == NATIVE else target_config(target, 3)
    arguments = {"target": config, "threads": threads}
    task = Task(RELAX, f"{WORKER}.kernels:find_machine", arguments, about_machine=True)
    machine: Machine = run_task(task).unwrap()
    return machine


def usable_threads() -> int:
    """The most threads that a library gets here. TVM uses only a CPU's fastest kind of core."""
    function = "relay_gym.compilers.backends.worker.threads:pool_size"
    task = Task(RELAX, function, {"wanted": usable_cores()}, about_machine=True)
    return int(run_task(task).unwrap())


def get_measurer(kind: type[Space[Any]], graph: Graph, *others: Any) -> Measurer:
    """The measurer that all environments of this process share, for the arguments of a space."""
    with _making:
        return _measurer(graph.content_hash, kind, graph, *others)


@functools.lru_cache(maxsize=64)
def _measurer(content_hash: str, kind: type[Space[Any]], graph: Graph, *others: Any) -> Measurer:
    return Measurer(kind(graph, *others))


class Measurer:
    """Asks the workers about the plans of a space, and remembers their answers.

    `patience` is for how many seconds a program may run before it is cut off. 0 sets no limit.
    With a limit, a large program that is not plainly right is not judged further.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space, self._judging = space, threading.Lock()
        self._default_seconds: dict[str, float] = {}
        """By the machine that timed it."""

    def __reduce__(self) -> tuple[Any, ...]:
        s = self.space
        return get_measurer, (type(s), s.graph, s.backend.name, s.machine, s.passes, s.exact)

    @property
    def inputs(self) -> dict[str, Array]:
        """What programs are checked and timed on."""
        return self._acceptance().trial.arguments

    @property
    def arguments(self) -> list[Array]:
        """The same, as a program takes them."""
        return [self.inputs[value.name] for value in arguments_of(self.space.graph)]

    def check(self, plan: Plan | Borrowed, patience: float = 0) -> Measurement:
        """Compile and run a plan, and compare its results with the reference."""

        def ask() -> Measurement:
            space, own = self._home(plan)
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._acceptance)  # The reference runs while the kernels compile.
                space.build(own)
            arguments = *space.program(own), self.arguments, *[patience] * bool(patience)
            outcome = self.space.ask(PlanRunner.run, *arguments)
            if "SIGVTALRM" in outcome.message:
                message = f"it was cut off after {patience:g} s"
                return Measurement(Verdict.TIMEOUT, message, cpu_seconds=patience)
            if outcome.verdict is not Verdict.OK:
                return _failure(outcome)
            acceptance, outputs = self._acceptance(), outcome.value.pop("outputs")
            with self._judging:  # Two threads would both work out the bounds.
                judged = acceptance.judge(outputs, bool(patience), **space.liberties(own))
            result = Measurement(*judged, **outcome.value)
            return result._replace(error=acceptance.error(outputs)) if result.passed else result

        return self.space.remembered(("check", plan, patience), ask)

    def measure(
        self, plan: Plan | Borrowed, baseline: Plan = DEFAULT, patience: float = 0
    ) -> Measurement:
        """`check`, and time a program that passes. Each plan is timed once.

        So is the default. Another baseline is quick, and takes turns with every plan. The
        `patience` is with the baseline.
        """
        timed = plan, baseline, patience
        return self.space.remembered(
            ("measure", *timed),
            lambda: self._timed(*timed, _SECONDS_PER_PROGRAM, baseline != DEFAULT),
        )

    def measure_again(
        self, plan: Plan | Borrowed, seconds: float, patience: float = 0
    ) -> Measurement:
        """A new measurement of up to `seconds`, in turns with the default."""
        return self._timed(plan, DEFAULT, patience, seconds, True)

    def time_plans(self, plans: Sequence[Plan | Borrowed]) -> list[float]:
        """The time of each plan's program, or infinity if it does not pass `check`."""
        runners = [plan for plan in plans if self.check(plan).passed]
        timings = (runners and self._time(runners, _SECONDS_PER_PROGRAM).value) or ()
        times = {plan: timing.seconds for plan, timing in zip(runners, timings, strict=False)}
        return [times.get(plan, math.inf) for plan in plans]

    def text(self, plan: Plan) -> str:
        return str(self.space.ask(PlanRunner.text, *self.space.program(plan)).unwrap())

    def library(self, plan: Plan, demands: Sequence[str] = ()) -> bytes:
        """The plan's program, with its weights, as a shared library that plain TVM loads.

        `demands` are as in `PlanRunner.export`.
        """
        arguments = *self.space.program(plan), *[demands] * bool(demands)
        return bytes(self.space.ask(PlanRunner.export, *arguments).unwrap())

    def _timed(
        self, plan: Plan | Borrowed, baseline: Plan, patience: float, seconds: float, anew: bool
    ) -> Measurement:
        """With `anew`, the baseline is timed in turns even if its time is known."""
        if not (checked := self.check(plan)).passed:
            return checked
        rival, known = self.check(baseline, patience), self._default_seconds
        is_slow = baseline == DEFAULT and rival.cpu_seconds > _SLOW_DEFAULT
        if is_slow and plan == baseline:
            once = checked.cpu_seconds
            return checked._replace(seconds=once, baseline_seconds=once)
        competes = not (is_slow or math.isnan(rival.kernels))
        outcome = self._time([plan] + [baseline] * (competes and (anew or not known)), seconds)
        if outcome.verdict is not Verdict.OK:
            return _failure(outcome)
        (timing, *others), node = outcome.value, outcome.node
        if others:  # Another thread may have timed the default meanwhile, and its time stands.
            first = known.setdefault(node, others[0].seconds) if baseline == DEFAULT else math.nan
            other = others[0].seconds if anew else first
        elif competes and node not in known:
            return self._timed(plan, baseline, patience, seconds, True)
        else:
            other = known[node] if competes else rival.cpu_seconds
        return checked._replace(
            seconds=timing.seconds, baseline_seconds=other, spread=timing.spread
        )

    def _time(self, plans: Sequence[Plan | Borrowed], seconds: float) -> Outcome:
        homes = map(self._home, plans)
        sources, programs = zip(*(space.program(own) for space, own in homes), strict=True)
        arguments = sources[0], programs, self.arguments, seconds
        return self.space.ask(PlanRunner.time, *arguments, alone=True)

    def _home(self, plan: Plan | Borrowed) -> Borrowed:
        return plan if isinstance(plan, Borrowed) else Borrowed(self.space, plan)

    def _acceptance(self) -> Acceptance:
        return self.space.remembered("acceptance", lambda: Acceptance(self.space.graph))


def arguments_of(graph: Graph) -> list[Value]:
    """What a program takes."""
    return [*graph.inputs, *(value for value in graph.parameters if value.data is None)]


def _failure(outcome: Outcome) -> Measurement:
    return Measurement(outcome.verdict, f"in the stage {outcome.stage}: {outcome.message}")
