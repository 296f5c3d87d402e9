"""Graphs that a policy builds for goals. A campaign asks it for what it has seen least."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import nn

from relay_gym.agents.learning.networks import sampler
from relay_gym.agents.learning.rollouts import Rollout, play
from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.oracle.probing import probe
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.envs.build.goals import Effect, Goal, pick, to_notes
from relay_gym.envs.build.witnesses import shipped
from relay_gym.graph.ir import Graph

_BATCH = 32
_DRAFTS = 3
"""Drafting a graph and trying each pass on it takes about a sixth of the time of its verdict."""
_TEMPERATURES = 1, 2
"""Passes fail on the odd forms of their patterns, which the agent's best try seldom has."""
_FIXED_COST = 4
"""TVM takes as long for any graph as for so many more operators."""


def build(
    network: nn.Module,
    goals: Sequence[Goal],
    starts: Sequence[Graph | None],
    rng: np.random.Generator,
    temperature: float = 1,
) -> list[Graph]:
    """A sampled try at each goal, with no call of TVM. With no start, it gets a witness's."""
    budget = 1 + 2 * max(len(goal.passes) for goal in goals)
    env, rollouts = GoalBuildEnv(reward="validity", max_ops=budget), []
    for goal, start in zip(goals, starts, strict=True):
        seed = int(rng.integers(1 << 31))  # As a memory, a goal that is met already is no error.
        rollouts.append(Rollout.start(env, seed, benchmark=start, memory=to_notes(goal)).fork())
    play(sampler(network, rng, temperature), rollouts)
    return [rollout.env.graph for rollout in rollouts]


class GoalSampler:
    """Threads may share it. It builds a batch at a time, and asks TVM nothing while it does."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._lock = network, threading.Lock()
        self._ready: list[tuple[Goal, Graph]] = []
        self._seen: Counter[object] = Counter()
        """Effects, operators with their dtypes, and sets of one or two passes that fired."""
        self._errors: set[tuple[str, str]] = set()

    def sample(self, seed: int) -> tuple[Graph, None]:
        """A draft on which a pass fails in a new way, or else the most novel of a few for its size.

        The campaign chooses the pipeline, mostly from the passes that fire.
        """
        rng, drafts = np.random.default_rng(seed), []
        for _ in range(_DRAFTS):
            goal, graph = self._draft(rng)
            fired, errors = probe(graph, "relax", get_backend("relax").effect_passes)
            if new := errors.items() - self._errors:
                self._errors.add(min(new))
                return graph, None
            pairs = map(frozenset, itertools.product(fired, fired))
            traits = {
                *pairs,
                *((node.op, node.inputs[0].dtype) for node in graph.nodes if node.inputs),
            }
            novelty = math.fsum(1 / (1 + self._seen[trait]) for trait in traits)
            drafts.append((novelty / (len(graph.nodes) + _FIXED_COST), goal, graph, traits))
        _, goal, graph, traits = max(drafts, key=lambda draft: draft[0])
        with contextlib.suppress(CompilerError):
            traits |= effects(graph, passes=goal.passes)
        with self._lock:
            self._seen.update(traits)
        return graph, None

    def _draft(self, rng: np.random.Generator) -> tuple[Goal, Graph]:
        with self._lock:
            if not self._ready:
                goals, temperature = (
                    [self._goal(rng) for _ in range(_BATCH)],
                    rng.uniform(*_TEMPERATURES),
                )
                graphs = build(self._network, goals, [None] * _BATCH, rng, temperature)
                self._ready = list(zip(goals, graphs, strict=True))
            return self._ready.pop()

    def _goal(self, rng: np.random.Generator) -> Goal:
        counts, wanted = shipped("train").counts, list[Effect]()
        for _ in range(2):
            others = [name for name, _ in wanted]
            passes = sorted({name for name, _ in counts} - {*others})
            rarity = {name: 1 / (1 + self._seen[frozenset((name, *others))]) for name in passes}
            [name] = pick(rng, rarity, 1)
            weights = {e: n**0.5 / (1 + self._seen[e]) for e, n in counts.items() if e[0] == name}
            wanted += pick(rng, weights, 1)
        return Goal(tuple(wanted))
