"""A measurer whose plans may be designs."""

from __future__ import annotations

import functools
import math
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from relay_gym.compilers.backends import KernelScheduler, PlanRunner
from relay_gym.compilers.backends.interface import KernelTiler
from relay_gym.compilers.backends.plans import Machine, Plan, Standalone
from relay_gym.compilers.backends.relax.backend import BACKEND as RELAX
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.kernels.panels import Panels
from relay_gym.compilers.kernels.stages import Fused, Tiling
from relay_gym.compilers.loading.lifting import after_passes
from relay_gym.compilers.oracle.comparison import Expectation
from relay_gym.compilers.oracle.winograd import takes_winograd
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import CompilerError, Limits
from relay_gym.compilers.tuning import heuristic
from relay_gym.compilers.tuning.measurer import Measurement, Measurer
from relay_gym.compilers.tuning.space import vector_axes
from relay_gym.compilers.tuning.tiled.describing import Call
from relay_gym.compilers.tuning.tiled.grouping import Grouping, group_nodes
from relay_gym.compilers.tuning.tiled.rewriting import Partition
from relay_gym.compilers.tuning.tiled.simplifying import frozen, simplified
from relay_gym.compilers.tuning.tiled.space import Cpu
from relay_gym.graph.ir import Array, Graph, Value

LARGEST_FOOTPRINT = 96 << 20
"""Bytes of weights. Beyond this, no more of them stay in any cache."""
SECONDS_PER_TILING = 0.015
_SLOW_DEFAULT = 0.25
"""Seconds. A default program that takes longer is timed by the one run that checks it."""


class Design(NamedTuple):
    """All that was decided about a graph in Optimize-v1. `Design()` is TVM's default pipeline."""

    passes: tuple[str, ...] = ()
    uses: frozenset[str] = frozenset()
    layouts: tuple[tuple[str, int], ...] = ()
    """Of a kernel's result, by the key that the kernel has where no image is blocked."""
    tilings: tuple[tuple[str, Tiling], ...] = ()
    """By the kernel's key."""


class DesignMeasurer(Measurer):
    def __init__(self, graph: Graph, backend: str, machine: Machine, passes: tuple[str, ...]):
        super().__init__(graph, backend, machine, passes)
        self._whole, self.source = self.source, None
        weights = sum(value.data.nbytes for value in graph.values if value.data is not None)
        self.footprint = min(weights, LARGEST_FOOTPRINT)
        self._standalone = functools.lru_cache(maxsize=3)(self._make_standalone)
        self._packed = functools.lru_cache(maxsize=256)(self._pack)

    def effect(self, passes: tuple[str, ...], name: str) -> bool | str:
        """Whether a pass would change the program now, or else why it fails."""

        def ask() -> bool | str:
            task = self._backend.request(PlanRunner.effects, self._whole, passes, [name])
            try:
                effect: bool | str = run_task(task).unwrap()[0]
                if effect is True:
                    self.graph_after((*passes, name))
                return effect
            except CompilerError as error:
                return str(error)

        return self._remembered(("effect", passes, name), ask)

    def graph_after(self, passes: tuple[str, ...]) -> Graph:
        def ask() -> Graph:
            return after_passes(frozen(self.graph), passes) if passes else frozen(self.graph)

        return self._remembered(("graph", passes), ask)

    def partition(self, design: Design) -> Partition:
        def make() -> Partition:
            if "kernels" not in uses:
                return Partition(Grouping(self.graph_after(passes), (), {}, False))
            simple = self._remembered(
                ("simple", passes), lambda: simplified(self.graph_after(passes))
            )
            return Partition(group_nodes(simple, uses))

        passes, uses, *_ = design
        return self._remembered(("partition", passes, uses), make)

    def calls(self, design: Design) -> dict[int, Call]:
        """The calls of tiled kernels, by the ids of their results."""
        partition, layouts = self.partition(design), dict(design.layouts)
        return self._remembered(("calls", *design[:3]), lambda: partition.calls(layouts))

    def time_tilings(self, kernel: Fused, tilings: Sequence[Tiling]) -> list[float]:
        """The time of a kernel alone under each tiling. Their results are not checked."""
        return time_tilings(kernel, tilings, self.machine, self.footprint)

    def tiled_text(self, kernel: Fused, tiling: Tiling) -> str:
        task = self._backend.request(KernelTiler.kernel_text, kernel, tiling, self.machine)
        return str(run_task(task).unwrap())

    def check(self, plan: Any) -> Measurement:
        if plan == Design():
            return self.check(Plan())
        if isinstance(plan, Design):
            self._remembered(("built", plan), lambda: self._build(plan))
        return super().check(plan)

    def _timed(self, plan: Any, seconds: float, baseline: Any, again: bool) -> Measurement:
        """A design as baseline is quick, so it takes turns with every plan: machines drift."""
        once = self.check(Plan()).cpu_seconds if baseline == Plan() else 0
        if not once > _SLOW_DEFAULT:
            return super()._timed(plan, seconds, baseline, again or isinstance(baseline, Design))
        if plan in (Plan(), Design()):
            return self.check(plan)._replace(seconds=once, baseline_seconds=once)
        return super()._timed(plan, seconds, None, again)._replace(baseline_seconds=once)

    def _build(self, design: Design) -> bool:
        """Fill the kernel cache side by side. A failure shows again when the program is made."""
        tilings, request = dict(design.tilings), self._backend.request
        kernels = {call.kernel for call in self.calls(design).values()}
        tasks = [
            request(KernelTiler.build, kernel, tilings.get(kernel.key, Tiling()), self.machine)
            for kernel in kernels
        ]
        with ThreadPoolExecutor(current_pool().size) as threads:
            list(threads.map(run_task, tasks))
        return True

    def _expectation(self, plan: Any) -> Expectation:
        """Bounds take long to find. So the default, which only sets a time, shares the widest."""
        if not isinstance(plan, Design):
            return self.expectation(True, 4 * any(map(takes_winograd, self.graph.nodes)))
        winograd = max((tiling.winograd for _, tiling in plan.tilings), default=0)
        return self.expectation("fast_math" in plan.uses, winograd)

    def _plain(self, record: tuple[Any, ...]) -> Any:
        if isinstance(record, Design):
            return self._standalone(record)
        return Standalone(self._whole, record) if isinstance(record, Plan) else record

    def _make_standalone(self, design: Design) -> Standalone:
        if design == Design():
            return Standalone(self._whole, Plan())
        partition, tilings = self.partition(design), dict(design.tilings)

        def pack(panels: Panels, weight: Value) -> Array:
            return self._packed(design.passes, panels, weight)

        graph = partition.rewritten(self.calls(design), tilings, self.machine, pack)
        source: Any = uuid.uuid4().hex, self._backend.encode(graph), {}, self.machine
        if not ("rest" in design.uses and partition.rest):
            return Standalone(source, Plan())

        def scheduled() -> Plan:
            whole: Any = Standalone(source, fused)
            kernels = self._ask(KernelScheduler.kernels, whole).value or ()
            rules = (
                (k.key, heuristic.complete(k, (), self.machine)) for k in kernels if vector_axes(k)
            )
            return fused._replace(schedules=tuple(rules))

        fused = Plan(("FuseOps",))
        return Standalone(source, self._remembered(("rest", *design[:2]), scheduled))

    def _pack(self, passes: tuple[str, ...], panels: Panels, weight: Value) -> Array:
        """A value is known by its id, which holds only after the same passes."""
        assert weight.data is not None
        return panels.pack(weight.data)


@functools.cache
def cpu_of(machine: Machine) -> Cpu:
    """The caches are this machine's, where Linux tells them."""
    cpu = Cpu(machine.vector_bytes // 4, machine.registers, machine.threads)
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index[023]/size")
    sizes = [int(path.read_text().strip().removesuffix("K")) for path in sorted(caches)]
    return Cpu(*cpu[:3], *sizes) if all(sizes) else cpu


def time_tilings(
    kernel: Fused, tilings: Sequence[Tiling], machine: Machine, footprint: int
) -> list[float]:
    """Seconds for each, or infinity if the task fails."""
    task = RELAX.request(
        KernelTiler.time_tilings, kernel, tilings, machine, footprint, SECONDS_PER_TILING
    )
    outcome = run_task(task.within(Limits(), exclusive=True))
    return list(outcome.value or [math.inf] * len(tilings))
