"""Vector environments in one call, with masks and a suite split among the workers."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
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

    def monitored(make: Callable[[], Env]) -> Callable[[], Env]:
        return lambda: Monitor(make())

    makers = list(
        map(monitored, _makers(env, n_envs, benchmarks, order, subprocess, env_kwargs, skip_errors))
    )
    if seed is not None:
        seed = whole_number("the seed", seed, 0)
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
    makers = _makers(env, n_envs, benchmarks, order, subprocess, env_kwargs, skip_errors)
    if subprocess:
        vector_kwargs.setdefault("context", _START_METHOD)
        return MaskedVectorEnv(AsyncVectorEnv(makers, **vector_kwargs))
    return MaskedVectorEnv(SyncVectorEnv(makers, **vector_kwargs))


def _makers(
    env: str | Callable[..., Env],
    n_envs: int,
    benchmarks: Iterable[Any] | None,
    order: str,
    subprocess: bool,
    env_kwargs: dict[str, Any] | None,
    skip_errors: bool,
) -> list[Callable[[], Env]]:
    n_envs = whole_number("n_envs", n_envs, 1)
    if order not in _ORDERS:
        raise unknown("order", order, _ORDERS)
    if isinstance(env, str):  # A spec travels to workers in which the id is not registered.
        env = functools.partial(gymnasium.make, gymnasium.registry.get(env, env))
    elif not callable(env):
        raise ArgumentError(f"expected an id or a function that makes an environment, not {env}")
    make = functools.partial(env, **(env_kwargs or {}))
    suite = None if benchmarks is None else listed(benchmarks)
    if subprocess:
        _rehearse(make, None if skip_errors else suite)
    wrappers: Sequence[Callable[[Env], Env] | None] = [None] * n_envs
    if suite is not None and order == "random":
        wrappers = [
            functools.partial(RandomOrderBenchmarks, benchmarks=suite, skip_errors=skip_errors)
        ] * n_envs
    elif suite is not None:
        wrappers = [_share(suite, worker, n_envs, skip_errors) for worker in range(n_envs)]
    return [functools.partial(_make, make, wrap, Registrations()) for wrap in wrappers]


def _rehearse(make: Callable[[], Env], suite: Suite | None) -> None:
    """Raise the usual mistakes here: from a worker, one arrives as a broken pipe."""
    with make() as env:
        if isinstance(env.unwrapped, MaskedEnv) and isinstance(suite, tuple):
            for benchmark in suite:
                get_benchmark(benchmark)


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


def _make(
    make: Callable[[], Env], wrap: Callable[[Env], Env] | None, registrations: Registrations
) -> Env:
    """`registrations` are here to be unpickled in the worker."""
    return wrap(make()) if wrap else make()
