"""A design in the making: first the graph, then a layout for each image, then the tilings."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from relay_gym.compilers.kernels.stages import Fused, Tiling
from relay_gym.compilers.tuning.state import KEEP, MAX_PASSES, Action
from relay_gym.compilers.tuning.tiled import rules, space
from relay_gym.compilers.tuning.tiled.grouping import FUSIONS
from relay_gym.compilers.tuning.tiled.measurer import Design, DesignMeasurer, cpu_of
from relay_gym.compilers.tuning.tiled.profiles import Profile, profile_of
from relay_gym.compilers.tuning.tiled.rewriting import LAYOUTS

PASSES = (
    *("AdjustMatmulOrder", "CombineParallelMatmul", "ConvertLayout", "DeadCodeElimination"),
    *("DecomposeOpsForInference", "EliminateCommonSubexpr", "ExpandMatmulOfSum"),
    *("FoldBatchnormToConv2D", "FoldConstant", "RemoveRedundantReshape"),
    *("ReorderPermuteDimsAfterConcat", "ReorderTakeAfterMatmul"),
)
"""Those of Relax that leave a graph of operators."""
USES = ("kernels", *FUSIONS, "rest")
DECISIONS = ("graph", "channels", *space.DECISIONS)


@functools.cache
def all_actions(passes: tuple[str, ...]) -> dict[Action, int]:
    """The number of each action. Passes come last, so that a new one moves no other."""
    values: dict[str, Sequence[Any]] = {"use": USES, "channels": LAYOUTS}
    values |= {name: decision.values for name, decision in space.DECISIONS.items()}
    values["pass"] = passes
    actions = [KEEP, *(Action(name, value) for name in values for value in values[name])]
    return {action: number for number, action in enumerate(actions)}


class Job(NamedTuple):
    """A distinct kernel of the program."""

    key: str
    name: str
    kernel: Fused
    profile: Profile
    calls: int
    layouts: tuple[int, ...]
    """Those that its result can have."""

    @property
    def work(self) -> int:
        return self.calls * self.profile.operations


def jobs_of(measurer: DesignMeasurer, design: Design) -> tuple[Job, ...]:
    """Those with most work first."""
    partition, calls = measurer.partition(design), measurer.calls(design)
    alike = collections.defaultdict(list)
    for id_, call in calls.items():
        alike[call.kernel].append(id_)
    jobs = []
    for kernel, ids in alike.items():
        anchors = (chain.nodes[0].op.removeprefix("nn.") for chain in partition.groups[ids[0]])
        possible = {layout for id_ in ids for layout in partition.possible_layouts.get(id_, ())}
        layouts = tuple(layout for layout in LAYOUTS if layout in possible)
        profile = profile_of(kernel, measurer.footprint)
        jobs.append(Job(kernel.key, "+".join(anchors), kernel, profile, len(ids), layouts))
    return tuple(sorted(jobs, key=lambda job: -job.work))


@dataclasses.dataclass(frozen=True)
class DesignState:
    """The choices so far. A decision with a single option is taken without asking."""

    measurer: DesignMeasurer
    plan: Design = Design()  # noqa: RUF009  (it is immutable)
    phase: str = "graph"
    """One of "graph", "channels", "kernels" and "done"."""
    tried: frozenset[str] = frozenset()
    """The passes that had no effect on the program as it is."""
    kernels: tuple[Job, ...] = ()
    """Those that this phase decides about."""
    position: int = 0
    values: tuple[Any, ...] = ()
    """The first fields of the tiling of `kernels[position]`."""

    @property
    def cpu(self) -> space.Cpu:
        return cpu_of(self.measurer.machine)

    @property
    def kernel(self) -> Job | None:
        return self.kernels[self.position] if self.phase in ("channels", "kernels") else None

    @property
    def decision(self) -> str:
        return Tiling._fields[len(self.values)] if self.phase == "kernels" else self.phase

    @functools.cached_property
    def options(self) -> list[Action]:
        if job := self.kernel:
            tiles = self.phase == "kernels"
            values = space.options(job.profile, self.values, self.cpu) if tiles else job.layouts
            return [KEEP, *(Action(self.decision, value) for value in values)]
        if self.phase == "done":
            return [KEEP]
        passes, uses, *_ = self.plan
        offered = USES if "kernels" in uses else ("kernels", "rest")
        names = self.measurer.passes if len(passes) < MAX_PASSES else ()
        return [
            KEEP,
            *(Action("use", name) for name in offered if name not in uses),
            *(Action("pass", name) for name in names if name not in self.tried),
        ]

    def effect(self, name: str) -> bool | str:
        """Whether a pass would change the program now, or else why it fails."""
        return self.measurer.effect(self.plan.passes, name)

    def choose(self, action: Action) -> DesignState:
        """The state after one of `options`."""
        state = self._after(action)
        while state.phase == "kernels" and len(state.options) == 2:
            state = state._after(state.options[1])
        return state

    def heuristic(self) -> list[float]:
        """A logit for each of `options`, by rules of thumb."""
        wanted = self.options[min(len(self.options) - 1, 1)]
        if self.phase == "kernels":
            tiling = rules.by_rules(self.kernels[self.position].profile, self.cpu, self.values)
            wanted = Action(self.decision, tiling[len(self.values)])
        wanted = KEEP if wanted.decision == "pass" else wanted
        return [5.0 * (action == wanted) for action in self.options]

    def completed(self) -> Design:
        """The design so far, with a half-made tiling finished by the rules of thumb."""
        if not (self.kernel and self.values):
            return self.plan
        return self._with(rules.by_rules(self.kernel.profile, self.cpu, self.values))

    def describe(self) -> str:
        """The choices so far, a line for each kernel."""
        plan, tilings = self.plan, dict(self.plan.tilings)
        uses = ", ".join(name for name in USES if name in plan.uses)
        lines = [f"passes: {', '.join(plan.passes) or 'none'}", f"uses: {uses or 'none'}"]
        layouts = collections.Counter(Action("channels", value) for _, value in plan.layouts)
        lines += [f"{count} x {action}" for action, count in layouts.items()]
        for job in () if self.phase == "channels" else self.kernels[: self.position + 1]:
            values = self.values if job is self.kernel else tilings[job.key]
            choices = " ".join(map(str, map(Action, Tiling._fields, values)))
            lines.append(f"{job.calls} x {job.name} [{job.profile.sizes}]: {choices}")
        return "\n".join(lines)

    def _after(self, action: Action) -> DesignState:
        replace, plan = functools.partial(dataclasses.replace, self), self.plan
        if action.decision == "use":
            return replace(plan=plan._replace(uses=plan.uses | {action.value}))
        if action.decision == "pass":
            if self.effect(action.value) is not True:
                return replace(tried=self.tried | {action.value})
            plan = plan._replace(passes=(*plan.passes, action.value))
            return replace(plan=plan, tried=frozenset())
        if not (job := self.kernel):
            images = tuple(job for job in jobs_of(self.measurer, plan) if job.layouts)
            return replace(phase="channels", kernels=images)._onward()
        if self.phase == "channels":
            if action != KEEP:
                plan = plan._replace(layouts=(*plan.layouts, (job.key, action.value)))
        elif action == KEEP:
            plan = self._with(space.completed(job.profile, self.values, self.cpu))
        elif len(values := (*self.values, action.value)) < len(Tiling._fields):
            return replace(values=values)
        else:
            plan = self._with(Tiling(*values))
        return replace(plan=plan, position=self.position + 1, values=())._onward()

    def _onward(self) -> DesignState:
        """To the next phase, once this one has no kernel left."""
        if self.position < len(self.kernels):
            return self
        if self.phase == "kernels":
            return dataclasses.replace(self, phase="done")
        kernels = jobs_of(self.measurer, self.plan)
        return dataclasses.replace(self, phase="kernels", kernels=kernels, position=0)._onward()

    def _with(self, tiling: Tiling) -> Design:
        entry = self.kernels[self.position].key, tiling
        return self.plan._replace(tilings=(*self.plan.tilings, entry))


def by_heuristic(state: DesignState) -> DesignState:
    """The end of the episode that the rules of thumb play from here."""
    while state.phase != "done":
        logits = state.heuristic()
        state = state.choose(state.options[logits.index(max(logits))])
    return state
