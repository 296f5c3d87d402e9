"""A plan in the making: first the passes, then the layout, then a schedule for each kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.backends.plans import CHANNELS_LAST, Kernel, Plan, Schedule
from relay_gym.compilers.tuning import heuristic, space
from relay_gym.compilers.tuning.measurer import Measurer

MAX_PASSES = 16
"""The most passes with an effect in one episode."""

_NEGLIGIBLE_SHARE = 0.002

CHANNELS = (4, 8, 16, 32, CHANNELS_LAST)
DECISIONS = ("pass", "channels", *space.DECISIONS)


class Action(NamedTuple):
    decision: str
    value: Any = None

    def __str__(self) -> str:
        value = "last" if self == ("channels", CHANNELS_LAST) else self.value
        return self.decision if self == KEEP else f"{self.decision}:{value}"


KEEP = Action("keep")
"""Leave it as TVM has it: no more passes, no other layout, no schedule for this kernel."""


@functools.cache
def all_actions(passes: tuple[str, ...]) -> dict[Action, int]:
    """The number of each action. Passes come last, so that a new one moves no other."""
    values: dict[str, Sequence[Any]] = {"channels": CHANNELS}
    values |= {name: decision.values for name, decision in space.DECISIONS.items()}
    values["pass"] = passes
    actions = [KEEP, *(Action(name, value) for name in values for value in values[name])]
    return {action: number for number, action in enumerate(actions)}


@dataclasses.dataclass(frozen=True)
class ScheduleState:
    """The choices so far. A decision with a single option is taken without asking."""

    measurer: Measurer
    plan: Plan = Plan()  # noqa: RUF009  (it is immutable)
    phase: str = "pass"
    """One of "pass", "channels", "kernels" and "done"."""
    tried: frozenset[str] = frozenset()
    """The passes that had no effect on the program as it is."""
    kernels: tuple[Kernel, ...] = ()
    position: int = 0
    values: tuple[Any, ...] = ()
    """The first fields of the schedule of `kernels[position]`."""

    @property
    def kernel(self) -> Kernel | None:
        return self.kernels[self.position] if self.phase == "kernels" else None

    @property
    def decision(self) -> str:
        return Schedule._fields[len(self.values)] if self.kernel else self.phase

    @functools.cached_property
    def options(self) -> list[Action]:
        values: Sequence[Any] = ()
        if self.kernel:
            values = space.options(self.kernel, self.values, self.measurer.machine)
        elif self.phase == "pass" and len(self.plan.passes) < MAX_PASSES:
            values = [name for name in self.measurer.passes if name not in self.tried]
        elif self.phase == "channels" and self._has_images:
            values = CHANNELS
        return [KEEP] * (not self.values) + [Action(self.decision, value) for value in values]

    def effect(self, name: str) -> bool | str:
        """Whether a pass would change the program now, or else why it fails."""
        return self.measurer.effects(self.plan.passes)[name]

    def choose(self, action: Action) -> ScheduleState:
        """The state after one of `options`."""
        state = self._after(action)
        while state.phase != "done" and len(state.options) == 1:
            state = state._after(state.options[0])
        return state

    def heuristic(self) -> list[float]:
        """A logit for each of `options`, by rules of thumb."""
        if self.kernel:
            scores = heuristic.scores(self.kernel, self.values, self.measurer.machine)
            return scores if self.values else [max(scores) - 10, *scores]
        if self.phase == "pass":
            return [
                0.0,
                *(heuristic.for_pass(name, self.effect(name)) for _, name in self.options[1:]),
            ]
        return [
            0.0,
            *(heuristic.for_channels(size, self.measurer.machine) for _, size in self.options[1:]),
        ]

    advice = heuristic  # The released name, which users' guides call.

    def completed(self) -> Plan:
        """The plan so far, with a half-made schedule finished by the rules of thumb."""
        if not (self.kernel and self.values):
            return self.plan
        return self._with(heuristic.complete(self.kernel, self.values, self.measurer.machine))

    def describe(self) -> str:
        """The choices so far, a line for each kernel."""
        plan, schedules = self.plan, dict(self.plan.schedules)
        lines = [f"passes: {', '.join(plan.passes) or 'none'}"]
        lines += [str(Action("channels", plan.channels))] * bool(plan.channels)
        for kernel in self.kernels[: self.position + 1]:
            values = self.values if kernel is self.kernel else schedules.get(kernel.key, ())
            loops = " ".join(f"{loop.name}={loop.extent}" for loop in kernel.loops)
            choices = " ".join(map(str, map(Action, Schedule._fields, values))) or "unscheduled"
            lines.append(f"{kernel.calls} x {kernel.name} [{loops}]: {choices}")
        return "\n".join(lines)

    def _after(self, action: Action) -> ScheduleState:
        replace, plan = functools.partial(dataclasses.replace, self), self.plan
        if action.decision == "pass":
            if self.effect(action.value) is not True:
                return replace(tried=self.tried | {action.value})
            return replace(
                plan=plan._replace(passes=(*plan.passes, action.value)), tried=frozenset()
            )
        if self.phase == "pass":
            return replace(phase="channels")
        if self.phase == "channels":
            plan = plan._replace(channels=action.value or 0)
            kernels = _worth_scheduling(self.measurer.kernels(plan))
            return replace(plan=plan, kernels=kernels, phase="kernels" if kernels else "done")
        if action != KEEP:
            values = (*self.values, action.value)
            if len(values) < len(Schedule._fields):
                return replace(values=values)
            plan = self._with(Schedule(*values))
        phase = "kernels" if self.position + 1 < len(self.kernels) else "done"
        return replace(plan=plan, position=self.position + 1, values=(), phase=phase)

    def _with(self, schedule: Schedule) -> Plan:
        entry = self.kernels[self.position].key, schedule
        return self.plan._replace(schedules=(*self.plan.schedules, entry))

    @property
    def _has_images(self) -> bool:
        """Whether Relax passes tensors from kernel to kernel that have their channels first."""
        if not self.measurer.schedules or "ConvertLayout" in self.plan.passes:
            return False
        layouts = (
            node.attrs.get("data_layout", node.attrs.get("layout"))
            for node in self.measurer.graph.nodes
        )
        if not any(str(layout).startswith("NC") for layout in layouts):
            return False
        return sum(kernel.calls for kernel in self.measurer.kernels(self.plan)) > 1


def _worth_scheduling(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """All but the smallest, whose work together is too little for any measurement to show."""
    work = np.cumsum([kernel.work for kernel in reversed(kernels)])
    count = int((work > _NEGLIGIBLE_SHARE * work.max(initial=0)).sum())
    return tuple(kernel for kernel in kernels[:count] if space.vector_axes(kernel))
