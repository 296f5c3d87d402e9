"""The space of Optimize-v1: passes, fusions, a layout for each image, a tiling for each kernel."""

from __future__ import annotations

import collections
import functools
import math
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

from relay_gym.compilers.backends import KernelScheduler, PlanRunner
from relay_gym.compilers.backends.interface import KernelTiler
from relay_gym.compilers.backends.plans import Machine, Plan, Standalone
from relay_gym.compilers.backends.relax.backend import BACKEND as RELAX
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.kernels.panels import Panels
from relay_gym.compilers.kernels.stages import Fused, Tiling
from relay_gym.compilers.loading.lifting import after_passes
from relay_gym.compilers.oracle.winograd import takes_winograd
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import CompilerError, Limits
from relay_gym.compilers.tuning import heuristic
from relay_gym.compilers.tuning.decisions import KEEP, Action, Values
from relay_gym.compilers.tuning.schedules import vector_axes
from relay_gym.compilers.tuning.space import Space
from relay_gym.compilers.tuning.tiled import rules
from relay_gym.compilers.tuning.tiled.describing import Call
from relay_gym.compilers.tuning.tiled.grouping import FUSIONS, group_nodes
from relay_gym.compilers.tuning.tiled.profiles import Profile, profile_of
from relay_gym.compilers.tuning.tiled.rewriting import LAYOUTS, Grouping, Partition
from relay_gym.compilers.tuning.tiled.simplifying import frozen, simplified
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, cpu_of
from relay_gym.graph.ir import Array, Graph, Value

_PASSES = (
    *("AdjustMatmulOrder", "CombineParallelMatmul", "ConvertLayout", "DeadCodeElimination"),
    *("DecomposeOpsForInference", "EliminateCommonSubexpr", "ExpandMatmulOfSum"),
    *("FoldBatchnormToConv2D", "FoldConstant", "RemoveRedundantReshape"),
    *("ReorderPermuteDimsAfterConcat", "ReorderTakeAfterMatmul"),
)
"""Those of Relax that leave a graph of operators."""
_LARGEST_FOOTPRINT = 96 << 20
"""Bytes of weights. Beyond this, no more of them stay in any cache."""
_SECONDS_PER_TILING = 0.015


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
    def sizes(self) -> str:
        return self.profile.sizes

    @property
    def work(self) -> int:
        return self.calls * self.profile.operations


class TiledSpace(Space[Job]):
    decisions = TILINGS
    layouts = LAYOUTS
    uses: ClassVar[tuple[str, ...]] = ("kernels", *FUSIONS, "rest")
    keeps_midway = True

    def __init__(self, graph: Graph, *others: Any) -> None:
        super().__init__(graph, *others)
        held = graph.parameters + graph.constants
        weights = sum(value.data.nbytes for value in held if value.data is not None)
        self.cpu, self.footprint = cpu_of(self.machine), min(weights, _LARGEST_FOOTPRINT)
        self._standalone = functools.lru_cache(maxsize=3)(self._make_standalone)
        self._packed = functools.lru_cache(maxsize=256)(self._pack)

    @staticmethod
    def usual_passes(backend: str) -> tuple[str, ...]:
        return _PASSES

    def effect(self, passes: tuple[str, ...], name: str) -> bool | str:
        def ask() -> bool | str:
            try:
                effects = self.ask(PlanRunner.effects, self.source, passes, [name]).unwrap()
                if (effect := effects[0]) is True:
                    self._graph_after((*passes, name))
                return effect  # type: ignore[no-any-return]
            except CompilerError as error:
                return str(error)

        return self.remembered(("effect", passes, name), ask)

    def open_uses(self, plan: Plan) -> Sequence[str]:
        offered = self.uses if "kernels" in plan.uses else ("kernels", "rest")
        return [name for name in offered if name not in plan.uses]

    def graph_of(self, plan: Plan) -> Graph:
        return self.partition(plan).grouping.graph

    def partition(self, plan: Plan) -> Partition:
        def make() -> Partition:
            graph = self._graph_after(plan.passes)
            if "kernels" not in plan.uses:
                return Partition(Grouping(graph, (), {}, False))
            simple = self.remembered(("simple", plan.passes), lambda: simplified(graph))
            return Partition(group_nodes(simple, plan.uses))

        return self.remembered(("partition", plan.passes, plan.uses), make)

    def calls(self, plan: Plan) -> dict[int, Call]:
        """The calls of tiled kernels, by the ids of their results."""
        key = "calls", plan._replace(schedules=())
        return self.remembered(key, lambda: self.partition(plan).calls(dict(plan.layouts)))

    def images(self, plan: Plan) -> tuple[Job, ...]:
        return tuple(job for job in self.kernels(plan._replace(layouts=())) if job.layouts)

    def kernels(self, plan: Plan) -> tuple[Job, ...]:
        partition, alike, jobs = self.partition(plan), collections.defaultdict(list), []
        for id_, call in self.calls(plan).items():
            alike[call.kernel].append(id_)
        for kernel, ids in alike.items():
            name = partition.groups[ids[0]].name
            possible = {layout for id_ in ids for layout in partition.possible_layouts.get(id_, ())}
            layouts = tuple(layout for layout in LAYOUTS if layout in possible)
            profile = profile_of(kernel, self.footprint)
            profile = profile._replace(winograd=0) if self.exact else profile
            jobs.append(Job(kernel.key, name, kernel, profile, len(ids), layouts))
        return tuple(sorted(jobs, key=lambda job: -job.work))

    def options(self, kernel: Job, values: Values) -> list[Any]:
        return TILINGS.options(kernel.profile, values, self.cpu)

    def plainest(self, kernel: Job, values: Values) -> Tiling:
        return TILINGS.completed(kernel.profile, values, self.cpu)

    def by_rules(self, kernel: Job, values: Values = ()) -> Tiling:
        return rules.by_rules(kernel.profile, self.cpu, values)

    def scores(
        self, plan: Plan, kernel: Job | None, values: Values, options: Sequence[Action]
    ) -> list[float]:
        """The rules run no pass, use all that they can, and take the first layout."""
        wanted = next((action for action in options[1:] if action.decision != "pass"), KEEP)
        if kernel and wanted.decision in TILINGS.names:
            wanted = wanted._replace(value=self.by_rules(kernel, values)[len(values)])
        return [5.0 * (action == wanted) for action in options]

    def program(self, plan: Plan) -> tuple[Any, Any]:
        return None, Standalone(self.source, plan) if plan == Plan() else self._standalone(plan)

    def build(self, plan: Plan) -> None:
        def build(job: Job) -> None:
            self.ask(KernelTiler.build, job.kernel, tilings.get(job.key, Tiling()), self.machine)

        tilings = dict(plan.schedules)
        with ThreadPoolExecutor(current_pool().size) as threads:
            jobs = self.kernels(plan) if plan != Plan() else ()
            self.remembered(("built", plan), lambda: list(threads.map(build, jobs)))

    def liberties(self, plan: Plan) -> dict[str, Any]:
        """Bounds take long to find. So the default, which only sets a time, shares the widest."""
        if plan == Plan():
            return {"fast_math": True, "winograd": 4 * any(map(takes_winograd, self.graph.nodes))}
        winograd = max((tiling.winograd for _, tiling in plan.schedules), default=0)
        return {"fast_math": "fast_math" in plan.uses, "winograd": winograd}

    def time_kernel(self, kernel: Job, schedules: Sequence[Tiling]) -> list[float]:
        return time_tilings(kernel.kernel, schedules, self.machine, self.footprint)

    def kernel_text(self, kernel: Job, schedule: Tiling | None) -> str:
        tiling = schedule or Tiling()
        return str(self.ask(KernelTiler.kernel_text, kernel.kernel, tiling, self.machine).unwrap())

    def _graph_after(self, passes: tuple[str, ...]) -> Graph:
        def ask() -> Graph:
            return after_passes(frozen(self.graph), passes) if passes else frozen(self.graph)

        return self.remembered(("graph", passes), ask)

    def _make_standalone(self, plan: Plan) -> Standalone:
        """A graph that calls tiled kernels, with a plan of v0's kind for the rest of it."""
        partition, pack = self.partition(plan), functools.partial(self._packed, plan.passes)
        graph = partition.rewritten(self.calls(plan), dict(plan.schedules), self.machine, pack)
        source: Any = uuid.uuid4().hex, self.backend.encode(graph), {}, self.machine
        if not ("rest" in plan.uses and partition.rest):
            return Standalone(source, Plan())

        def scheduled() -> Plan:
            fused = Plan(("FuseOps",))
            found = self.ask(KernelScheduler.kernels, None, Standalone(source, fused)).value or ()
            kernels = filter(vector_axes, found)
            schedules = ((k.key, heuristic.complete(k, (), self.machine)) for k in kernels)
            return fused._replace(schedules=tuple(schedules))

        return Standalone(
            source, self.remembered(("rest", plan.passes, plan.uses, plan.edges), scheduled)
        )

    def _pack(self, passes: tuple[str, ...], panels: Panels, weight: Value) -> Array:
        """A value is known by its id, which holds only after the same passes."""
        assert weight.data is not None
        return panels.pack(weight.data)


def time_tilings(
    kernel: Fused, tilings: Sequence[Tiling], machine: Machine, footprint: int
) -> list[float]:
    """Seconds for each, or infinity if the task fails. Their results are not checked."""
    arguments = kernel, tilings, machine, footprint, _SECONDS_PER_TILING
    task = RELAX.request(KernelTiler.time_tilings, *arguments).within(Limits(), exclusive=True)
    return list(run_task(task).value or [math.inf] * len(tilings))
