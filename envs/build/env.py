"""The GraphBuild environment."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from gymnasium import spaces

from relay_gym.compilers.backends import (
    Checker,
    EffectReporter,
    Pipeline,
    RewriteReporter,
    get_backend,
)
from relay_gym.compilers.backends.running import compiler_text, infer_types, toolchain_version
from relay_gym.compilers.coverage import CoverageUnavailable, sites_of
from relay_gym.compilers.runtime.tasks import Limits, Verdict
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.envs.base import Info, Mask, MaskedEnv, Observation, Version
from relay_gym.envs.build import wording
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goal_observation import GoalObserver
from relay_gym.envs.build.goals import Effect, Goal, from_notes, get_level, to_notes
from relay_gym.envs.build.observation import Observer
from relay_gym.envs.build.openings import Openings
from relay_gym.envs.build.rewards import (
    NEED_TVM,
    REWARDS,
    SHOW_PASSES,
    Blocks,
    Passes,
    Progress,
    RewardContext,
    RewardSpec,
    Success,
    kind_of,
)
from relay_gym.envs.build.witnesses import Episode
from relay_gym.envs.passes import listed_passes, without_registered
from relay_gym.envs.reward_mix import weighted_terms
from relay_gym.envs.scene import Scene
from relay_gym.graph.choices import MAX_OPTIONS, Choice
from relay_gym.graph.construction import FINISH, Construction, get_vocabulary
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.networks import to_networkx
from relay_gym.graph.retracing import retrace
from relay_gym.graph.text import to_relay
from relay_gym.graph.text.printer import listing


@dataclasses.dataclass(frozen=True)
class BuildVersion(Version):
    has_goals: bool


_OPTIONS = {
    "bounds": None,
    "type_masks": True,
    "backend": "relax",
    "max_passes": 0,
    "passes": None,
    "targets": ("llvm",),
    "known_faults": (),
    "time_limit": Limits.seconds,
    "memory_limit": Limits.megabytes,
}
V0 = BuildVersion(
    "relay_gym/GraphBuild-v0",
    {"opset": "common", "max_ops": 32, "reward": "diversity", **_OPTIONS},
    has_goals=False,
)
V1 = BuildVersion(
    "relay_gym/GraphBuild-v1",
    {"level": "default", "split": "train", "reward": "progress", "opset": "all-v1", "max_ops": None}
    | _OPTIONS,
    has_goals=True,
)


class BuildEnv(MaskedEnv):
    """The agent adds operations to a starting graph, one small choice at a time.

    The manual lists the options. In a version with goals, each episode brings a starting graph,
    a goal and a budget, and `reset(options={"goal": ...})` sets a goal for one episode.
    """

    version: ClassVar[BuildVersion]
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # noqa: RUF012
    views: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        "graph": lambda env: env.graph,
        "relay": lambda env: to_relay(env.graph),
        "relax": lambda env: compiler_text(env.graph, "relax"),
        "networkx": lambda env: to_networkx(env.graph),
    }

    goal_passes: tuple[str, ...] = ()
    """The passes that the observation of a goal tells apart."""

    def __init__(
        self, benchmark: object = None, *, render_mode: str | None = None, **given: Any
    ) -> None:
        options = self.version.options(given)
        super().__init__(options, benchmark, render_mode)
        opset, backend, reward = options["opset"], options["backend"], options["reward"]
        opset, targets = opset if isinstance(opset, str) else list(opset), options["targets"]
        self._vocabulary = get_vocabulary(opset, options["bounds"])
        self._max_passes = whole_number("max_passes", options["max_passes"], 0)
        self._typed = bool(options["type_masks"])
        self._targets = (targets,) if isinstance(targets, str) else tuple(targets)
        if not 1 <= len(self._targets) <= MAX_OPTIONS:
            raise UsageError(f"targets must name from 1 to {MAX_OPTIONS} targets")
        self._plain, *_ = (Pipeline(backend, target=target) for target in self._targets)
        self._known_faults = tuple(options["known_faults"])
        self._limits = Limits(options["time_limit"], options["memory_limit"])
        if (passes := self.settings.pop("passes")) is not None:
            self.settings["passes"] = self.passes = listed_passes(backend, passes)
        elif self._max_passes:
            self.passes = get_backend(backend).passes
        else:
            self.passes = without_registered(backend, get_backend(backend).passes)
        self._layout = Actions(self._vocabulary.operators, self.passes if self._max_passes else ())
        self._set_rewards(reward)
        self._set_goals(options)
        self.settings |= {
            "opset": opset,
            "max_ops": options["max_ops"] and self._max_ops,
            "reward": reward if isinstance(reward, str) else list(self._weights.items()),
            "bounds": dataclasses.asdict(self._vocabulary.bounds),
            "type_masks": self._typed,
            "max_passes": self._max_passes,
            "targets": self._targets,
            "known_faults": self._known_faults,
        }
        self.action_names = self._layout.names
        self.action_space = spaces.Discrete(len(self.action_names))  # type: ignore[assignment]
        self.observation_space = self._blank.space  # type: ignore[assignment]

    def _set_rewards(self, reward: RewardSpec) -> None:
        backend = get_backend(self._plain.backend)
        self._weights = weighted_terms(reward, REWARDS)
        self._kinds = [(kind_of(term), weight) for term, weight in self._weights.items()]
        if not self.version.has_goals and any(k in (Progress, Success) for k, _ in self._kinds):
            raise UsageError(f"{self.env_id} has no goals to pay for: use {V1.env_id}")
        self._timed = "compile_time" in self._weights
        self.reward_tolerance = 0.5 * self._timed
        if self._weights.keys() & SHOW_PASSES:
            backend.require(RewriteReporter)
        if self._weights.keys() & NEED_TVM:
            backend.require(Checker)
        self._sites = None
        if "blocks" in self._weights:
            self.reward_margin = Blocks.MARGIN * abs(self._weights["blocks"])
            try:
                self._sites = sites_of(backend.name)
            except CoverageUnavailable as error:
                raise CoverageUnavailable(f"the reward blocks needs coverage: {error}") from None

    def _set_goals(self, options: Mapping[str, Any]) -> None:
        """Where goals come from, the largest budget, and the observation that shows them."""
        most, shown = options["max_ops"], (self._vocabulary, self.passes)
        self._openings: Openings | None = None
        self._goal: Goal | None = None
        if not self.version.has_goals:
            self._max_ops = whole_number("max_ops", most, 1, 100_000)
            self._blank = Observer(*shown, self._max_ops)
            return
        level, backend = get_level(options["level"]), get_backend(self._plain.backend)
        backend.require(EffectReporter)
        most = level.most_operations if most is None else most
        self._max_ops = whole_number("max_ops", most, 1, 100_000)
        self.goal_passes = backend.effect_passes
        self._openings = Openings(self._vocabulary, level, options["split"], backend, self._max_ops)
        self._blank = GoalObserver(
            *shown, self._max_ops, self.goal_passes, self._layout, level.most_effects, self._sites
        )

    @property
    def goal(self) -> Goal:
        self._require_episode()
        if self._goal is None:
            raise UsageError(f"{self.env_id} has no goals: use {V1.env_id}")
        return self._goal

    @property
    def graph(self) -> Graph:
        """The operations that are complete."""
        self._require_episode()
        return self._construction.graph()

    @property
    def pipeline(self) -> Pipeline:
        """How the graph is compiled, as far as that has been chosen."""
        self._require_episode()
        return self._pipeline

    @property
    def choice(self) -> str:
        """What is being chosen, such as "operator" or "stride"; "" after the episode."""
        self._require_episode()
        return self._choice.name if self._choice else ""

    @property
    def operations_left(self) -> int:
        """How many more the budget allows."""
        self._require_episode()
        return self._construction.ops_left

    @property
    def is_well_typed(self) -> bool:
        """False only without type masks, after the operation that ended the episode."""
        self._require_episode()
        return not self._construction.error

    def action_meanings(self) -> dict[int, Any]:
        """The option behind each allowed action: an operator, a value, a number and so on."""
        self._require_episode()
        options = self._choice.options if self._choice else [FINISH]
        return dict(zip(self._offered, options, strict=True))

    def actions_for(self, graph: Graph) -> list[int]:
        """The actions from here that build `graph`, which begins with the operations made so far.

        The last is `finish`, unless the graph uses up the budget.
        """
        self._require_episode()
        steps = list(retrace(self._construction, graph))
        actions = [self._layout.action(choice, option) for choice, option in steps]
        added = len(graph.nodes) - len(self._construction.builder.nodes)
        return actions + [0] * (
            added < self._construction.ops_left and bool(self._construction.choice)
        )

    def demonstration(self) -> Iterator[tuple[Observation, Mask, int]]:
        """Each step of the hidden witness from this episode's start. It asks TVM nothing."""
        self._require_episode()
        if self.sealed:
            raise UsageError("the demonstration is closed while an agent is scored")
        if self._episode is None or self._actions:
            raise UsageError(
                "only a goal that was drawn has a demonstration, before its first step"
            )
        twin = self.fork()
        twin._rewards = []
        return twin._follow(self._episode)

    def blank_observer(self) -> Observer:
        """For an agent that imagines episodes of its own."""
        return self._blank.copy()

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        benchmark: object = None,
    ) -> tuple[Observation, Info]:
        options, goal = dict(options or {}), None
        if self._openings and (given := options.pop("goal", None)) is not None:
            goal = Goal.of(given, self._openings.level.most_effects)
            memory = options.get("memory", self._memory if seed is None else ())
            options["memory"] = (*memory, *to_notes(goal))
        started = super().reset(seed=seed, options=options, benchmark=benchmark)
        if goal:
            found = self._context().effects if self._effects is None else self._effects
            if goal.is_met(found):
                self._episode_seed = None
                raise UsageError("the starting graph already meets the goal")
        return started

    def validate(self) -> str | None:
        """What TVM's own type inference finds wrong with the graph so far, if anything."""
        graph = self.graph
        if self._construction.error or not graph.nodes:
            return self._construction.error or None
        return infer_types(graph, self._plain.backend).message or None

    def render(self) -> str | Array | None:
        """The graph as Relay text or as a picture, by `render_mode`."""
        if self.render_mode == "rgb_array":
            from relay_gym.graph.picture import to_rgb

            return to_rgb(self.graph)
        return to_relay(self.graph) if self.render_mode else None

    def _start(self, seed: int) -> Info:
        self._observer, self._pipeline = self._blank.copy(), self._plain
        self._episode: Episode | None = None
        self._effects: frozenset[Effect] | None = None  # The graph's, where TVM has been asked.
        start, budget = None if self.benchmark is None else self.benchmark.graph, self._max_ops
        about: Info = {}
        if self._openings:
            given = from_notes(self._memory)
            if given:
                self._memory = tuple(note for note in self._memory if note not in to_notes(given))
            start, self._goal, self._episode, taken = self._openings.open(seed, start, given)
            for each in taken:
                self._observer.remember(*each)
            if (episode := self._episode) and not self.settings["max_ops"]:
                budget = episode.end - episode.start + self._openings.level.spare
            about = {"goal": self._goal.as_dict(), "budget": budget}
            about |= {"group": self._episode.group} if self._episode else {}
        self._construction = Construction(self._vocabulary, budget, start, self._typed)
        context = self._context()
        self._rewards = [(kind(context), weight) for kind, weight in self._kinds]
        self._show_progress()
        self._ask(self._construction.choice)
        return context.info | about

    def _follow(self, episode: Episode) -> Iterator[tuple[Observation, Mask, int]]:
        for step, effects in episode.lesson():
            if self._effects is not None:
                self._effects = effects
                self._show_progress()
            for action in step if self._construction.choice else ():
                yield self._observation(), self.action_masks(), action
                self._act(action)

    def _advance(self, action: int) -> tuple[float, bool, Info]:
        assert self._choice is not None
        option = self._choice.options[self._offered.index(action)]
        construction = self._construction
        if construction.choice is None:
            node, choice = None, self._choose_pipeline(self._choice.name, option)
        else:
            node = construction.take(option)
            self._observer.remember(self._choice, option, node)
            choice = construction.choice
            if choice is None and self._max_passes and not construction.error:
                choice = Choice("pass", (FINISH, *self.passes))
        self._ask(choice)
        if node is None and choice is not None:
            return 0.0, False, {}
        if construction.error:
            return 0.0, True, {"verdict": str(Verdict.INVALID), "message": construction.error}
        context, total = self._context(), 0.0
        for reward, weight in self._rewards:
            total += weight * reward.after_operation(context, node) if node else 0.0
            total += weight * reward.at_end(context) if choice is None else 0.0
        self._memory = context.memory
        self._show_progress()
        return total, choice is None, context.info

    def _choose_pipeline(self, name: str, option: Any) -> Choice | None:
        """Take a pass, a target or an opt-level, and return the next such choice."""
        if name != "pass":
            self._pipeline = dataclasses.replace(self._pipeline, **{name: option})
            return Choice("opt_level", (0, 3)) if name == "target" else None
        if option != FINISH:
            passes = (*self._pipeline.passes, option)
            self._pipeline = dataclasses.replace(self._pipeline, passes=passes)
            self._observer.show_passes(1, passes)
            if len(passes) < self._max_passes:
                return self._choice
        return Choice("target", self._targets) if self._targets[1:] else Choice("opt_level", (0, 3))

    def _ask(self, choice: Choice | None) -> None:
        if self._openings and self.benchmark is None and choice and choice.name == "operator":
            choice = self._openings.narrowed(choice)
        self._choice = choice
        self._offered, self._allowed = self._layout.offer(choice)

    def _context(self) -> RewardContext:
        known = self._known_faults, self._memory
        return RewardContext(
            *(self._construction, self._pipeline, self._limits, *known, not self._timed),
            goal=self._goal,
            goal_is_given=self._episode is None,
        )

    def _show_progress(self) -> None:
        observer = self._observer
        observer.show_graph(self._construction)
        for reward, _ in self._rewards:
            if isinstance(reward, Passes):
                observer.show_passes(0, reward.triggered & {*self.passes})
            elif isinstance(reward, Progress):
                self._effects = reward.effects
            elif isinstance(reward, Blocks) and isinstance(observer, GoalObserver):
                observer.show_coverage(reward.reached, reward.gained)
        if self._goal and isinstance(observer, GoalObserver):
            observer.show_goal(self._goal, self._effects, self._construction.possible)

    def _observation(self) -> Observation:
        return self._observer.observe(self._construction, self._choice)

    def _scene(self) -> Scene:
        (program, names), goal = listing(self.graph), self._goal
        if self._pipeline.passes:
            program += f"\n// Compiled with {', '.join(self._pipeline.passes)}"
        return Scene(
            wording.goal_text(goal, self._effects) if goal else wording.aim(self._weights),
            program,
            wording.question(self._construction, self._choice, names) if self._choice else "",
            tuple(wording.option(*each, names) for each in self.action_meanings().items()),
        )

    def _mask(self) -> Mask:
        return self._allowed

    def _unshare(self) -> None:
        self._construction, self._observer = self._construction.copy(), self._observer.copy()
        self._rewards = [(copy.copy(r), w) for r, w in self._rewards]

    def _toolchain(self) -> str:
        uses_tvm = self.version.has_goals or any(term in NEED_TVM for term in self._weights)
        return toolchain_version(self._plain.backend) if uses_tvm else ""


class GraphBuildEnv(BuildEnv):
    version = V0


class GoalBuildEnv(BuildEnv):
    version = V1
