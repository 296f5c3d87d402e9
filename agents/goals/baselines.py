"""The `heuristic` and the `search` of GraphBuild-v1."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.agents.baselines import SEARCH_CALLS, Planner
from relay_gym.agents.goals.motifs import Draft, lineage
from relay_gym.agents.goals.planning import Drafts, Rules
from relay_gym.agents.goals.reading import read_effects, read_goal, read_graph
from relay_gym.compilers.runtime.calls import calls_left, counted_calls
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.graph.construction import WINDOW, Construction, Vocabulary, get_vocabulary
from relay_gym.wrappers.forking import Env, fork

FINISH = 0
MOVES = 100
_SHORT = 4
"""With so few operations left, thinking again after each costs little."""


class Heuristic:
    """Fits motifs to the graph that it sees. It thinks again when an operation surprises it."""

    def __init__(self, env: Env, seed: int) -> None:
        self._vocabulary, self._passes = _vocabulary(env), env.get_wrapper_attr("goal_passes")
        self._layout, self._rng = Actions(self._vocabulary.operators, ()), random.Random(seed)
        self._drafts: Drafts | None = None
        self._pending: Iterator[int] = iter(())

    def __call__(self, observation: Observation, mask: Mask) -> int:
        if not observation["choice"][0]:
            self._pending = iter(self._next_operation(observation))
        return follow(self._pending, observation, mask, self._rng)

    def _next_operation(self, seen: Observation) -> Sequence[int]:
        goal, drafts = read_goal(seen, self._passes, self._vocabulary), self._drafts
        shown, effects = read_graph(seen, self._vocabulary), read_effects(seen, goal)
        if not shown.ops_left or (effects is not None and goal.is_met(effects)):
            return [FINISH]
        is_new, now = False, (goal, outline(shown))
        if not drafts or (drafts.goal, outline(drafts.start.construction)) != now:
            drafts = self._drafts = self._begin(shown, goal)
            is_new = True
        is_surprised = effects is not None and effects != drafts.expected(drafts.start)
        if effects is not None:
            drafts.learn(drafts.start, effects)
        if is_new or ((is_surprised or shown.ops_left <= _SHORT) and not drafts.is_sure):
            self._think(drafts, 1 if is_new else min(1, (_SHORT - 1) / shown.ops_left))
        if not (path := lineage(drafts.best, drafts.start)):
            return [FINISH]
        drafts.advance(path[0])
        return path[0].steps[-1]

    def _begin(self, shown: Construction, goal: Goal) -> Drafts:
        return Drafts(Draft(shown), goal, self._layout, self._rng, Rules(goal))

    def _think(self, drafts: Drafts, effort: float) -> None:
        drafts.think(round(effort * MOVES))
        for _ in range(round(effort * drafts.start.construction.ops_left / 2)):
            drafts.revise(MOVES // 4)


class _Tried(NamedTuple):
    """A fork between two operations, and the actions that led to it."""

    env: Env
    observation: Observation
    actions: tuple[int, ...] = ()
    over: bool = False
    effects: frozenset[Effect] | None = None

    @property
    def ending(self) -> tuple[int, ...]:
        return self.actions if self.over else (*self.actions, FINISH)


class BestFirst(Planner):
    """Tries the most promising draft on a fork, takes in what TVM says, and ranks them again.

    With the calls that playing its plan takes, it makes at most `SEARCH_CALLS`, or what is left.
    """

    def __init__(self, env: Env, seed: int) -> None:
        super().__init__(env, seed)
        self._vocabulary, self._rng = _vocabulary(env), random.Random(seed)
        self._layout = Actions(self._vocabulary.operators, ())

    def plan(self, observation: Observation) -> Sequence[int]:
        inner: Any = self.env.unwrapped
        if inner.choice != "operator":
            return [follow(iter(()), observation, inner.action_masks(), self._rng)]
        goal, budget = inner.goal, read_graph(observation, self._vocabulary).ops_left
        start = Draft(Construction(self._vocabulary, budget, inner.graph))
        drafts = Drafts(start, goal, self._layout, self._rng, Rules(goal))
        root = _Tried(fork(self.env), observation, effects=read_effects(observation, goal))
        tried, best, most = {start.steps: root}, root, -1.0
        if root.effects is not None:
            drafts.learn(start, root.effects)
            if goal.is_met(root.effects):
                return [FINISH]
        left = calls_left()
        limit = min(SEARCH_CALLS, SEARCH_CALLS if left is None else left) - budget - 1
        with counted_calls() as calls:
            for turn in range(SEARCH_CALLS):
                drafts.think(MOVES if not turn else MOVES // max(5, 2 * budget))
                drafts.revise(MOVES // 4)
                untried = (draft for draft in drafts.ranked() if draft.steps not in tried)
                path = lineage(next(untried, start), start)
                if calls.count + sum(draft.steps not in tried for draft in path) > limit:
                    break
                for draft in (draft for draft in path if draft.steps not in tried):
                    found = tried[draft.steps] = self._play(
                        tried[draft.steps[:-1]], draft.steps[-1]
                    )
                    if found.effects is None and draft is path[-1]:  # The reward is sparse.
                        found = self._play(found, [FINISH])
                    if found.effects is not None:
                        if goal.is_met(found.effects):
                            return found.ending
                        drafts.learn(draft, found.effects)
                        if goal.progress(found.effects) > most:
                            best, most = found, goal.progress(found.effects)
        if best is root:  # There were too few calls to try anything.
            return [action for step in drafts.best.steps for action in step] or [FINISH]
        return best.ending

    def _play(self, before: _Tried, step: Sequence[int]) -> _Tried:
        """A fork after one more operation."""
        env, pending = fork(before.env), iter(step)
        seen, actions = before.observation, before.actions
        while not before.over:
            actions += (follow(pending, seen, env.get_wrapper_attr("action_masks")(), self._rng),)
            seen, _, over, _, info = env.step(actions[-1])
            if not seen["choice"][0]:
                told = frozenset(map(tuple, info["effects"])) if "effects" in info else None
                shown = read_effects(seen, env.get_wrapper_attr("goal"))
                return _Tried(env, seen, actions, over, told if shown is None else shown)
        return before


def _vocabulary(env: Env) -> Vocabulary:
    settings = env.get_wrapper_attr("settings")
    return get_vocabulary(settings["opset"], settings["bounds"])


def follow(pending: Iterator[int], seen: Observation, mask: Mask, rng: random.Random) -> int:
    """The next pending action if it is allowed; else one that repeats; else any."""
    if (action := next(pending, None)) is not None and mask[action]:
        return action
    repeating = np.flatnonzero(mask & (seen["repeats"] > 0))
    return int(rng.choice(repeating.tolist() or np.flatnonzero(mask).tolist()))


def outline(construction: Construction) -> object:
    """What an observation shows for certain."""
    values, producers = construction.builder.values[-WINDOW:], construction.builder.producers
    makers = [producers[value.id].op if value.id in producers else "" for value in values]
    return construction.ops_left, makers, [value.shape for value in values]
