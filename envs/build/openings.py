"""How an episode of GraphBuild-v1 gets its starting graph, its goal and its budget."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relay_gym.benchmarks import SPLITS
from relay_gym.compilers.backends import Backend, Pipeline, get_backend
from relay_gym.core.errors import UsageError, unknown
from relay_gym.envs.build.actions import Actions, Taken
from relay_gym.envs.build.goals import Goal, Level, effects_of
from relay_gym.envs.build.growing import Grower, Sprout, grow
from relay_gym.envs.build.witnesses import TIGHT, Episode, Witness, Witnesses, shipped
from relay_gym.graph.choices import Choice
from relay_gym.graph.construction import FINISH, Construction, Vocabulary, get_vocabulary
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import OPERATORS, get_operator

_WITNESSES_TRIED, _OPERATIONS_TRIED = 30, 500
_NO_GOAL = "no goal can be drawn: no pass rewrites what these operators add"


class Opening(NamedTuple):
    graph: Graph
    goal: Goal
    episode: Episode | None = None
    """Where a goal that was drawn comes from."""
    taken: Sequence[Taken] = ()
    """The choices that built the starting graph."""


class Openings:
    """Episodes come from the shipped witnesses.

    With a benchmark as the starting graph, or with other operators or bounds, each draw grows a
    witness instead, and asks TVM about it.
    """

    def __init__(
        self, vocabulary: Vocabulary, level: Level, split: str, backend: Backend, max_ops: int
    ) -> None:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        sizes, usual = level.operations, get_vocabulary("all-v1")
        sizes = range(min(sizes.start, max_ops), min(sizes.stop, max_ops + 1))
        self.level = level._replace(operations=sizes)
        self._vocabulary, self._split, self._backend = vocabulary, split, backend.name
        self._layout = Actions(vocabulary.operators, ())
        self._is_usual = (
            (vocabulary.operators, vocabulary.bounds) == (usual.operators, usual.bounds)
            and all(OPERATORS.is_built_in(operator.name) for operator in usual.operators)
            and backend.effect_passes == get_backend("relax").effect_passes
        )

    def open(self, seed: int, start: Graph | None, goal: Goal | None) -> Opening:
        """Whichever of the starting graph and the goal is not given is drawn."""
        if goal:
            Pipeline(self._backend, tuple(goal.passes))
            for _, name in goal.wanted + goal.avoid:
                get_operator(name)
            if start is not None:
                return Opening(start, goal)
        episode = self.draw(seed, start)
        construction = Construction(self._vocabulary, episode.start, start)
        actions = itertools.chain(*episode.witness.actions[: episode.start])
        taken = self._layout.replay(construction, actions)
        return Opening(construction.graph(), goal or episode.goal, None if goal else episode, taken)

    def draw(self, seed: int, start: Graph | None) -> Episode:
        split, level = self._split, self.level
        rng, is_shipped = np.random.default_rng([seed, SPLITS.index(split)]), self._is_usual
        is_shipped &= start is None
        if level.is_numbered:
            if not is_shipped:
                raise UsageError(
                    "a numbered level has goals only for the default opset and bounds, with no"
                    " benchmark: choose a named level, or give a benchmark and a goal"
                )
            if found := shipped(split, TIGHT).draw_tight(rng, level, unseen=split != "train"):
                return found
            raise UsageError(f"no goal of the level {level.wanted[0]} fits so small a max_ops")
        if is_shipped and (found := shipped(split).draw(rng, level)):
            return found if found.goal.wanted else self._regrown(found, rng)
        level = level._replace(wanted=range(1, level.wanted.stop), operators=())
        for _ in range(_WITNESSES_TRIED):
            witness = grow(self._vocabulary, rng, start, split, self._backend)
            if start is not None:  # The witness's operations all come after the start.
                witness = witness._replace(touched=witness.touched[: level.operations.stop])
            found = Witnesses([witness], start is not None).draw(rng, level)
            if found and found.goal.wanted:
                return found
        raise UsageError(_NO_GOAL)

    def _regrown(self, episode: Episode, rng: np.random.Generator) -> Episode:
        """For a witness that gains no real effect: the same start and budget, and another goal."""
        (split, operators, actions, stages, _), start = episode.witness, episode.start
        grower = Grower(self._vocabulary, rng, self._backend)
        sprout = Sprout(Construction(self._vocabulary, start + 1), actions[:start])
        self._layout.replay(sprout.construction, itertools.chain(*sprout.actions))
        for _ in range(_OPERATIONS_TRIED):
            longer = grower.sketched(sprout, ["|".join(self.level.operators or ["*"])])
            if longer and (gained := (found := effects_of(longer.graphs[-1])) - stages[start]):
                names, stages = (*operators[:start], longer.nodes[-1].op), stages[: start + 1]
                witness = Witness(split, names, longer.actions, (*stages, found), (*stages, found))
                return episode._replace(witness=witness, goal=Goal((min(gained),)))
        raise UsageError(_NO_GOAL)

    def narrowed(self, operators: Choice) -> Choice:
        """The choice of an operator, as the level offers it."""
        if not (self._is_usual and (few := self.level.operators)):
            return operators
        options = (each for each in operators.options if each == FINISH or each.name in few)
        return operators._replace(options=tuple(options))
