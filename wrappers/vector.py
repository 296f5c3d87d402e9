"""Vector environments in one call, with masks and a suite split among the workers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from relay_gym.benchmarks import get_benchmark
from relay_gym.core.errors import UsageError, unknown, whole_number
from relay_gym.core.registry import Registrations
from relay_gym.envs.base import Mask, MaskedEnv
from relay_gym.wrappers.benchmark_order import (
    CycleOverBenchmarks,
    IterateOverBenchmarks,
    RandomOrderBenchmarks,
)
from relay_gym.wrappers.cursors import ArgumentError, Suite, listed, size_of
from relay_gym.wrappers.forking import Env

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

_ORDERS = ("split", "random")

# A plain fork would copy the parent's threads and its pipes to the compile workers.
_START_METHOD = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"


class MaskedVectorEnv(VectorWrapper):
    """A Gymnasium vector environment that has `action_masks`."""

    def action_masks(self) -> Mask:
        """The allowed actions, one row an environment."""
        return np.stack(self.call("action_masks"))

    def call(self, name: str, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or read an attribute."""
        return self.env.call(name, *arguments, **keywords)  # type: ignore[attr-defined,no-any-return]


def make_vec_env(
    env: str | Callable[..., Env],
    n_envs: int = 1,
    benchmarks: Iterable[Any] | None = None,
    *,
    order: str = "split",
    subprocess: bool = False,
    seed: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    skip_errors: bool = False,
) -> VecEnv:
    """A stable-baselines3 vector environment, ready for `MaskablePPO` and `evaluate_policy`.

    `env` is an id or a function that makes one environment, from `env_kwargs`. With the `order`
    "split", each benchmark belongs to one worker, which cycles over its share: evaluating N
    episodes on N benchmarks plays each once. With "random", each worker draws from them all.
    `subprocess` gives each worker a process. `skip_errors` goes to the benchmark wrappers.
    """
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    make, suite = _maker(env, env_kwargs), None if benchmarks is None else listed(benchmarks)
    if seed is not None:
        seed = whole_number("the seed", seed, 0)
    if subprocess:
        _rehearse(lambda: _of_arrays(make()), None if skip_errors else suite)
    makers: list[Callable[[], Env]] = [
        functools.partial(_wrapped, each, lambda env: Monitor(_of_arrays(env)))
        for each in _makers(make, n_envs, suite, order, skip_errors)
    ]
    envs = SubprocVecEnv(makers, _START_METHOD) if subprocess else DummyVecEnv(makers)
    if seed is not None:
        envs.seed(seed)
    return envs


def make_vector_env(
    env: str | Callable[..., Env],
    n_envs: int = 1,
    benchmarks: Iterable[Any] | None = None,
    *,
    order: str = "split",
    subprocess: bool = False,
    env_kwargs: dict[str, Any] | None = None,
    skip_errors: bool = False,
    **vector_kwargs: Any,
) -> MaskedVectorEnv:
    """Like `make_vec_env`, with Gymnasium's interface. It is seeded by `reset(seed=...)`.

    `vector_kwargs`, such as `autoreset_mode`, go to Gymnasium's class.
    """
    make, suite = _maker(env, env_kwargs), None if benchmarks is None else listed(benchmarks)
    makers = _makers(make, n_envs, suite, order, skip_errors)
    if not subprocess:
        return MaskedVectorEnv(SyncVectorEnv(makers, **vector_kwargs))
    space = _rehearse(make, None if skip_errors else suite)
    defaults: dict[str, Any] = {"context": _START_METHOD, "shared_memory": _has_fixed_shape(space)}
    return MaskedVectorEnv(AsyncVectorEnv(makers, **defaults | vector_kwargs))


def _maker(env: str | Callable[..., Env], env_kwargs: dict[str, Any] | None) -> Callable[[], Env]:
    if isinstance(env, str):  # A spec travels to workers in which the id is not registered.
        env = functools.partial(gymnasium.make, gymnasium.registry.get(env, env))
    elif not callable(env):
        raise ArgumentError(f"expected an id or a function that makes an environment, not {env}")
    return functools.partial(env, **(env_kwargs or {}))


def _makers(
    make: Callable[[], Env], n_envs: int, suite: Suite | None, order: str, skip_errors: bool
) -> list[Callable[[], Env]]:
    def wrapper(worker: int) -> Callable[[Env], Env]:
        if suite is None:
            return lambda env: env
        if order == "random":
            return lambda env: RandomOrderBenchmarks(env, suite, skip_errors=skip_errors)
        return _share(suite, worker, n_envs, skip_errors)

    if order not in _ORDERS:
        raise unknown("order", order, _ORDERS)
    workers = range(whole_number("n_envs", n_envs, 1))
    return [functools.partial(_wrapped, make, wrapper(n), Registrations()) for n in workers]


def _rehearse(make: Callable[[], Env], suite: Suite | None) -> spaces.Space[Any]:
    """Raise the usual mistakes here: from a worker, one arrives as a broken pipe."""
    with contextlib.closing(make()) as env:
        if isinstance(env.unwrapped, MaskedEnv) and isinstance(suite, tuple):
            for benchmark in suite:
                get_benchmark(benchmark)
        return env.observation_space


def _of_arrays(env: Env) -> Env:
    if not _has_fixed_shape(env.observation_space):
        raise UsageError(
            f"stable-baselines3 takes only arrays of a fixed shape as observations, not the text of"
            f" TextInterface or the graph of GraphObservation: for {env}, use make_vector_env"
        )
    return env


def _has_fixed_shape(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return all(map(_has_fixed_shape, parts))
    return space.shape is not None


def _share(suite: Suite, worker: int, n_envs: int, skip_errors: bool) -> Callable[[Env], Env]:
    size = size_of(suite)
    if size is None:
        return lambda env: IterateOverBenchmarks(
            env, map(suite.__getitem__, itertools.count(worker, n_envs)), skip_errors=skip_errors
        )
    if size < n_envs:
        raise UsageError(
            f"{size} benchmarks cannot be split among {n_envs} environments:"
            ' use fewer, or order="random"'
        )
    # The last workers get the longer shares, as `evaluate_policy` asks them for more episodes.
    share = [suite[index] for index in range((worker + size) % n_envs, size, n_envs)]
    return functools.partial(CycleOverBenchmarks, benchmarks=share, skip_errors=skip_errors)


def _wrapped(
    make: Callable[[], Env], wrap: Callable[[Env], Env], registrations: Registrations | None = None
) -> Env:
    """`registrations` are here to be unpickled in the worker."""
    return wrap(make())
