"""GraphBuild-v1's observation: that of v0, the goal, and what an earlier operation chose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import spaces

from relay_gym.envs.base import Observation
from relay_gym.envs.build.goals import MAX_EFFECTS, Effect, Goal
from relay_gym.envs.build.observation import Observer
from relay_gym.graph.choices import Choice
from relay_gym.graph.construction import Construction, Vocabulary
from relay_gym.graph.ir import Array

SCALE = 256
"""Whole numbers are shown over this, since they would saturate a stock network."""
WHOLE = ("operators", "edges", "choice", "goal")
"""The keys that hold such numbers."""

WANTED, AVOID = 1, 2
UNKNOWN, ABSENT, PRESENT = 0, 1, 2


def whole_numbers(observation: Mapping[str, Array]) -> dict[str, Array]:
    """The keys of `WHOLE`, as integers."""
    return {name: np.rint(observation[name] * SCALE).astype(int) for name in WHOLE}


class GoalObserver(Observer):
    """A row of `goal` is an effect: `WANTED` or `AVOID`, the pass, the operator, whether the graph
    has it, and whether the operator could come next.

    Passes and operators count from 1; a pass outside `goal_passes` is one above the last. `unmet`
    marks the passes and then the operators of the wanted effects that are still missing, and in
    its second row those of the effects to avoid. `repeats` marks actions: see the environment.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        passes: Sequence[str],
        max_ops: int,
        goal_passes: Sequence[str],
        actions: int,
    ) -> None:
        self._goal_passes = {name: index for index, name in enumerate(goal_passes)}
        self._actions = actions
        super().__init__(vocabulary, passes, max_ops)

    @property
    def space(self) -> spaces.Dict:
        boxes = self._boxes()
        for name in WHOLE:
            boxes[name] = spaces.Box(0, (boxes[name].high / SCALE).astype(np.float32))
        return spaces.Dict(dict(boxes))

    def show_goal(self, goal: Goal, effects: frozenset[Effect] | None, possible: int) -> None:
        """`effects` are the graph's, or None if TVM was not asked. See `Construction.possible`."""
        rows, unmet = self._arrays["goal"], self._arrays["unmet"]
        unmet[:], other = 0, len(self._goal_passes)
        kinds = [WANTED] * len(goal.wanted) + [AVOID] * len(goal.avoid)
        for row, (kind, effect) in enumerate(zip(kinds, goal.wanted + goal.avoid, strict=True)):
            state = UNKNOWN if effects is None else PRESENT if effect in effects else ABSENT
            name = self._goal_passes.get(effect[0], other)
            operator = self._operators.get(effect[1], len(self._operators))
            rows[row] = kind, name + 1, operator + 1, state, possible >> operator & 1
            if kind == AVOID or state != PRESENT:
                unmet[kind - 1, name] = unmet[kind - 1, other + 1 + operator] = 1

    def observe(self, construction: Construction, choice: Choice | None) -> Observation:
        seen = super().observe(construction, choice)
        for name in WHOLE:
            seen[name] = seen[name].astype(np.float32)
            seen[name] *= np.float32(1 / SCALE)
        return seen

    def _boxes(self) -> dict[str, spaces.Box]:
        passes, operators = len(self._goal_passes) + 1, len(self._operators) + 1
        limits = np.tile([AVOID, passes, operators, PRESENT, 1], (MAX_EFFECTS, 1))
        return super()._boxes() | {
            "goal": spaces.Box(0 * limits, limits, dtype=np.int32),
            "unmet": spaces.Box(0, 1, (2, passes + operators), np.float32),
            "repeats": spaces.Box(0, 1, (self._actions,), np.float32),
        }
