"""Find an agent by its name or its file. Only those that need PyTorch load it."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium

from relay_gym.agents.tasks import TASKS, Agent, task_of
from relay_gym.core.errors import Error, UsageError, unknown, whole_number
from relay_gym.core.storage import PathLike

Source = PathLike | Callable[..., Any]
"""A name, a path, an agent, or a class or a function that makes one."""

_RUN_SETTINGS = "settings.json"
_TRAINED = "relay_gym.agents.trained"


def load_agent(name: Source, env: gymnasium.Env[Any, Any], seed: int = 0) -> Agent:
    """A function from an observation and a mask of `env` to an action.

    `name` is an agent of the task, a folder from `train`, a `.zip` of stable-baselines3, or
    `FILE.py:NAME`. The last two run the code that they hold. An agent that forks `env`, as `search`
    does, plays in no other.
    """
    return make_agent(find_agent(name, env), env, whole_number("the seed", seed, 0))


def name_of(agent: Source) -> str:
    return getattr(agent, "__name__", str(agent))


def find_agent(name: Source, env: gymnasium.Env[Any, Any]) -> Callable[..., Any]:
    """The agent, or what makes it."""
    if callable(name):
        return name
    name, task = os.fspath(name), task_of(env)
    offered = {each: _resolver(found) for each, found in task.named_agents.items()}
    path, (file, _, attribute) = Path(name).expanduser(), name.rpartition(":")
    if name in offered:
        return offered[name]()
    if file.endswith(".py"):
        return _from_file(Path(file).expanduser(), attribute)
    if path.is_dir():
        is_run = (path / _RUN_SETTINGS).exists() or "pretrained" not in offered
        maker = _resolver(f"{_TRAINED}:from_run")() if is_run else offered["pretrained"]()
        return lambda env, seed: maker(env, seed, folder=path)
    if path.suffix == ".zip":
        return lambda env: _resolver(f"{_TRAINED}:from_zip")()(env, path)
    if path.suffix == ".py":
        raise UsageError(f"name the agent in the file: {name}:NAME")
    if any(name in each.agents for each in TASKS.values()):
        raise UsageError(f"{task.env_id} has no {name!r} agent. It has: {', '.join(offered)}")
    raise unknown("agent", name, [*offered, "a run's folder", "FILE.zip", "FILE.py:NAME"])


def make_agent(found: Callable[..., Any], env: gymnasium.Env[Any, Any], seed: int) -> Agent:
    """A class is instantiated, and a function that names `env` or `seed` is called."""
    if not (isinstance(found, type) or takes_context(found)):
        return found
    with blaming(f"making the agent {getattr(found, '__name__', found)}"):
        agent: Agent = call_with(found, env=env, seed=seed)
    if not callable(agent):
        raise UsageError(f"{agent!r} is no agent: it needs __call__(self, observation, mask)")
    return agent


def takes_context(found: Callable[..., Any]) -> bool:
    """Whether it makes an agent from the environment, the seed or both."""
    if not (isinstance(found, type) or inspect.isfunction(found)):
        return False
    parameters = inspect.signature(found).parameters
    needed = {
        name
        for name, each in parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    return needed <= {"env", "seed"} and bool(parameters.keys() & {"env", "seed"})


def call_with(function: Callable[..., Any], **offered: Any) -> Any:
    """Call it with those of the keywords that its signature names."""
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in names})


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an error in the user's code into one line, with the last place outside any library."""
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        libraries = "<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise UsageError(f"{what} failed: {type(error).__name__}: {error}{place}") from error


def _resolver(found: Callable[..., Any] | str) -> Callable[[], Callable[..., Any]]:
    return lambda: pkgutil.resolve_name(found) if isinstance(found, str) else found


def _from_file(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(f"relay_gym_agent_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # As a script can, it may import its neighbours.
    with blaming(str(path)):
        spec.loader.exec_module(module)
    found: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(found):
        names = [each for each, value in vars(module).items() if callable(value)]
        raise unknown(f"function or class of {path}", name, names)
    return found
