"""Ways to play GraphBuild-v1 without doing what it asks. The task is sound while they fail."""

from __future__ import annotations

import abc
import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relay_gym.agents.goals.baselines import FINISH, Heuristic, follow
from relay_gym.agents.goals.motifs import Draft, Fitter, draw_motif
from relay_gym.agents.goals.reading import read_effects, read_goal, read_graph
from relay_gym.agents.goals.rules import Forecast
from relay_gym.agents.tasks import Agent
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goal_observation import whole_numbers
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.graph.construction import WINDOW, get_vocabulary

_SCRIPT_LENGTH = 5
_LISTS, _MANNERS = 4, 2


class _Lesson(NamedTuple):
    """A training episode."""

    seed: int
    goal: Goal
    rows: Observation
    budget: int
    missing: frozenset[str]
    """The wanted operators that the starting graph lacks."""


def rivals(level: str = "default", lessons: int = 2000) -> dict[str, Agent]:
    """Each rival, prepared on so many training goals. Only the last looks at the goal."""
    env, seen = GoalBuildEnv(level=level, reward="success"), []
    for seed in range(lessons):
        observation, info = env.reset(seed=seed)
        missing = {op for _, op in env.goal.wanted} - {node.op for node in env.graph.nodes}
        rows = {"goal": observation["goal"]}
        seen.append(_Lesson(seed, env.goal, rows, info["budget"], frozenset(missing)))
    wishes = Counter(effect for lesson in seen for effect in lesson.goal.wanted)
    return {
        "best fixed script": _best_script(env, seen),
        "every motif": Stuffer([effect for effect, _ in wishes.most_common()]),
        "blind heuristic": Blind(Heuristic(env, 0), [lesson.rows for lesson in seen]),
        "wanted operators": Echo(env.goal_passes),
    }


class _Rival(abc.ABC):
    """Decides once an episode, and tells that one has begun from the budget."""

    def __init__(self) -> None:
        self.vocabulary = get_vocabulary("all-v1")
        self.layout = Actions(self.vocabulary.operators, ())
        self._left = 0

    @abc.abstractmethod
    def begin(self, seen: Observation) -> None: ...

    @abc.abstractmethod
    def act(self, seen: Observation, mask: Mask) -> int: ...

    def __call__(self, seen: Observation, mask: Mask) -> int:
        operator, _, _, left = whole_numbers(seen)["choice"]
        if not operator and left != self._left:
            self.begin(seen)
        action = self.act(seen, mask)
        self._left = (left - 1) * (action != FINISH)
        return action


class Script(_Rival):
    """Each of the operators that is allowed in its turn, on the latest value that it can take.

    An operator that comes again repeats itself. `manner` seeds the other choices.
    """

    def __init__(self, operators: Sequence[str], manner: int = 0) -> None:
        super().__init__()
        self.operators, self._manner = operators, manner

    def begin(self, seen: Observation) -> None:
        self._rng = random.Random(self._manner)
        self._pending = map(self.layout.names.index, self.operators)

    def act(self, seen: Observation, mask: Mask) -> int:
        operator, _, taken, _ = whole_numbers(seen)["choice"]
        if not operator:
            return next((action for action in self._pending if mask[action]), FINISH)
        last = int(np.flatnonzero(mask)[-1])
        if not taken and last < self.layout.first_value + WINDOW and not seen["repeats"].any():
            return last
        return follow(iter(()), seen, mask, self._rng)


class Echo(Script):
    """Adds the operators that the goal names until it is met, and knows nothing of passes."""

    def __init__(self, passes: Sequence[str]) -> None:
        super().__init__(())
        self._passes = passes

    def begin(self, seen: Observation) -> None:
        self._goal = read_goal(seen, self._passes, self.vocabulary)
        self.operators = 4 * list(dict.fromkeys(op for _, op in self._goal.wanted))
        super().begin(seen)

    def act(self, seen: Observation, mask: Mask) -> int:
        is_met = self._goal.is_met(read_effects(seen, self._goal) or frozenset())
        return FINISH if is_met and mask[FINISH] else super().act(seen, mask)


class Stuffer(_Rival):
    """A motif for each effect in turn, as far as the budget goes."""

    def __init__(self, effects: Sequence[Effect]) -> None:
        super().__init__()
        self._effects, self._rng = effects, random.Random(0)
        self._fitter = Fitter(self.layout, self._rng)

    def begin(self, seen: Observation) -> None:
        draft = Draft(read_graph(seen, self.vocabulary))
        for effect in self._effects[: 4 * draft.construction.ops_left]:
            fits = (self._fitter.fit(draft, draw_motif(effect, self._rng)) for _ in range(8))
            likely = (
                d for d in itertools.chain([draft], fits) if Forecast(d.nodes).chance(effect) > 0.5
            )
            draft = next(likely, draft)
        self._steps = iter(draft.steps)

    def act(self, seen: Observation, mask: Mask) -> int:
        if not seen["choice"][0]:
            self._pending: Iterator[int] = iter(next(self._steps, [FINISH]))
        return follow(self._pending, seen, mask, self._rng)


class Blind(_Rival):
    """An agent that is shown the goal of some training episode in place of its own."""

    def __init__(self, agent: Agent, goals: Sequence[Observation]) -> None:
        super().__init__()
        self._agent, self._goals = agent, itertools.cycle(goals)

    def begin(self, seen: Observation) -> None:
        self._shown = next(self._goals)

    def act(self, seen: Observation, mask: Mask) -> int:
        return self._agent(seen | self._shown | {"unmet": 0 * seen["unmet"]}, mask)


def _best_script(env: GoalBuildEnv, lessons: Sequence[_Lesson]) -> Script:
    """Climb to the lists that hold the wanted operators most often. TVM chooses among those."""
    names = sorted({name for lesson in lessons for name in lesson.missing})
    needs = Counter((lesson.missing, lesson.budget) for lesson in lessons)

    @functools.cache
    def reach(script: tuple[str, ...]) -> int:
        parts = [{*script[:budget]} for budget in range(9)]
        return sum(count for (need, budget), count in needs.items() if need <= parts[budget])

    rng, found = random.Random(0), set()
    for _ in range(_LISTS):
        script = tuple(rng.choices(names, k=_SCRIPT_LENGTH))
        for at in 2 * [*range(_SCRIPT_LENGTH)]:
            script = max(((*script[:at], name, *script[at + 1 :]) for name in names), key=reach)
        found |= {script, script[::-1]}

    def solved(script: Script) -> int:
        within = (each for each in lessons if each.missing <= {*script.operators[: each.budget]})
        return sum(_solves(env, script, lesson.seed) for lesson in within)

    return max((Script(s, manner) for s in sorted(found) for manner in range(_MANNERS)), key=solved)


def _solves(env: GoalBuildEnv, agent: Agent, seed: int) -> bool:
    observation, info = env.reset(seed=seed)
    while "success" not in info:
        observation, _, _, _, info = env.step(agent(observation, env.action_masks()))
    return bool(info["success"])
