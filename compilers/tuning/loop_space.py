"""The space of Optimize-v0: passes, one layout, and a loop schedule for each of TVM's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from relay_gym.compilers.backends import KernelScheduler, PlanRunner, get_backend
from relay_gym.compilers.backends.plans import CHANNELS_LAST, Kernel, Plan, Schedule
from relay_gym.compilers.backends.relax import RelaxBackend
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Limits, Verdict
from relay_gym.compilers.tuning import heuristic
from relay_gym.compilers.tuning.decisions import Action, Values
from relay_gym.compilers.tuning.schedules import SCHEDULES, vector_axes
from relay_gym.compilers.tuning.space import Space

_STEPS_OF_OTHERS = ("AnnotateTIROpPattern", "FuseTIR", "LegalizeOps", "Normalize", "ToNonDataflow")
_NEGLIGIBLE_SHARE = 0.002
_SECONDS_PER_SCHEDULE = 0.1
_TO_COMPILE = Limits(seconds=10)
"""Most schedules compile within a second, but LLVM needs a minute for a few."""


class LoopSpace(Space[Kernel]):
    decisions = SCHEDULES
    layouts = (4, 8, 16, 32, CHANNELS_LAST)

    @staticmethod
    def usual_passes(backend: str) -> tuple[str, ...]:
        return tuple(name for name in get_backend(backend).passes if name not in _STEPS_OF_OTHERS)

    def effect(self, passes: tuple[str, ...], name: str) -> bool | str:
        """All passes are asked at once, since the observation shows them all."""

        def ask(candidates: Sequence[str]) -> dict[str, bool | str]:
            outcome = self.ask(PlanRunner.effects, self.program(Plan())[0], passes, candidates)
            if outcome.verdict is Verdict.OK:
                return dict(zip(candidates, outcome.value, strict=True))
            if len(candidates) == 1 or not outcome.stage.startswith("pass"):
                return dict.fromkeys(candidates, f"{outcome.verdict}: {outcome.message}")
            # One of them ended the worker. The stage names it, or a step of it.
            suspects = [name for name in candidates if outcome.stage == f"pass:{name}"]
            suspects = suspects or list(candidates[::2])
            return ask(suspects) | ask([name for name in candidates if name not in suspects])

        return self.remembered(("effects", passes), lambda: ask(self.passes))[name]

    def images(self, plan: Plan) -> tuple[None, ...]:
        """There is a choice if kernels pass each other tensors that have their channels first."""
        layouts = (n.attrs.get("data_layout", n.attrs.get("layout")) for n in self.graph.nodes)
        if "ConvertLayout" in plan.passes or not any(str(x).startswith("NC") for x in layouts):
            return ()
        return (None,) * (sum(kernel.calls for kernel in self._all_kernels(plan)) > 1)

    def kernels(self, plan: Plan) -> tuple[Kernel, ...]:
        """All but the smallest, whose work together is too little for any measurement to show."""
        kernels = self._all_kernels(plan)
        work = np.cumsum([kernel.work for kernel in reversed(kernels)])
        count = int((work > _NEGLIGIBLE_SHARE * work.max(initial=0)).sum())
        return tuple(kernel for kernel in kernels[:count] if vector_axes(kernel))

    def options(self, kernel: Kernel, values: Values) -> list[Any]:
        return SCHEDULES.options(kernel, values, self.machine)

    def by_rules(self, kernel: Kernel, values: Values = ()) -> Schedule:
        return heuristic.complete(kernel, values, self.machine)

    def scores(
        self, plan: Plan, kernel: Kernel | None, values: Values, options: Sequence[Action]
    ) -> list[float]:
        if kernel:
            scores = heuristic.scores(kernel, values, self.machine)
            return scores if values else [max(scores) - 10, *scores]
        return [0.0] + [
            heuristic.for_pass(value, self.effect(plan.passes, value))
            if decision == "pass"
            else heuristic.for_channels(value, self.machine)
            for decision, value in options[1:]
        ]

    def program(self, plan: Plan) -> tuple[Any, Any]:
        """The interpreter of a TVM other than Relax may be too old for our classes."""
        if self.backend.interpreter() and not isinstance(self.backend, RelaxBackend):
            return (*self.source[:3], tuple(self.machine)), tuple(plan)
        return self.source, plan

    def liberties(self, plan: Plan) -> dict[str, Any]:
        return {"fast_math": any("FastMath" in name for name in plan.passes)}

    def time_kernel(self, kernel: Kernel, schedules: Sequence[Schedule | None]) -> list[float]:
        """A schedule also fails if it is slow to compile, or gives other results than the first."""

        def builds(schedule: Schedule | None) -> bool:
            task = self.backend.request(KernelScheduler.build, kernel, schedule, self.machine)
            return run_task(task.within(_TO_COMPILE)).verdict is Verdict.OK

        with ThreadPoolExecutor(current_pool().size) as threads:
            built = list(threads.map(builds, schedules[1:]))
        runners = [schedules[0], *(s for s, ok in zip(schedules[1:], built, strict=True) if ok)]
        arguments = kernel, runners, self.machine, _SECONDS_PER_SCHEDULE
        outcome = self.ask(KernelScheduler.time_schedules, *arguments, alone=True)
        times = dict(zip(runners, outcome.value or (), strict=False))
        return [times.get(schedule, math.inf) for schedule in schedules]

    def kernel_text(self, kernel: Kernel, schedule: Schedule | None) -> str:
        return str(self.ask(KernelScheduler.kernel_text, kernel, schedule).unwrap())

    def _all_kernels(self, plan: Plan) -> list[Kernel]:
        def ask() -> list[Kernel]:
            found = self.ask(KernelScheduler.kernels, *self.program(unscheduled)).value or ()
            return sorted(found, key=lambda kernel: -kernel.work)

        if KernelScheduler not in self.backend.capabilities:
            return []
        unscheduled = plan._replace(schedules=())
        return self.remembered(("kernels", unscheduled), ask)
