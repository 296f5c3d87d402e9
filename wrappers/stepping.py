"""Wrappers around each step: undo, a subset of the actions, and validation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np

from relay_gym.core.errors import UsageError, look_up, whole_number
from relay_gym.envs.base import Info, Mask
from relay_gym.wrappers.base import Step, Wrapper
from relay_gym.wrappers.cursors import ArgumentError
from relay_gym.wrappers.forking import Env, fork, hand_over


class ForkOnStep(Wrapper):
    """Forks before each step, so that `undo` can take steps back as far as the last reset.

    `undo` replaces the layers below with other objects, so keep no reference to them.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._history: list[Env] = []  # Never stepped or closed, since forks share them.

    def _after_reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        self._history = []
        return observation, info

    def step(self, action: Any) -> Step:
        before = fork(self.env)
        result = self.env.step(action)
        self._history.append(before)
        return result

    def undo(self) -> bool:
        """Go back one step. Returns whether there was one."""
        if not self._history:
            return False
        undone, self.env = self.env, fork(self._history[-1])
        self._history.pop()
        hand_over(undone, self.env)
        undone.close()
        return True

    def fork_attributes(self) -> dict[str, Any]:
        return {"_history": self._history.copy()}

    def close(self) -> None:
        self._history = []
        super().close()


class ActionSubset(Wrapper):
    """Offers only `actions`, numbered from 0 in the order given.

    They are numbers, or names where the environment has `action_names`. When its mask allows none
    of them, the episode is truncated with `info["no_action_left"]`.
    """

    def __init__(self, env: Env, actions: Iterable[int | str]) -> None:
        space = env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise UsageError(f"ActionSubset needs a Discrete action space, not {space}")
        if isinstance(actions, str):
            raise ArgumentError(f"expected a list of actions, not {actions!r}")
        names = env.get_wrapper_attr("action_names") if env.has_wrapper_attr("action_names") else ()
        first, last = int(space.start), int(space.start + space.n - 1)
        numbers = {name: first + index for index, name in enumerate(names)}
        self.actions = tuple(
            look_up("action", action, numbers)
            if isinstance(action, str) and numbers
            else whole_number("an action", action, first, last)
            for action in actions
        )
        if not self.actions or len(set(self.actions)) < len(self.actions):
            raise UsageError(f"give at least one action, and each once, not {list(self.actions)}")
        super().__init__(env, actions=self.actions)
        self.action_space = gymnasium.spaces.Discrete(len(self.actions))
        self._positions = np.array(self.actions) - first
        self._masked = env.has_wrapper_attr("action_masks")
        self.action_names = tuple(names[index] for index in self._positions) if names else ()

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(self.action(action))
        if not (terminated or truncated or self._allowed().any()):
            truncated, info = True, {**info, "no_action_left": True}
        return observation, reward, terminated, truncated, info

    def action(self, action: Any) -> int:
        """The wrapped environment's number for one of ours."""
        number = action.item() if isinstance(action, np.ndarray) and action.size == 1 else action
        return self.actions[whole_number("an action", number, 0, len(self.actions) - 1)]

    def reverse_action(self, action: int) -> int:
        """Our number for one of the wrapped environment's."""
        if action not in self.actions:
            raise UsageError(f"action {action} is not in the subset")
        return self.actions.index(action)

    def action_masks(self) -> Mask:
        """The allowed actions. At a dead end that is the first, which ends the episode."""
        mask = self._allowed()
        mask[0] |= not mask.any()
        return mask

    def action_meanings(self) -> dict[int, Any]:
        """What each allowed action stands for, by our numbers."""
        meanings = self.env.get_wrapper_attr("action_meanings")()
        return {ours: meanings[it] for ours, it in enumerate(self.actions) if it in meanings}

    def fork_attributes(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("actions", "action_names", "_positions")}

    def _allowed(self) -> Mask:
        if not self._masked:
            return np.ones(len(self.actions), dtype=bool)
        mask: Mask = np.asarray(self.env.get_wrapper_attr("action_masks")(), bool)[self._positions]
        return mask


class ValidateBenchmarkAfterEveryStep(Wrapper):
    """Checks the program after each step, the last included.

    `validate(env)` returns what is wrong, or None; by default it is the environment's own
    `validate()`. A failure ends the episode with `reward_penalty` and `info["error_details"]`.
    """

    def __init__(
        self,
        env: Env,
        reward_penalty: float = -1e3,
        validate: Callable[[Env], object] | None = None,
    ) -> None:
        if validate is None and not env.has_wrapper_attr("validate"):
            raise UsageError(f"{env.unwrapped} has no validate(): pass validate=function")
        super().__init__(env, reward_penalty=reward_penalty, validate=validate)
        self.reward_penalty = reward_penalty
        self._validate = validate

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._validate is None:
            problem = self.env.get_wrapper_attr("validate")()
        else:
            problem = self._validate(self.env)
        if problem:
            reward, terminated = self.reward_penalty, True
            info = {**info, "error_details": str(problem)}
        return observation, reward, terminated, truncated, info
