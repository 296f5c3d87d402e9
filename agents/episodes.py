"""The episodes of a split, and an agent that plays one of them. All commands share it."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from relay_gym.agents.learning.rollouts import Rollout
from relay_gym.agents.loading import (
    Source,
    blaming,
    call_with,
    find_agent,
    make_agent,
    takes_context,
)
from relay_gym.agents.tasks import Task, get_task, task_of
from relay_gym.benchmarks import SPLITS, Benchmark, get_dataset
from relay_gym.core.errors import UsageError, unknown, whole_number
from relay_gym.envs.base import Mask
from relay_gym.wrappers.forking import Env

_SEEDS_APART = 1 << 40  # Training's seeds are all below 2**31.
_AGENT_FILES = ("*.npz", "*.gz")


class Start(NamedTuple):
    """The arguments of `reset` for one episode."""

    seed: int
    benchmark: Benchmark | None

    def rollout(self, env: Env) -> Rollout:
        options = {"benchmark": self.benchmark} if self.benchmark else {}
        with blaming("the environment"):
            return Rollout.start(env, self.seed, **options)


def make_env(task: Task, split: str | None, options: Mapping[str, Any] | None = None) -> Env:
    """The task's environment, set to `split` if it has that option."""
    options = dict(options or {})
    if split is not None and split not in SPLITS:
        raise unknown("split", split, SPLITS)
    if split and task.has_option("split") and options.setdefault("split", split) != split:
        raise UsageError(f"the split is {split!r}: choose it with --split, not as an option")
    with blaming(f"making {task.env_id}"):
        env = gymnasium.make(task.env_id, **options)
    actions = env.action_space
    if not isinstance(actions, gymnasium.spaces.Discrete) or actions.start:
        env.close()
        raise UsageError(f"{task.env_id} has the actions {actions}, and not Discrete(n) from 0")
    return env


def dataset_for(task: Task, options: Mapping[str, Any] | None, named: str | None) -> str | None:
    """Where the benchmarks come from, unless the options name one."""
    return named or (None if "benchmark" in (options or {}) else task.dataset)


def held_out(
    split: str, episodes: int, seed: int = 0, benchmarks: str | None = None
) -> list[Start]:
    """The episodes of a split. No two splits share a seed or a dataset's benchmark."""
    count = whole_number("episodes", episodes, 1, 1_000_000)
    block = len(SPLITS) * whole_number("the seed", seed, 0) + SPLITS.index(split)
    first = _SEEDS_APART * (1 + block)
    found: list[Benchmark | None] = [None]
    if benchmarks:
        found = [*itertools.islice(get_dataset(benchmarks).split(split), count)]
        if not found:
            raise UsageError(f"{benchmarks} has no benchmarks in its {split} split")
    return list(map(Start, range(first, first + count), itertools.cycle(found)))


class Setup(NamedTuple):
    """Which episodes are played. A stored result is resumed only under the same one."""

    env_id: str
    options: Mapping[str, Any]
    split: str
    seed: int
    benchmarks: str | None

    @classmethod
    def of(
        cls, env: str, options: Mapping[str, Any] | None, split: str, seed: int, named: str | None
    ) -> Setup:
        task = get_task(env)
        return cls(task.env_id, options or {}, split, seed, dataset_for(task, options, named))

    def make_env(self) -> Env:
        return make_env(get_task(self.env_id), self.split, self.options)

    def starts(self, episodes: int) -> list[Start]:
        return held_out(self.split, episodes, self.seed, self.benchmarks)

    @contextlib.contextmanager
    def opened(self, episodes: int) -> Iterator[tuple[Env, list[Start]]]:
        """The environment stands at the first start, so that an agent can be made from it."""
        with self.make_env() as env:
            starts = self.starts(episodes)
            starts[0].rollout(env)
            yield env, starts


class Player:
    """An agent in one environment, with its errors explained and its hands off the episode."""

    def __init__(self, name: str, source: Source, env: Env, seed: int) -> None:
        self.name, self._env = name, env
        self._path = None if callable(source) else os.fspath(source)
        self._found = find_agent(source, env)
        self._agent = make_agent(self._found, env, seed)
        self.is_built_in = isinstance(task_of(env).named_agents.get(self._path or ""), str)
        """Such an agent is made again for each episode."""

    @property
    def identity(self) -> str:
        """Nothing tells one function from another, so theirs is random and they never resume."""
        return self._path or os.urandom(8).hex()

    @property
    def can_be_copied(self) -> bool:
        """Whether copies of it may share the episodes among them.

        An object of the caller's, or one that takes no seed, may count on seeing them all in order.
        """
        return self._path is not None and takes_context(self._found)

    def digest(self) -> str:
        """A hash of the files that it comes from, if it comes from any."""
        if self._path is None or self.is_built_in:
            return ""
        path = Path(self._path.rpartition(":")[0] or self._path).expanduser()
        files = [path, *sorted(file for kind in _AGENT_FILES for file in path.glob(kind))]
        content = b"".join(file.read_bytes() for file in files if file.is_file())
        return hashlib.sha256(content).hexdigest()[:16] if content else ""

    def begin(self, start: Start) -> None:
        """Its seed depends on the episode alone, and so not on which episodes it has played."""
        seed = int(np.random.SeedSequence(start.seed).generate_state(1)[0]) >> 1
        if self.is_built_in:
            self._agent = make_agent(self._found, self._env, seed)
        if callable(reset := getattr(self._agent, "reset", None)):
            with self._thinking():
                call_with(reset, seed=seed)

    def __call__(self, observation: Any, mask: Mask) -> int:
        with self._thinking():
            action = np.asarray(self._agent(observation, mask))
            if action.size != 1 or action.dtype.kind not in "iu":
                raise UsageError(f"the agent {self.name} must return a whole number, not {action}")
        return int(action.item())

    @contextlib.contextmanager
    def _thinking(self) -> Iterator[None]:
        turns = getattr(self._env.unwrapped, "turns", 0)
        with blaming(f"the agent {self.name}"):
            yield
        if getattr(self._env.unwrapped, "turns", 0) != turns:
            raise UsageError(
                f"the agent {self.name} stepped or reset the environment in which it plays:"
                " try actions on relay_gym.fork(env)"
            )
