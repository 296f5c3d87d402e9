"""What the search knows before it measures: which schedules of a kernel look promising."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from relay_gym.agents.tuning import candidates, memory
from relay_gym.agents.tuning.model import Model, shipped
from relay_gym.compilers.backends.plans import Kernel, Machine, Schedule
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning import heuristic
from relay_gym.compilers.tuning.schedules import SCHEDULES
from relay_gym.compilers.tuning.space import Space
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.space import Job, TiledSpace
from relay_gym.compilers.tuning.tiled.table import Race

_SCORE_PER_LOGIT = 0.01
"""The rules of thumb for TVM's kernels are rough, and chance should often overrule them."""


class Advisor(abc.ABC):
    @abc.abstractmethod
    def scores(self, kernel: Any, best: Any) -> dict[Any, float]:
        """Candidates, each with the logarithm of its likely time, up to a constant."""

    def learn(self, kernel: Any, times: Mapping[Any, float]) -> None:  # noqa: B027
        """Hear the seconds of some schedules that were timed in turns."""

    def keep(self, kernel: Any, best: Any) -> None:  # noqa: B027
        """Hear the schedule of a kernel in the program that won."""


def usual(state: State, model: Model | None = None) -> Sequence[float]:
    """The guide by rules of thumb. A tiling is one that a search has kept, or else the model's."""
    if state.phase != "kernels" or not isinstance(space := state.space, TiledSpace):
        return state.heuristic()
    tiling = memory.recall(state.kernel, space.machine)
    if not tiling or tiling[: len(state.values)] != state.values:
        model = model or shipped()
        tiler = model.wary_tiling if space.edge_choices else model.tiling
        tiling = tiler(state.kernel.profile, space.cpu, state.values)
    return [action == (state.decision, tiling[len(state.values)]) for action in state.options]


def advisor_for(space: Space[Any], model: Model | None) -> Advisor:
    if isinstance(space, TiledSpace):
        return _ByModel(space, model or shipped())
    return _ByRules(space.machine)


class _ByRules(Advisor):
    """For TVM's own kernels: the neighbours of the best, and what the rules make of each change."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def scores(self, kernel: Kernel, best: Schedule | None) -> dict[Schedule, float]:
        machine = self.machine
        best = best or heuristic.complete(kernel, (), machine)
        near = SCHEDULES.neighbours(kernel, best, machine)
        starts = dict.fromkeys(each[:length] for each in near for length in (0, 1, 3))
        found = [*near, *(heuristic.complete(kernel, start, machine) for start in starts)]
        return {each: _SCORE_PER_LOGIT * heuristic.regret(kernel, each, machine) for each in found}


class _ByModel(Advisor):
    """For tiled kernels: a climb by the ranker from many starts. It learns from every timing."""

    def __init__(self, space: TiledSpace, model: Model) -> None:
        self.space, self.model, self.ranker = space, model, model.ranker
        self.races: list[Race] = []
        self._learned_from = 0
        self._starts: dict[str, list[Tiling]] = {}

    def scores(self, kernel: Job, best: Tiling) -> dict[Tiling, float]:
        if len(self.races) >= 1.2 * self._learned_from + 1:
            self.ranker, self._learned_from = self.model.ranker.updated(self.races), len(self.races)
        profile, cpu = kernel.profile, self.space.cpu
        starts = self._starts.get(kernel.key) or (
            self.model.candidates(profile, cpu) + candidates.by_rules(profile, cpu)
        )
        scores = candidates.climb(profile, cpu, self.ranker, [best, *starts], parents=2)
        scores |= candidates.climb(profile, cpu, self.ranker, [best], parents=1)
        self._starts[kernel.key] = list(dict.fromkeys([*starts, *list(scores)[:20]]))
        return scores

    def learn(self, kernel: Job, times: Mapping[Tiling, float]) -> None:
        self.races.append(Race("", "", self.space.cpu, kernel.profile, dict(times)))

    def keep(self, kernel: Job, best: Tiling) -> None:
        if not self.space.exact:  # It would displace a faster one.
            memory.remember(kernel, self.space.machine, best)
