"""Programs on which given passes fire: tests for a pass."""

from __future__ import annotations

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from relay_gym.agents.goals import pretrained
from relay_gym.agents.goals.sampling import build
from relay_gym.agents.learning.rollouts import side_by_side
from relay_gym.compilers.backends import EffectReporter, Pipeline, get_backend
from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.envs.build.witnesses import shipped
from relay_gym.graph.generators import generate
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import OPERATORS, OPSETS

PATIENCE = 5000
"""After so many candidates in a row that bring nothing new, there is taken to be nothing more."""

_BATCH = 64
_PASSES_A_GOAL = 2
_SWARM, _WIDE, _NARROW = 10, 32, 8
"""A search first draws wide graphs from a few operators each, and then narrow ones."""


def trigger(
    passes: Iterable[str], *, seed: int = 0, max_ops: int | None = None, backend: str = "relax"
) -> Iterator[Graph]:
    """Distinct graphs on each of which TVM confirms that every pass, tried alone, fires.

    The pretrained agent builds for the passes that it knows, on top of what a search finds for the
    others. Raises `UsageError` when `PATIENCE` runs out.
    """
    names = tuple(dict.fromkeys(Pipeline(backend, passes).passes))  # type: ignore[arg-type]
    if not names:
        raise UsageError("name at least one pass to trigger")
    get_backend(backend).require(EffectReporter)
    most = None if max_ops is None else whole_number("max_ops", max_ops, 1)
    return _Trigger(names, whole_number("the seed", seed, 0), most, backend).graphs()


class _Trigger:
    def __init__(self, passes: Sequence[str], seed: int, max_ops: int | None, backend: str) -> None:
        self._passes, self._max_ops, self._backend = passes, max_ops, backend
        self._rng, self._random = np.random.default_rng(seed), random.Random(seed)
        own = getattr(get_backend(backend), "user_passes", ())
        self._known = [
            n for n in passes if n in get_backend("relax").effect_passes and n not in own
        ]
        self._motifs: dict[str, list[list[str]]] = {n: [] for n in passes if n not in self._known}
        """For each pass that the agent lacks: the operators around those that it has rewritten."""
        theirs = [name for name, operator in OPERATORS.users.items() if operator.choices]
        self._operators = list(dict.fromkeys([*OPSETS["all-v1"], *theirs]))

    def graphs(self) -> Iterator[Graph]:
        seen: set[str] = set()
        fruitless = 0
        while fruitless < PATIENCE:
            graphs = [graph for graph in self._candidates() if self._fits(graph)]
            fruitless += _BATCH
            for graph, found in zip(graphs, side_by_side(self._effects, graphs), strict=True):
                self._learn(graph, found)
                fired = {name for name, _ in found}
                if fired >= {*self._passes} and graph.structural_hash not in seen:
                    seen.add(graph.structural_hash)
                    fruitless = 0
                    yield graph
        lacking = [name for name, motifs in self._motifs.items() if not motifs] or self._passes
        raise UsageError(
            f"after {len(seen)} programs, {PATIENCE} more candidates held none on which"
            f" {' and '.join(lacking)} rewrote an operation"
        )

    def _candidates(self) -> Sequence[Graph]:
        graphs: Sequence[Graph | None] = [
            self._drawn() if self._motifs else None for _ in range(_BATCH)
        ]
        for first in range(0, len(self._known) * all(self._motifs.values()), _PASSES_A_GOAL):
            passes = self._known[first : first + _PASSES_A_GOAL]
            goals = [self._goal(passes) for _ in graphs]
            graphs = build(pretrained.network(), goals, graphs, self._rng)
        return [graph for graph in graphs if graph is not None]

    def _goal(self, passes: Sequence[str]) -> Goal:
        """The agent does best when it is told all that a pass rewrites at once, as in a witness."""
        parts = (self._random.choice(_rewritten_together()[name]) for name in passes)
        return Goal(tuple(itertools.chain(*parts)))

    def _drawn(self) -> Graph | None:
        """A graph of few operators, so that they meet often: those of some motifs, and others."""
        motifs = [self._random.choice(found) for found in self._motifs.values() if found]
        is_found = len(motifs) == len(self._motifs)
        others = self._random.sample(self._operators, 2 if is_found else _SWARM)
        size = min(_NARROW * len(motifs) if is_found else _WIDE, self._max_ops or _WIDE)
        samples = generate(
            opset=[OPERATORS[name] for name in sorted({*others, *itertools.chain(*motifs)})],
            max_ops=size,
            seed=self._random.getrandbits(31),
        )
        return next(samples).graph

    def _learn(self, graph: Graph, found: set[Effect]) -> None:
        """A pass may look at an operation's producers, and leave them as they are."""
        producers = {value.id: node.op for node in graph.nodes for value in node.outputs}
        for name in self._motifs.keys() & {name for name, _ in found}:
            nodes = [node for node in graph.nodes if (name, node.op) in found]
            node = self._random.choice(nodes)
            motif = {node.op, *(producers.get(value.id, node.op) for value in node.inputs)}
            self._motifs[name].append(sorted(motif | {each.op for each in nodes[:3]}))

    def _fits(self, graph: Graph) -> bool:
        return self._max_ops is None or len(graph.nodes) <= self._max_ops

    def _effects(self, graph: Graph) -> set[Effect]:
        try:
            return effects(graph, self._backend, self._passes)
        except CompilerError:
            return set()


@functools.cache
def _rewritten_together() -> dict[str, list[list[Effect]]]:
    """For each pass, its first effects in each training witness, if they are one or two."""
    found = defaultdict(list)
    for witness in shipped("train").witnesses:
        for name in {name for name, _ in witness.effects[-1]}:
            stages = (sorted(e for e in effects if e[0] == name) for effects in witness.effects)
            if len(first := next(filter(None, stages))) <= 2:
                found[name].append(first)
    return found
