"""`GraphBuild-v1`: build a graph on which TVM's passes have the wanted effects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from relay_gym.benchmarks import SPLITS
from relay_gym.compilers.backends import EffectReporter, Pipeline, get_backend
from relay_gym.compilers.backends.running import toolchain_version
from relay_gym.compilers.coverage import sites_of
from relay_gym.core.errors import UsageError, look_up, unknown
from relay_gym.envs.base import Info, Mask, Observation
from relay_gym.envs.build.actions import NAMED_CHOICES
from relay_gym.envs.build.env import GraphBuildEnv
from relay_gym.envs.build.goal_observation import GoalObserver
from relay_gym.envs.build.goals import LEVELS, Goal, from_notes, to_notes
from relay_gym.envs.build.mining import grow
from relay_gym.envs.build.rewards import Blocks, Progress, RewardContext, RewardSpec
from relay_gym.envs.build.witnesses import Episode, Witnesses, shipped
from relay_gym.graph.choices import Choice
from relay_gym.graph.construction import FINISH, Construction, get_vocabulary
from relay_gym.graph.ir import Graph, Node, Value
from relay_gym.graph.operators import OPERATORS, get_operator

MOST_OPS = 8
"""No budget is larger, unless `max_ops` is set. A goal that the user gives has this one."""

_WITNESSES_TRIED = 30

_Answers = tuple[tuple[str, Any], ...]
"""The choices within one operation: the name of each, and the option taken."""


class GoalBuildEnv(GraphBuildEnv):
    """Each episode brings a starting graph, a goal, and a budget of operators.

    - `level`: "easy", "default" or "hard".
    - `split`: "train", "valid" or "test". No starting graph is in two of them.
    - `reward`: "progress", its sparse form "success", any of v0's, or "blocks",
      which adds `coverage` to the observation.
    - `max_ops`: a fixed budget, in place of each goal's own.

    The other options are v0's. `reset(options={"goal": ...})` sets a goal for one episode.

    Goals come from the shipped witnesses. With a benchmark as the starting graph, or with other
    operators or bounds, each reset grows a witness instead, and asks TVM about it.

    The observation's `repeats` marks the actions that would do as the latest operation with the
    pending operator did, which the graph's types alone do not tell.
    """

    env_id = "relay_gym/GraphBuild-v1"
    has_goals = True
    _is_demonstration = False
    _observer: GoalObserver

    def __init__(
        self,
        benchmark: object = None,
        *,
        level: str = "default",
        split: str = "train",
        reward: RewardSpec = "progress",
        opset: str | Iterable[str] = "all-v1",
        max_ops: int | None = None,
        **options: Any,
    ) -> None:
        self._level = look_up("level", level, LEVELS)
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        most = MOST_OPS if max_ops is None else max_ops
        super().__init__(benchmark, opset=opset, max_ops=most, reward=reward, **options)
        self.settings |= {"level": level, "split": split, "max_ops": max_ops and self._max_ops}
        sizes = self._level.operations
        self._level = self._level._replace(
            operations=range(min(sizes.start, self._max_ops), min(sizes.stop, self._max_ops + 1))
        )
        backend = get_backend(self._plain.backend)
        backend.require(EffectReporter)
        self.goal_passes = backend.effect_passes
        """The passes that the observation of a goal tells apart."""
        shown = self._vocabulary, self.passes, self._max_ops, self.goal_passes
        sites = sites_of(backend.name) if "blocks" in self._weights else None
        self._blank = GoalObserver(*shown, len(self.action_names), sites)
        self.observation_space = self._blank.space  # type: ignore[assignment]
        usual = get_vocabulary("all-v1")
        self._is_usual = (
            (self._vocabulary.operators, self._vocabulary.bounds) == (usual.operators, usual.bounds)
            and all(OPERATORS.is_built_in(operator.name) for operator in usual.operators)
            and self.goal_passes == get_backend("relax").effect_passes
        )

    @property
    def goal(self) -> Goal:
        self._require_episode()
        return self._goal

    def blank_observer(self) -> GoalObserver:
        """For an agent that imagines episodes of its own."""
        return cast(GoalObserver, self._blank.copy())

    def demonstration(self) -> Iterator[tuple[Observation, Mask, int]]:
        """Each step of the hidden witness from this episode's start. It asks TVM nothing."""
        self._require_episode()
        if self._given or self._actions:
            raise UsageError(
                "only a goal that was drawn has a demonstration, before its first step"
            )
        twin = self.fork()
        twin._is_demonstration = True
        twin._rewards = [each for each in twin._rewards if isinstance(each[0], Progress)]
        for action in [*self._episode.solution, 0]:
            if twin._construction.choice is not None:
                yield twin._observation(), twin.action_masks(), action
                twin._act(action)

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        benchmark: object = None,
    ) -> tuple[Observation, Info]:
        options = dict(options or {})
        if (goal := options.pop("goal", None)) is not None:
            memory = options.get("memory", self._memory if seed is None else ())
            options["memory"] = (*memory, *to_notes(Goal.of(goal)))
        return super().reset(seed=seed, options=options, benchmark=benchmark)

    def _opening(self, seed: int) -> tuple[Graph | None, int]:
        start, budget = super()._opening(seed)
        self._latest: dict[str, tuple[Node, _Answers]] = {}  # by operator; replaced, not changed
        self._answers: _Answers = ()
        self._added = 0
        self._given = given = from_notes(self._memory)
        if given:
            self._memory = tuple(note for note in self._memory if note not in to_notes(given))
            Pipeline(self._plain.backend, tuple(given.passes))
            for _, name in given.wanted + given.avoid:
                get_operator(name)
            self._goal = given
            if start is not None:
                return start, budget
        episode = self._episode = self._draw(seed, start)
        self._goal = given or episode.goal
        construction = Construction(self._vocabulary, episode.start, start)
        for action in (
            action for step in episode.witness.actions[: episode.start] for action in step
        ):
            choice = construction.choice
            assert choice is not None
            option = self._layout.option(choice, action)
            self._remember(choice, option, construction.take(option))
        if not given and self.settings["max_ops"] is None:
            budget = episode.end - episode.start + self._level.spare
        return construction.graph(), budget

    def _draw(self, seed: int, start: Graph | None) -> Episode:
        split, level = self.settings["split"], self._level
        rng, known = np.random.default_rng([seed, SPLITS.index(split)]), shipped("train")
        if start is None and self._is_usual and (found := shipped(split).draw(rng, level, known)):
            return found
        level = level._replace(wanted=range(1, level.wanted.stop), operators=())
        for _ in range(_WITNESSES_TRIED):
            witness = grow(self._vocabulary, rng, start, split, self._plain.backend)
            if start is not None:  # The witness's operations all come after the start.
                witness = witness._replace(effects=witness.effects[: level.operations.stop])
            if found := Witnesses([witness], start is not None).draw(rng, level, known):
                return found
        raise UsageError("no goal can be drawn: no pass rewrites what these operators add")

    def _start(self, seed: int) -> Info:
        info = super()._start(seed)
        return info | {"goal": self._goal.as_dict(), "budget": self._construction.ops_left}

    def _take(self, choice: Choice, option: Any) -> Node | None:
        node = super()._take(choice, option)
        self._remember(choice, option, node)
        self._added += node is not None
        return node

    def _remember(self, choice: Choice, option: Any, node: Node | None) -> None:
        self._answers += ((choice.name, option),)
        if node is not None:
            self._latest, self._answers = self._latest | {node.op: (node, self._answers)}, ()

    def _repeats(self) -> Sequence[int]:
        choice, operator = self._choice, self._construction.operator
        if choice is None or operator is None or operator.name not in self._latest:
            return ()
        node, answers = self._latest[operator.name]
        turn = sum(name == choice.name for name, _ in self._answers)
        if choice.name in NAMED_CHOICES:  # What was a new weight then is a value now.
            operands: list[Value] = list(node.inputs)
            main = operands.pop(operator.main) if operands else None
            same: list[Any] = [main] if choice.name == "main" else operands[turn:][:1]
        else:
            same = [option for name, option in answers if name == choice.name][turn:][:1]
        return [self._layout.action(choice, o) for o in same if o in choice.options]

    def _ask(self, choice: Choice | None) -> None:
        if self._level.operators and choice is not None and choice.name == "operator":
            few = [o for o in choice.options if o == FINISH or o.name in self._level.operators]
            usual = self._is_usual and self.benchmark is None
            choice = choice._replace(options=tuple(few)) if usual else choice
        super()._ask(choice)

    def _context(self) -> RewardContext:
        context = super()._context()
        context.goal, context.goal_is_given = self._goal, self._given is not None
        if self._is_demonstration:
            context.effects = self._episode.witness.effects[self._episode.start + self._added]
        return context

    def _show_progress(self) -> None:
        super()._show_progress()
        for reward, _ in self._rewards:
            if isinstance(reward, Blocks):
                self._observer.show_coverage(reward.reached, reward.gained)
        known = (reward.effects for reward, _ in self._rewards if isinstance(reward, Progress))
        self._observer.show_goal(self._goal, next(known, None), self._construction.possible)

    def _observation(self) -> Observation:
        seen = super()._observation()
        for action in self._repeats():
            seen["repeats"][action] = 1
        return seen

    def _toolchain(self) -> str:
        return toolchain_version(self._plain.backend)
