"""A plan in the making: the graph, what is stored, the layouts, and each kernel's schedule."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from relay_gym.compilers.backends.plans import ALL_IMAGES, Plan
from relay_gym.compilers.tuning.decisions import KEEP, Action, Values
from relay_gym.compilers.tuning.measurer import Measurer
from relay_gym.compilers.tuning.space import Space

MAX_PASSES = 16
"""The most passes with an effect in one episode."""

_INEXACT = ("fast_math", "FastMath", "FastMathTransform", "AdjustMatmulOrder", "ExpandMatmulOfSum")

Guide = Callable[["State"], Sequence[float]]
"""A logit for each of a state's options."""


@dataclasses.dataclass(frozen=True)
class State:
    """The choices so far. A decision with a single option is taken without asking."""

    measurer: Measurer
    plan: Plan = Plan()  # noqa: RUF009  (it is immutable)
    phase: str = "graph"
    """One of "graph", "edge", "channels", "kernels" and "done"."""
    tried: frozenset[str] = frozenset()
    """The passes that had no effect on the program as it is."""
    kernels: tuple[Any, ...] = ()
    """Those that this phase decides about."""
    position: int = 0
    values: Values = ()
    """The first fields of the schedule of `kernels[position]`."""
    actions: tuple[Action, ...] = ()
    """Those that led here."""

    @property
    def space(self) -> Space[Any]:
        return self.measurer.space

    @property
    def kernel(self) -> Any:
        """The kernel or the edge that the pending decision is about, or None."""
        return None if self.phase in ("graph", "done") else self.kernels[self.position]

    @property
    def key(self) -> str:
        """Where the plan holds the answer to the pending decision."""
        return str(self.kernel.key) if self.kernel else ALL_IMAGES

    @property
    def decision(self) -> str:
        names = self.space.decisions.names
        return names[len(self.values)] if self.phase == "kernels" else self.phase

    @functools.cached_property
    def options(self) -> list[Action]:
        space, plan, kernel = self.space, self.plan, self.kernel
        if self.phase == "graph":
            names = space.passes if len(plan.passes) < MAX_PASSES else ()
            offered = [Action("use", name) for name in space.open_uses(plan)]
            offered += [Action("pass", name) for name in names if name not in self.tried]
            return [KEEP, *(a for a in offered if not (space.exact and a.value in _INEXACT))]
        values: Sequence[Any] = ()
        if self.phase == "edge":
            values = [kernel.choice]
        elif self.phase == "channels":
            values = kernel.layouts if kernel else space.layouts
        elif self.phase == "kernels":
            values = space.options(kernel, self.values)
        keep = [KEEP] * (space.keeps_midway or not self.values)
        return keep + [Action(self.decision, value) for value in values]

    def effect(self, name: str) -> bool | str:
        """Whether a pass would change the program now, or else why it fails."""
        return self.space.effect(self.plan.passes, name)

    def choose(self, action: Action) -> State:
        """The state after one of `options`."""
        state = self._after(action)
        while state._is_forced():
            state = state._after(state.options[-1])
        return dataclasses.replace(state, actions=(*self.actions, action))

    def first_choice(self, guide: Guide) -> Action:
        logits = list(guide(self))
        return self.options[logits.index(max(logits))]

    def follow(self, guide: Guide) -> State:
        """Take the guide's first choices, to the end."""
        state = self
        while state.phase != "done":
            state = state.choose(state.first_choice(guide))
        return state

    def heuristic(self) -> list[float]:
        """A logit for each of `options`, by rules of thumb."""
        return self.space.scores(self.plan, self.kernel, self.values, self.options)

    def completed(self) -> Plan:
        """The plan so far, with a half-made schedule finished by the rules of thumb."""
        if not self.values:
            return self.plan
        return self._with(self.space.by_rules(self.kernel, self.values))

    def describe(self) -> str:
        """The choices so far, a line for each kernel. Optimize's text form reads it back."""
        plan, schedules, space = self.plan, dict(self.plan.schedules), self.space
        lines = [f"passes: {', '.join(plan.passes) or 'none'}"]
        if space.uses:
            lines.append(f"uses: {', '.join(n for n in space.uses if n in plan.uses) or 'none'}")
        if space.edge_choices:
            stored = (key for key, choice in plan.edges if choice == "store")
            lines.append(f"stored: {', '.join(stored) or 'none'}")
        chosen = {key: Action("channels", value) for key, value in plan.layouts}
        images = space.images(plan) if chosen else ()
        layouts = [chosen.get(image.key if image else ALL_IMAGES, KEEP) for image in images]
        for action, run in itertools.groupby(layouts):
            lines.append(f"{'' if plan.channels else f'{len([*run])} x '}{action}")
        for kernel in (
            () if self.phase in ("edge", "channels") else self.kernels[: self.position + 1]
        ):
            values = self.values if kernel is self.kernel else schedules.get(kernel.key, ())
            choices = " ".join(map(str, map(Action, space.decisions.names, values)))
            lines.append(f"{kernel.calls} x {label(kernel)}: {choices or 'unscheduled'}")
        return "\n".join(lines)

    def _is_forced(self) -> bool:
        if self.space.keeps_midway:
            return self.phase == "kernels" and len(self.options) == 2
        return self.phase != "done" and len(self.options) == 1

    def _after(self, action: Action) -> State:
        replace, plan = functools.partial(dataclasses.replace, self), self.plan
        if action.decision == "use":
            return replace(plan=plan._replace(uses=plan.uses | {action.value}))
        if action.decision == "pass":
            if self.effect(action.value) is not True:
                return replace(tried=self.tried | {action.value})
            plan = plan._replace(passes=(*plan.passes, action.value))
            return replace(plan=plan, tried=frozenset())
        if self.phase == "edge":
            plan = plan._replace(edges=(*plan.edges, (self.key, action.value or "store")))
        if self.phase in ("graph", "edge"):
            if edge := self.space.edge(plan):
                return replace(plan=plan, phase="edge", kernels=(edge,))
            return replace(plan=plan, phase="channels", kernels=self.space.images(plan))._onward()
        if self.phase == "channels":
            if action != KEEP:
                plan = plan._replace(layouts=(*plan.layouts, (self.key, action.value)))
        elif action == KEEP:
            plan = self._with(self.space.plainest(self.kernel, self.values))
        elif len(values := (*self.values, action.value)) < len(self.space.decisions.names):
            return replace(values=values)
        else:
            plan = self._with(self.space.decisions.record(*values))
        return replace(plan=plan, position=self.position + 1, values=())._onward()

    def _onward(self) -> State:
        """To the next phase, once this one has no kernel left."""
        if self.position < len(self.kernels):
            return self
        if self.phase == "kernels":
            return dataclasses.replace(self, phase="done")
        kernels = self.space.kernels(self.plan)
        return dataclasses.replace(self, phase="kernels", kernels=kernels, position=0)._onward()

    def _with(self, schedule: Any) -> Plan:
        entries = ((self.key, schedule),) if schedule else ()
        return self.plan._replace(schedules=self.plan.schedules + entries)


def label(kernel: Any) -> str:
    return f"{kernel.name} [{kernel.sizes}]"
