"""GraphBuild-v1's observation: that of v0, the goal, and what an earlier operation chose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from relay_gym.compilers.coverage import Sites
from relay_gym.envs.base import Observation
from relay_gym.envs.build.actions import NAMED_CHOICES, Actions
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.envs.build.observation import Observer
from relay_gym.graph.choices import Choice
from relay_gym.graph.construction import Construction, Vocabulary
from relay_gym.graph.ir import Array, Node, Value
from relay_gym.graph.operators import Operator

SCALE = 256
"""Whole numbers are shown over this, since they would saturate a stock network."""
WHOLE = ("operators", "edges", "choice", "goal")
"""The keys that hold such numbers."""
_UNIT = np.float32(1 / SCALE)
_SCALED = np.arange(1 << 12, dtype=np.float32) / SCALE

WANTED, AVOID = 1, 2
UNKNOWN, ABSENT, PRESENT = 0, 1, 2

_Answers = tuple[tuple[str, Any], ...]
"""The choices within one operation: the name of each, and the option taken."""

PARTS = (
    *("relax/transform/", "relax/op/", "relax/", "topi/", "te/", "sym/"),
    *("s_tir/transform/", "s_tir/", "tirx/transform/", "tirx/", "target/", "runtime/", ""),
)
"""Folders of TVM's source. A file counts for the first that holds it."""


def whole_numbers(observation: Mapping[str, Array]) -> dict[str, Array]:
    """The keys of `WHOLE`, as integers."""
    return {name: np.rint(observation[name] * SCALE).astype(int) for name in WHOLE}


class GoalObserver(Observer):
    """A row of `goal` is an effect: `WANTED` or `AVOID`, the pass, the operator, whether the graph
    has it, and whether the operator could come next.

    Passes and operators count from 1; a pass outside `goal_passes` is one above the last. `unmet`
    marks the passes and then the operators of the wanted effects that are still missing, and in
    its second row those of the effects to avoid. `repeats` marks the action that would do as the
    latest operation with the pending operator did, which the graph's types alone do not tell.

    Only with `sites` is there `coverage`, which has a column for each of `PARTS`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        passes: Sequence[str],
        max_ops: int,
        goal_passes: Sequence[str],
        layout: Actions,
        most_effects: int,
        sites: Sites | None = None,
    ) -> None:
        self._parts = None if sites is None else _parts_of(sites)
        self._goal_passes = {name: index for index, name in enumerate(goal_passes)}
        self._layout, self._most_effects = layout, most_effects
        self._latest: dict[str, tuple[Node, _Answers]] = {}  # by operator; replaced, not changed
        self._answers: _Answers = ()
        self._goal_shown: object = None
        self._goal_operators: Sequence[int] = ()
        super().__init__(vocabulary, passes, max_ops)

    @property
    def space(self) -> spaces.Dict:
        boxes = self._boxes()
        for name in WHOLE:
            boxes[name] = spaces.Box(0, (boxes[name].high / SCALE).astype(np.float32))
        return spaces.Dict(dict(boxes))

    def remember(self, choice: Choice, option: Any, node: Node | None) -> None:
        self._answers += ((choice.name, option),)
        if node is not None:
            self._latest, self._answers = self._latest | {node.op: (node, self._answers)}, ()

    def show_goal(self, goal: Goal, effects: frozenset[Effect] | None, possible: int) -> None:
        """Follows `show_graph`. `effects` are the graph's, or None if TVM was not asked.

        `possible` has a bit for each operator that could come next.
        """
        if (goal, effects) != self._goal_shown:
            self._goal_shown = goal, effects
            self._show_effects(goal, effects)
        rows = self._arrays["goal"]
        for row, operator in enumerate(self._goal_operators):
            rows[row, -1] = possible >> operator & 1
        self._instead = {name: _SCALED.take(self._arrays[name]) for name in WHOLE}

    def show_coverage(self, reached: Array, gained: Array) -> None:
        """The graph's blocks, and those that the start lacks. n of them show as n / (n + 1000)."""
        assert self._parts is not None
        for row, blocks in zip(self._arrays["coverage"], (reached, gained), strict=True):
            counts = np.bincount(self._parts[blocks], minlength=len(PARTS))
            row[:] = counts / (counts + 1000)

    def observe(self, construction: Construction, choice: Choice | None) -> Observation:
        seen = super().observe(construction, choice)
        seen["choice"] *= _UNIT
        if choice is not None and construction.operator is not None:
            for option in self._repeating(construction.operator, choice):
                if option in choice.options:
                    seen["repeats"][self._layout.action(choice, option)] = 1
        return seen

    def _repeating(self, operator: Operator, choice: Choice) -> Sequence[Any]:
        if operator.name not in self._latest:
            return ()
        node, answers = self._latest[operator.name]
        turn = sum(name == choice.name for name, _ in self._answers)
        if choice.name not in NAMED_CHOICES:
            return [option for name, option in answers if name == choice.name][turn:][:1]
        operands: list[Value] = list(node.inputs)  # What was a new weight then is a value now.
        main = operands.pop(operator.main) if operands else None
        return [main] if choice.name == "main" else operands[turn:][:1]

    def _show_effects(self, goal: Goal, effects: frozenset[Effect] | None) -> None:
        rows, unmet = self._arrays["goal"], self._arrays["unmet"]
        unmet[:], other, named = 0, len(self._goal_passes), goal.wanted + goal.avoid
        self._goal_operators = [self._operators.get(op, len(self._operators)) for _, op in named]
        for row, (effect, operator) in enumerate(zip(named, self._goal_operators, strict=True)):
            kind = WANTED if row < len(goal.wanted) else AVOID
            state = UNKNOWN if effects is None else PRESENT if effect in effects else ABSENT
            name = self._goal_passes.get(effect[0], other)
            rows[row] = kind, name + 1, operator + 1, state, 0
            if kind == AVOID or state != PRESENT:
                unmet[kind - 1, name] = unmet[kind - 1, other + 1 + operator] = 1

    def _boxes(self) -> dict[str, spaces.Box]:
        passes, operators = len(self._goal_passes) + 1, len(self._operators) + 1
        limits = np.tile([AVOID, passes, operators, PRESENT, 1], (self._most_effects, 1))
        boxes: dict[str, spaces.Box] = super()._boxes() | {
            "goal": spaces.Box(0 * limits, limits, dtype=np.int32),
            "unmet": spaces.Box(0, 1, (2, passes + operators), np.float32),
            "repeats": spaces.Box(0, 1, (len(self._layout.names),), np.float32),
        }
        if self._parts is not None:
            boxes["coverage"] = spaces.Box(0, 1, (2, len(PARTS)), np.float32)
        return boxes


def _parts_of(sites: Sites) -> Array:
    """For each site, its place in `PARTS`."""
    names, counts = zip(*sites.files, strict=True)
    places = [next(i for i, part in enumerate(PARTS) if name.startswith(part)) for name in names]
    return np.repeat(np.array(places, "u1"), counts)
