"""The GraphBuild environment."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from gymnasium import spaces

from relay_gym.compilers.backends import Checker, Pipeline, RewriteReporter, get_backend
from relay_gym.compilers.backends.running import compiler_text, infer_types, toolchain_version
from relay_gym.compilers.coverage import CoverageUnavailable, sites_of
from relay_gym.compilers.runtime.tasks import Limits, Verdict
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.envs.base import Info, Mask, MaskedEnv, Observation
from relay_gym.envs.build import wording
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.observation import Observer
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
from relay_gym.envs.passes import listed_passes, without_registered
from relay_gym.envs.reward_mix import weighted_terms
from relay_gym.envs.scene import Scene
from relay_gym.graph.choices import MAX_OPTIONS, Bounds, Choice
from relay_gym.graph.construction import FINISH, Construction, get_vocabulary
from relay_gym.graph.ir import Array, Graph, Node
from relay_gym.graph.networks import to_networkx
from relay_gym.graph.retracing import retrace
from relay_gym.graph.text import to_relay
from relay_gym.graph.text.printer import listing


class GraphBuildEnv(MaskedEnv):
    """The agent adds up to `max_ops` operations to the benchmark's graph, or to an empty one.

    - `opset`: "common", "all", or a list of such names and operator names.
    - `reward`: a name, a function of the finished graph, or a mapping from those to weights.
    - `bounds`: the `Bounds` that differ from the defaults, as a dict.
    - `type_masks`: if false, masks ignore types, and an ill-typed operation ends the episode.
    - `max_passes`: if above 0, the agent goes on to choose up to so many passes, one of
      `targets`, and LLVM's opt-level. Otherwise the first target is used, with no passes.
    - `passes`: those to choose from and to observe. By default the back end's, and with
      `max_passes` the registered ones too.
    - `known_faults`: kinds of fault that the `faults` reward counts as known from the start.
    - `time_limit`, `memory_limit`: seconds and megabytes for each job in TVM.
    """

    env_id = "relay_gym/GraphBuild-v0"
    has_goals = False
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # noqa: RUF012
    views: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        "graph": lambda env: env.graph,
        "relay": lambda env: to_relay(env.graph),
        "relax": lambda env: compiler_text(env.graph, "relax"),
        "networkx": lambda env: to_networkx(env.graph),
    }

    def __init__(
        self,
        benchmark: object = None,
        *,
        opset: str | Iterable[str] = "common",
        max_ops: int = 32,
        reward: RewardSpec = "diversity",
        bounds: Bounds | dict[str, Any] | None = None,
        type_masks: bool = True,
        backend: str = "relax",
        max_passes: int = 0,
        passes: Iterable[str] | None = None,
        targets: Sequence[str] = ("llvm",),
        known_faults: Iterable[str] = (),
        time_limit: float = Limits.seconds,
        memory_limit: int = Limits.megabytes,
        render_mode: str | None = None,
        **unexpected: Any,
    ) -> None:
        self._refuse(unexpected)
        opset = opset if isinstance(opset, str) else list(opset)
        self._vocabulary = get_vocabulary(opset, bounds)
        self._max_ops = whole_number("max_ops", max_ops, 1, 100_000)
        self._max_passes = whole_number("max_passes", max_passes, 0)
        self._weights = weighted_terms(reward, REWARDS)
        self._kinds = [(kind_of(term), weight) for term, weight in self._weights.items()]
        if not self.has_goals and any(kind in (Progress, Success) for kind, _ in self._kinds):
            raise UsageError(f"{self.env_id} has no goals to pay for: use relay_gym/GraphBuild-v1")
        self._typed = bool(type_masks)
        self._targets = (targets,) if isinstance(targets, str) else tuple(targets)
        if not 1 <= len(self._targets) <= MAX_OPTIONS:
            raise UsageError(f"targets must name from 1 to {MAX_OPTIONS} targets")
        self._plain, *_ = (Pipeline(backend, target=target) for target in self._targets)
        self._known_faults = tuple(known_faults)
        self._limits = Limits(time_limit, memory_limit)
        settings = {
            "opset": opset,
            "max_ops": self._max_ops,
            "reward": reward if isinstance(reward, str) else list(self._weights.items()),
            "bounds": dataclasses.asdict(self._vocabulary.bounds),
            "type_masks": self._typed,
            "backend": backend,
            "max_passes": self._max_passes,
            "targets": self._targets,
            "known_faults": self._known_faults,
            "time_limit": time_limit,
            "memory_limit": memory_limit,
        }
        if passes is not None:
            settings["passes"] = self.passes = listed_passes(backend, passes)
        elif max_passes:
            self.passes = get_backend(backend).passes
        else:
            self.passes = without_registered(backend, get_backend(backend).passes)
        super().__init__(settings, benchmark, render_mode)
        self._timed = "compile_time" in self._weights
        self.reward_tolerance = 0.5 * self._timed
        if self._weights.keys() & SHOW_PASSES:
            get_backend(backend).require(RewriteReporter)
        if self._weights.keys() & NEED_TVM:
            get_backend(backend).require(Checker)
        if "blocks" in self._weights:
            self.reward_margin = Blocks.MARGIN * abs(self._weights["blocks"])
            try:
                sites_of(backend)
            except CoverageUnavailable as error:
                raise CoverageUnavailable(f"the reward blocks needs coverage: {error}") from None
        self._layout = Actions(self._vocabulary.operators, self.passes if max_passes else ())
        self._blank = Observer(self._vocabulary, self.passes, self._max_ops)
        self.action_names = self._layout.names
        self.action_space = spaces.Discrete(len(self.action_names))  # type: ignore[assignment]
        self.observation_space = self._blank.space  # type: ignore[assignment]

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

    def _opening(self, seed: int) -> tuple[Graph | None, int]:
        """The starting graph, and how many operations may be added."""
        return None if self.benchmark is None else self.benchmark.graph, self._max_ops

    def _start(self, seed: int) -> Info:
        start, budget = self._opening(seed)
        self._construction = Construction(self._vocabulary, budget, start, self._typed)
        self._pipeline = self._plain
        self._observer = self._blank.copy()
        context = self._context()
        self._rewards = [(kind(context), weight) for kind, weight in self._kinds]
        self._show_progress()
        self._ask(self._construction.choice)
        return context.info

    def _advance(self, action: int) -> tuple[float, bool, Info]:
        assert self._choice is not None
        option = self._choice.options[self._offered.index(action)]
        construction = self._construction
        if construction.choice is None:
            node, choice = None, self._choose_pipeline(self._choice.name, option)
        else:
            node = self._take(self._choice, option)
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

    def _take(self, choice: Choice, option: Any) -> Node | None:
        return self._construction.take(option)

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
        self._choice = choice
        self._offered, self._allowed = self._layout.offer(choice)

    def _context(self) -> RewardContext:
        known = self._known_faults, self._memory
        return RewardContext(
            self._construction, self._pipeline, self._limits, *known, not self._timed
        )

    def _show_progress(self) -> None:
        self._observer.show_graph(self._construction)
        for reward, _ in self._rewards:
            if isinstance(reward, Passes):
                self._observer.show_passes(0, reward.triggered & {*self.passes})

    def _observation(self) -> Observation:
        return self._observer.observe(self._construction, self._choice)

    def _scene(self) -> Scene:
        (program, names), goal = listing(self.graph), self._context().goal
        if self._pipeline.passes:
            program += f"\n// Compiled with {', '.join(self._pipeline.passes)}"
        known = (reward.effects for reward, _ in self._rewards if isinstance(reward, Progress))
        return Scene(
            wording.goal_text(goal, next(known, None)) if goal else wording.aim(self._weights),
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
        uses_tvm = any(term in NEED_TVM for term in self._weights)
        return toolchain_version(self._plain.backend) if uses_tvm else ""
