"""Find an agent by its name or its file. Only those that need PyTorch load it."""

from __future__ import annotations

import importlib.util
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from relay_gym.agents.baselines import Agent
from relay_gym.core.errors import UsageError, unknown, whole_number
from relay_gym.core.storage import PathLike
from relay_gym.wrappers.forking import Env

__all__ = ["Agent", "describe", "load_agent", "named_agents"]

ANY = "*"
FACTORIES = {
    (ANY, "random"): "baselines:uniform",
    (ANY, "search"): "baselines:Climber",
    ("relay_gym/GraphBuild-v0", "heuristic"): "baselines:new_operators",
    ("relay_gym/GraphBuild-v1", "heuristic"): "goals.baselines:Heuristic",
    ("relay_gym/GraphBuild-v1", "search"): "goals.baselines:BestFirst",
    ("relay_gym/GraphBuild-v1", "pretrained"): "goals.pretrained:agent",
    ("relay_gym/Optimize-v0", "heuristic"): "baselines:advised",
    ("relay_gym/Optimize-v0", "search"): "baselines:advised_climber",
    ("relay_gym/Optimize-v1", "heuristic"): "tiles.players:heuristic",
    ("relay_gym/Optimize-v1", "search"): "tiles.players:search",
    ("relay_gym/Optimize-v1", "pretrained"): "tiles.model:pretrained",
    ("relay_gym/Layout-v1", "heuristic"): "layout_rules:heuristic",
    ("relay_gym/Layout-v1", "search"): "layout_rules:search",
    ("relay_gym/Layout-v1", "pretrained"): "cost_model.pretrained:agent",
}
"""For an environment and a name: a function in `relay_gym.agents`, from (env, seed) to an agent."""

NAMES = ("random", "heuristic", "search", "pretrained")


def load_agent(name: PathLike, env: Env, seed: int = 0) -> Agent:
    """A function from an observation and a mask of `env` to an action.

    `name` is one of `NAMES`, a run's folder, a `.zip` of stable-baselines3, or `FILE.py:NAME`.
    The last two run the code that they hold. `search` forks `env`, so it plays in no other.
    """
    name, seed = os.fspath(name), whole_number("the seed", seed, 0)
    offered = named_agents(env)
    path, (file, _, attribute) = Path(name).expanduser(), name.rpartition(":")
    if name in offered:
        return _make(offered[name], env, seed)
    if name in NAMES:
        raise UsageError(f"{_id(env)} has no {name!r} agent. It has: {', '.join(offered)}")
    if file.endswith(".py"):
        return _from_file(Path(file).expanduser(), attribute)
    if (path / "model.json").is_file() and _id(env) == "relay_gym/Optimize-v1":
        return _make("tiles.model:pretrained", env, seed, path)
    if path.is_dir():
        return _make("trained:from_run", path, env, seed)
    if path.suffix == ".zip":
        return _make("trained:from_zip", path, env)
    if path.suffix == ".py":
        raise UsageError(f"name the agent in the file: {name}:NAME")
    raise unknown("agent", name, [*offered, "a run's folder", "FILE.zip", "FILE.py:NAME"])


def named_agents(env: Env) -> dict[str, str]:
    """Those of `NAMES` that the environment has, each with its factory."""
    keys = ANY, _id(env)
    return {each: at for key in keys for (k, each), at in FACTORIES.items() if k == key}


def describe(error: BaseException) -> str:
    """One line on an error in the user's code, with the last place outside any library."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [f for f in frames if not f.filename.startswith(("<", sys.prefix, sys.base_prefix))]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def _id(env: Env) -> str:
    return getattr(env.unwrapped, "env_id", type(env.unwrapped).__name__)


def _make(factory: str, *arguments: Any) -> Agent:
    agent: Agent = pkgutil.resolve_name(f"relay_gym.agents.{factory}")(*arguments)
    return agent


def _from_file(path: Path, name: str) -> Agent:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(f"relay_gym_agent_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # As a script can, it may import its neighbours.
    try:
        spec.loader.exec_module(module)
        found: Any = getattr(module, name, None)
        agent: Agent | None = found() if isinstance(found, type) else found
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} failed: {describe(error)}") from error
    if not callable(agent):
        names = [each for each, value in vars(module).items() if callable(value)]
        raise unknown(f"function or class of {path}", name, names)
    return agent
