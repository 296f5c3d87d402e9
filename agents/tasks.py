"""Each task, declared once. The commands know an environment only by its `Task`.

The built-in tasks name their parts as "module:name", so that nothing is imported before it is used.
"""

from __future__ import annotations

import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from relay_gym.agents.recipe import Recipe
from relay_gym.core.errors import UsageError, look_up
from relay_gym.core.registry import Registry

if TYPE_CHECKING:
    from relay_gym.envs.answers import TextForm

Agent = Callable[[Any, Any], int]
"""From an observation and a mask to an action."""

NAMESPACE = "relay_gym"
FIRST_TASK = "GraphBuild"
"""What `train` takes when it is not told."""

_FOR_EVERY_TASK = {
    "random": "relay_gym.agents.baselines:uniform",
    "search": "relay_gym.agents.baselines:Climber",
}


@dataclasses.dataclass(frozen=True)
class Task:
    """A registered Gymnasium environment, and what comes with it."""

    env_id: str
    agents: Mapping[str, Callable[..., Any] | str] = dataclasses.field(default_factory=dict)
    """By name: an agent, or a class or a function that makes one from `env` and `seed`."""
    recipe: Recipe | str = dataclasses.field(default_factory=Recipe)
    """How `train` trains on it."""
    dataset: str | None = None
    """Where the episodes' benchmarks come from, unless a dataset or a benchmark is named."""
    text: TextForm | str | None = None
    """How a language model answers it in one piece. Without one, it names an action a step."""

    @property
    def named_agents(self) -> dict[str, Callable[..., Any] | str]:
        return {**_FOR_EVERY_TASK, **self.agents}

    @property
    def entry_point(self) -> Any:
        """The environment's class, or the function that makes it."""
        entry = gymnasium.spec(self.env_id).entry_point
        return load_env_creator(entry) if isinstance(entry, str) else entry

    def get_recipe(self) -> Recipe:
        return pkgutil.resolve_name(self.recipe) if isinstance(self.recipe, str) else self.recipe

    def get_text(self) -> TextForm | None:
        return pkgutil.resolve_name(self.text) if isinstance(self.text, str) else self.text

    def has_option(self, name: str) -> bool:
        return name in inspect.signature(self.entry_point).parameters


TASKS = Registry[Task](__name__, "task")


def get_task(name: str) -> Task:
    """The task of any registered environment. A name without a version means the newest.

    Ours need no "relay_gym/", and also go by the last word of their name, such as "build".
    """
    ids: dict[str, str] = {}
    for spec in sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0):
        names = [spec.id, spec.id.removesuffix(f"-v{spec.version}")]
        if spec.namespace == NAMESPACE:
            names += [each.removeprefix(f"{NAMESPACE}/") for each in names]
            names += [re.sub(r".*(?=[A-Z])", "", spec.name).lower()]
        if name in names or not str(spec.entry_point).startswith("gymnasium."):
            ids |= dict.fromkeys(names if name in names else [spec.id], spec.id)
    env_id = look_up("environment", name, ids)
    return TASKS.get(env_id) or Task(env_id)


def task_of(env: gymnasium.Env[Any, Any]) -> Task:
    inner = env.unwrapped
    env_id = inner.spec.id if inner.spec else getattr(inner, "env_id", type(inner).__name__)
    return TASKS.get(env_id) or Task(env_id)


def register_task(
    env: str,
    agents: Mapping[str, Callable[..., Any]] | None = None,
    recipe: Recipe | None = None,
    dataset: str | None = None,
    text: TextForm | None = None,
) -> None:
    """Add named agents to a registered environment, and set its recipe, dataset and text form."""
    task = get_task(env)
    for name, agent in (agents or {}).items():
        if not callable(agent):
            raise UsageError(f"the agent {name!r} must be a function or a class, not {agent!r}")
    if not isinstance(recipe, Recipe | None):
        raise UsageError(f"a recipe must be a relay_gym.agents.recipe.Recipe, not {recipe!r}")
    parts = recipe or task.recipe, dataset or task.dataset, text or task.text
    TASKS.register(task.env_id, Task(task.env_id, {**task.agents, **(agents or {})}, *parts))


def _declare(
    name: str, env: str, recipe: str, dataset: str | None = None, text: str = "", **agents: str
) -> None:
    env_id, ours = f"{NAMESPACE}/{name}", "relay_gym.agents.{}".format
    # The environments check the order of calls themselves. With no wrapper in between,
    # `gymnasium.make(...).fork()`, `.state` and `.action_masks()` work directly.
    gymnasium.register(
        env_id, f"relay_gym.envs.{env}", order_enforce=False, disable_env_checker=True
    )
    named = {agent: ours(where) for agent, where in agents.items()}
    form = f"relay_gym.envs.{text}" if text else None
    TASKS.declare(env_id, Task(env_id, named, ours(recipe), dataset, form))


_declare(
    "GraphBuild-v0",
    env="build:GraphBuildEnv",
    recipe="build:RECIPE",
    heuristic="baselines:new_operators",
)
_declare(
    "GraphBuild-v1",
    env="build:GoalBuildEnv",
    text="build.replies:TEXT",
    recipe="goals.learning:RECIPE",
    heuristic="goals.baselines:Heuristic",
    search="goals.baselines:BestFirst",
    pretrained="goals.pretrained:agent",
    policy="goals.pretrained:policy",
)
_declare(
    "Rewrite-v0",
    env="rewrite:RewriteEnv",
    text="rewrite.replies:TEXT",
    recipe="rewriting.learning:RECIPE",
    heuristic="rewriting.players:heuristic",
    search="rewriting.players:search",
    pretrained="rewriting.pretrained:agent",
)
_declare(
    "Optimize-v0",
    env="optimize:OptimizeEnv",
    text="optimize.replies:TEXT",
    recipe="tuning.schedule_network:RECIPE",
    dataset="benchmark://kernels-v0",
    heuristic="baselines:advised",
    search="baselines:advised_climber",
)
_declare(
    "Optimize-v1",
    env="optimize:TiledOptimizeEnv",
    text="optimize.replies:TEXT",
    recipe="tuning.tile_network:RECIPE",
    dataset="benchmark://kernels-v1",
    heuristic="tuning.players:heuristic",
    search="tuning.players:search",
    pretrained="tuning.model:pretrained",
)
_declare(
    "Optimize-v2",
    env="optimize:ProgramOptimizeEnv",
    text="optimize.replies:TEXT",
    recipe="tuning.tile_network:PROGRAM_RECIPE",
    dataset="benchmark://programs-v0",
    heuristic="tuning.players:Follower",
    search="tuning.players:Search",
    pretrained="tuning.model:for_programs",
)
_declare(
    "Layout-v0",
    env="layout:LayoutEnv",
    recipe="cost_model.recipe:RANK_RECIPE",
    dataset="tpugraphs://layout-cpu-shipped",
)
_declare(
    "Layout-v1",
    env="layout_search:LayoutSearchEnv",
    recipe="cost_model.recipe:SEARCH_RECIPE",
    dataset="tpugraphs://layout-cpu-families",
    heuristic="layouts.baselines:heuristic",
    search="layouts.baselines:search",
    pretrained="cost_model.pretrained:agent",
)
