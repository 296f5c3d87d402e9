"""Time a graph under hundreds of layouts, as sequences of calls to kernels that they share."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy.ndimage import median_filter

from relay_gym.benchmarks.tpugraphs.layouts import Layout, lay_out
from relay_gym.compilers.backends import target_config
from relay_gym.compilers.backends.relax.backend import BACKEND, WORKER
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Limits, Task
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Array, Graph, Node
from relay_gym.graph.reference import bind, random_inputs

_LIMITS = Limits(seconds=3600)
_PASSES, _NEIGHBOURS, _REFINEMENTS = 4, 15, 4


def time_layouts(
    graph: Graph, configs: Sequence[Mapping[int, Layout]], target: str = "llvm"
) -> tuple[Array, list[Array]]:
    """Two timings of whole runs, of shape (2, configs), and the output under each configuration.

    The graph has one output and no constant, and TVM has one kernel for each of its operators.
    """
    plan = _Plan(graph)
    sequences = [plan.sequence(layouts) for layouts in configs]
    arguments = {
        "kernels": plan.kernels,
        "arrays": plan.arrays,
        "sequences": sequences,
        "target": target_config(target, opt_level=3),
        "passes": 2 * _PASSES,
    }
    function = f"{WORKER}.layout_timing:time_sequences"
    task = Task(BACKEND, function, arguments, _LIMITS, exclusive=True)
    runs, outputs = current_pool().run(task).unwrap()
    timings = np.array([without_drift(*half.T) for half in np.split(runs, 2)])
    levels = np.median(timings, axis=1, keepdims=True)
    return timings / levels * levels.min(), outputs


def without_drift(configs: Array, seconds: Array) -> Array:
    """The median time of each configuration, from equally many runs of each in random order.

    A shared machine changes its pace by a third from one millisecond to the next. The runs just
    before and after a run show that pace, so it is divided out.
    """
    configs, logs = configs.astype(int), np.log(np.maximum(seconds, 1e-9))
    of_config, pace = configs.argsort().reshape(configs.max() + 1, -1), np.zeros(len(logs))
    for _ in range(_REFINEMENTS):
        typical = np.median((logs - pace)[of_config], axis=1)
        pace = median_filter(logs - typical[configs], _NEIGHBOURS)
    steady: Array = np.exp(np.median((logs - pace)[of_config], axis=1))
    return steady


class _Plan:
    """Numbers the kernels and the arrays that the layouts of one graph need between them."""

    def __init__(self, graph: Graph) -> None:
        self.kernels: list[Graph] = []
        self.arrays: list[Array] = []
        self._graph, self._given = graph, bind(graph, random_inputs(graph))
        self._numbers: dict[Hashable, int] = {}

    def sequence(self, layouts: Mapping[int, Layout]) -> list[tuple[int, list[int]]]:
        """A result goes into the first array of its shape that is no longer needed."""
        variant, sources = lay_out(self._graph, layouts)
        places = {
            leaf.id: self._array((name, order), self._given[name].transpose(order))
            for leaf, (name, order) in zip(
                variant.inputs + variant.parameters, sources, strict=True
            )
        }
        uses = collections.Counter(value.id for node in variant.nodes for value in node.inputs)
        busy: dict[int, int] = {}
        steps = []
        for node in variant.nodes:
            [result] = node.outputs
            blank, copy = np.empty(result.shape, result.dtype), 0
            while (place := self._array((result.shape, copy), blank)) in busy.values():
                copy += 1
            places[result.id] = busy[result.id] = place
            steps.append((self._kernel(node), [places[v.id] for v in (*node.inputs, result)]))
            for value in node.inputs:
                uses[value.id] -= 1
                if not uses[value.id]:
                    busy.pop(value.id, None)
        return steps

    def _array(self, key: Hashable, content: Array) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.arrays)
            self.arrays.append(np.ascontiguousarray(content))
        return self._numbers[key]

    def _kernel(self, node: Node) -> int:
        key = (node.op, *node.attrs.items(), *(value.shape for value in node.inputs))
        if key not in self._numbers:
            builder = GraphBuilder()
            operands = [builder.input(f"x{n}", v.shape, v.dtype) for n, v in enumerate(node.inputs)]
            builder.call(node.op, *operands, **node.attrs)
            self._numbers[key] = len(self.kernels)
            self.kernels.append(builder.build())
        return self._numbers[key]
