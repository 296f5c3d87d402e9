"""Graphs for a campaign, from an agent that is asked for what the campaign has seen least."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import Counter

import numpy as np
from torch import nn

from relay_gym.agents.goals.rollouts import build
from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.envs.build.goals import Effect, Goal, pick
from relay_gym.envs.build.witnesses import shipped
from relay_gym.graph.ir import Graph

_BATCH = 16


class GoalSampler:
    """Threads may share it. It builds a batch at a time, and asks TVM nothing while it does."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._lock = network, threading.Lock()
        self._ready: list[tuple[Goal, Graph]] = []
        self._seen: Counter[object] = Counter()
        """Effects, and sets of the one or two passes that have fired together."""

    def sample(self, seed: int) -> tuple[Graph, None]:
        """The campaign chooses the pipeline, mostly from the passes that fire."""
        with self._lock:
            if not self._ready:
                rng = np.random.default_rng(seed)
                goals = [self._goal(rng) for _ in range(_BATCH)]
                graphs = build(self._network, goals, [None] * _BATCH, rng)
                self._ready = list(zip(goals, graphs, strict=True))
            goal, graph = self._ready.pop()
        with contextlib.suppress(CompilerError):
            found = effects(graph, passes=goal.passes)
            pairs = {frozenset((a[0], b[0])) for a, b in itertools.product(found, found)}
            with self._lock:
                self._seen.update([*found, *pairs])
        return graph, None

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
