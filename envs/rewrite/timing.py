"""Measured run times, for the reward `speedup`."""

from __future__ import annotations

import math

from relay_gym.compilers.backends.running import toolchain_version
from relay_gym.compilers.tuning.measurer import NATIVE, find_machine, get_measurer
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.envs.base import Info
from relay_gym.graph.ir import Graph
from relay_gym.graph.reference import bind, random_inputs

MARGIN = 0.5
"""By how much a replayed return may differ."""


def seconds(graph: Graph) -> float:
    """One run on one thread, as compiled by the `heuristic` of Optimize-v1.

    Weights that have no values get seeded ones, so that their work is done at compile time. The
    time is infinite if the compiled program fails its check.
    """
    data = bind(graph, random_inputs(graph))
    graph = graph.with_values(value._replace(data=data[value.name]) for value in graph.parameters)
    measurer = get_measurer(TiledSpace, graph, "relax", find_machine(NATIVE, 1), ())
    return measurer.time_plans([State(measurer).follow(State.heuristic).plan])[0]


def compared(first: Graph, last: Graph) -> Info:
    """A fault of TVM's on either program is not the agent's, and leaves the speed-up at 1."""
    times = seconds(first), seconds(last)
    speedup = times[0] / times[1] if math.isfinite(sum(times)) else 1.0
    return {"baseline_seconds": times[0], "seconds": times[1], "speedup": speedup}


def toolchain() -> str:
    return toolchain_version("relax")
