"""The loop that plays episodes, for training and for scoring. It needs no PyTorch."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.envs.base import Info, Mask, MaskedEnv
from relay_gym.wrappers.forking import fork

T = TypeVar("T")
U = TypeVar("U")


class Move(NamedTuple):
    """What was seen and done at one step, and what a network thought of it then."""

    observation: Any
    mask: Mask
    action: int
    log_chance: float = 0.0
    value: float = 0.0


@dataclasses.dataclass
class Rollout:
    """An episode of any Gymnasium environment, which has taken `moves` and sees `observation`."""

    env: Any
    observation: Any
    info: Info = dataclasses.field(default_factory=dict)
    """All infos so far, merged."""
    moves: list[Move] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    terminated: bool = False
    truncated: bool = False

    @classmethod
    def start(cls, env: Any, seed: int | None = None, **options: Any) -> Rollout:
        observation, info = env.reset(seed=seed, options=options or None)
        return cls(env, _kept(env, observation), dict(info))

    @property
    def is_over(self) -> bool:
        return self.terminated or self.truncated

    @property
    def total(self) -> float:
        """The return so far."""
        return sum(self.rewards, 0.0)

    def mask(self) -> Mask:
        """The allowed actions: all of them, in an environment without `action_masks`."""
        if not self.env.has_wrapper_attr("action_masks"):
            return np.ones(self.env.action_space.n, bool)
        return np.array(self.env.get_wrapper_attr("action_masks")(), bool)

    def take(self, move: Move) -> None:
        observation, reward, terminated, truncated, info = self.env.step(move.action)
        self.observation, self.info = _kept(self.env, observation), self.info | info
        self.terminated, self.truncated = bool(terminated), bool(truncated)
        self.moves.append(move)
        self.rewards.append(float(reward))

    def fork(self) -> Rollout:
        return dataclasses.replace(
            self, env=fork(self.env), moves=[*self.moves], rewards=[*self.rewards]
        )


Chooser = Callable[[Sequence[Rollout]], Sequence[Move]]
"""A move for each of some rollouts."""


def one_by_one(agent: Callable[[Any, Mask], int]) -> Chooser:
    def move(rollout: Rollout) -> Move:
        return Move(rollout.observation, mask := rollout.mask(), agent(rollout.observation, mask))

    return lambda rollouts: [*map(move, rollouts)]


def advance(choose: Chooser, rollouts: Sequence[Rollout]) -> None:
    """One step of each rollout. Their calls of TVM overlap."""
    side_by_side(lambda turn: turn[0].take(turn[1]), zip(rollouts, choose(rollouts), strict=True))


def play(choose: Chooser, rollouts: Sequence[Rollout]) -> None:
    """Play each rollout to its end."""
    while live := [rollout for rollout in rollouts if not rollout.is_over]:
        advance(choose, live)


def side_by_side(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """`map`, on as many threads as the pool has workers."""
    items = list(items)
    if (count := min(len(items), current_pool().size)) <= 1:
        return [*map(function, items)]
    threads = ThreadPoolExecutor(count)
    try:
        return [*threads.map(function, items)]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _kept(env: Any, observation: Any) -> Any:
    """An environment that is not ours may write its next observation into the same array."""
    return observation if isinstance(env.unwrapped, MaskedEnv) else copy.deepcopy(observation)
