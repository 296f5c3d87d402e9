"""The space of Optimize-v2: which values are stored, and then layouts and tilings as in v1."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.tuning.decisions import KEEP, Action, Values
from relay_gym.compilers.tuning.tiled.fusing import FUSE, RECOMPUTE, STORE, Edge, Fusion
from relay_gym.compilers.tuning.tiled.fusing_rules import choice_by_rules
from relay_gym.compilers.tuning.tiled.primitives import in_primitives, is_primitive
from relay_gym.compilers.tuning.tiled.rewriting import Grouping, Partition
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.graph.ir import Graph


class ProgramSpace(TiledSpace):
    uses = ("fast_math", "rest")
    edge_choices = (FUSE, RECOMPUTE)

    @staticmethod
    def usual_passes(backend: str) -> tuple[str, ...]:
        return ()

    def open_uses(self, plan: Plan) -> Sequence[str]:
        has_rest = not all(map(is_primitive, self.graph_of(plan).nodes))
        return [name for name in self.uses[: 1 + has_rest] if name not in plan.uses]

    def graph_of(self, plan: Plan) -> Graph:
        return self.remembered(
            ("primitives", plan.passes),
            lambda: in_primitives(self._graph_after(plan.passes), self.machine, self.exact),
        )

    def edge(self, plan: Plan) -> Edge | None:
        return self.fusion(plan).edge

    def fusion(self, plan: Plan) -> Fusion:
        """Each is made from the one before it, which is remembered while an episode goes on."""

        def made() -> Fusion:
            if plan.edges and (last := self.recalled(("fusion", plan.passes, plan.edges[:-1]))):
                return last.after(plan.edges[-1][1])  # type: ignore[no-any-return]
            start = Fusion.start(self.graph_of(plan))
            return functools.reduce(Fusion.after, dict(plan.edges).values(), start)

        return self.remembered(("fusion", plan.passes, plan.edges), made)

    def partition(self, plan: Plan) -> Partition:
        """What is not decided yet is stored."""

        def made() -> Partition:
            fusion = self.fusion(plan)
            while fusion.edge:
                fusion = fusion.after(STORE)
            groups = tuple(fusion.kernels[id_].group for id_ in sorted(fusion.kernels))
            return Partition(Grouping(fusion.flow.graph, groups, {}, "fast_math" in plan.uses))

        return self.remembered(("partition", plan.passes, plan.uses, plan.edges), made)

    def scores(
        self, plan: Plan, kernel: Any, values: Values, options: Sequence[Action]
    ) -> list[float]:
        if not isinstance(kernel, Edge):
            return super().scores(plan, kernel, values, options)
        stores = choice_by_rules(self.fusion(plan).flow, kernel, self.cpu) == STORE
        return [5.0 * ((action == KEEP) == stores) for action in options]
