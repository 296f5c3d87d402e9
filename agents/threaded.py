"""A vector environment that steps its members on threads, so that their TVM jobs overlap."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from relay_gym.compilers.runtime.pool import current_pool

T = TypeVar("T")


class Threads:
    """As many threads as the pool has workers."""

    def __init__(self) -> None:
        self._executor = concurrent.futures.ThreadPoolExecutor(current_pool().size)

    def map(self, function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
        return list(self._executor.map(function, *columns))

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


class ThreadedVecEnv(DummyVecEnv):
    """All members share one pool, where `SubprocVecEnv` would import TVM once for each."""

    def __init__(self, makers: list[Callable[[], gymnasium.Env[Any, Any]]]) -> None:
        super().__init__(makers)
        self._threads = Threads()

    def step_wait(self) -> VecEnvStepReturn:
        infos = self._threads.map(self._step, range(self.num_envs))
        return self._obs_from_buf(), np.copy(self.buf_rews), np.copy(self.buf_dones), infos

    def close(self) -> None:
        self._threads.close()
        super().close()

    def _step(self, index: int) -> dict[str, Any]:
        env = self.envs[index]
        observation, reward, terminated, truncated, info = env.step(int(self.actions[index]))
        self.buf_rews[index], self.buf_dones[index] = reward, terminated or truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = observation
            observation, self.reset_infos[index] = env.reset()
        self._save_obs(index, observation)
        return info
