"""What our wrappers share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self, SupportsFloat

import gymnasium
from gymnasium.utils import RecordConstructorArgs

from relay_gym.core.errors import UsageError
from relay_gym.envs.base import Info, MaskedEnv
from relay_gym.envs.state import EnvState
from relay_gym.wrappers.forking import Env, fork, layers

Step = tuple[Any, SupportsFloat, bool, bool, Info]

_FORWARDED = frozenset(
    {"action_masks", "action_meanings", "benchmark", "episode_reward", "observe", "state"}
)


class ReplayOptions(dict[str, Any]):
    """The reset options of `apply`, which the benchmark wrappers let through unchanged."""


class Wrapper(gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """A Gymnasium wrapper that keeps the interface of our environments.

    It has `fork`, `multistep`, `apply` and `reset(benchmark=...)`, and finds `action_masks`,
    `action_meanings`, `benchmark`, `episode_reward`, `observe` and `state` in the layers below.
    """

    def __init__(self, env: Env, **arguments: Any) -> None:
        """`arguments` are the constructor's keywords, from which `spec` makes it again."""
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        gymnasium.Wrapper.__init__(self, env)

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        benchmark: object = None,
        **more: Any,
    ) -> tuple[Any, Info]:
        if benchmark is not None:
            options = {**(options or {}), "benchmark": benchmark}
        return self._after_reset(*self.env.reset(seed=seed, options=options, **more))

    def _after_reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        return observation, info

    def fork(self) -> Self:
        """The same as `relay_gym.fork(self)`."""
        return fork(self)

    def fork_attributes(self) -> dict[str, Any]:
        """A new fork's values for the attributes that must not be deep-copied."""
        return {}

    def multistep(self, actions: Iterable[Any]) -> Step:
        """Take actions until they or the episode end. Rewards are summed and infos merged."""
        return self._play(actions) or self.env.get_wrapper_attr("multistep")(())

    def apply(self, state: EnvState) -> Step:
        """Replay `state` from a reset, through every layer. It uses up no benchmark."""
        *wrappers, innermost = layers(self)
        if not isinstance(innermost, MaskedEnv):
            raise UsageError(f"{type(innermost).__name__} cannot replay a state")
        state.check_fits(innermost.env_id, innermost.settings)
        actions: Iterable[int] = state.actions
        for layer in reversed(wrappers):
            if hasattr(layer, "reverse_action"):
                actions = [layer.reverse_action(action) for action in actions]
            elif isinstance(layer, gymnasium.ActionWrapper):
                raise UsageError(f"cannot replay through {layer.class_name()}: no reverse_action")
        current = innermost.benchmark
        benchmark = current if str(current) == state.benchmark else state.benchmark or None
        options = ReplayOptions(benchmark=benchmark, episode_seed=state.seed, memory=state.memory)
        observation, info = self.reset(options=options)
        return self._play(actions) or (observation, 0.0, False, False, info)

    def _play(self, actions: Iterable[Any]) -> Step | None:
        result, total, infos = None, 0.0, {}
        for action in actions:
            observation, reward, terminated, truncated, info = self.step(action)
            total += float(reward)
            infos.update(info)
            result = observation, total, terminated, truncated, infos
            if terminated or truncated:
                break
        return result

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return self.env.get_wrapper_attr(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if name in _FORWARDED:
            return self.env.set_wrapper_attr(name, value, force=force)
        return super().set_wrapper_attr(name, value, force=force)
