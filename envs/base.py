"""What the environments share: benchmarks, masks, forking, state and named observations."""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
from numpy.typing import NDArray

from relay_gym.benchmarks import Benchmark, get_benchmark
from relay_gym.compilers.runtime.calls import calls_left
from relay_gym.core.errors import UsageError, look_up, unknown
from relay_gym.envs.scene import Option, Scene, distinct
from relay_gym.envs.state import EnvState
from relay_gym.graph.ir import Array

Observation = dict[str, Array]
Info = dict[str, Any]
Mask = NDArray[np.bool_]
Step = tuple[Observation, float, bool, bool, Info]

MASKED_ACTION_PENALTY = -0.1
"""The reward for an action that the mask rules out. Such an action changes nothing else."""

MAX_MASKED_ACTIONS = 100
"""An episode is truncated at this many masked-out actions, so that every episode ends."""

_RESET_OPTIONS = ("benchmark", "episode_seed", "memory")


class ResetNeeded(UsageError, gymnasium.error.ResetNeeded):
    """An environment was used before its first `reset`."""


@dataclasses.dataclass(frozen=True)
class Version:
    """All that sets one version of a task apart. Each task adds the fields that it needs."""

    env_id: str
    defaults: Mapping[str, Any]
    """Every option of the environment, with its default."""

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The given options over the defaults, or an error that lists the valid ones."""
        for name in given.keys() - self.defaults.keys():
            raise unknown("option", name, ["benchmark", *self.defaults, "render_mode"])
        return {**self.defaults, **given}

    def signature(self) -> inspect.Signature:
        """The constructor as `help` shows it."""
        parameter = inspect.Parameter
        first, *keywords = {"benchmark": None, **self.defaults, "render_mode": None}.items()
        return inspect.Signature(
            [
                parameter(first[0], parameter.POSITIONAL_OR_KEYWORD, default=first[1]),
                *(parameter(name, parameter.KEYWORD_ONLY, default=x) for name, x in keywords),
                parameter("options", parameter.VAR_KEYWORD),
            ]
        )


class MaskedEnv(gymnasium.Env[Observation, int], abc.ABC):
    """An environment whose episode is a list of masked choices about one benchmark.

    An episode is a function of the settings, the benchmark, the episode's seed, the memory and
    the actions, which is what `state` records. A subclass writes the four abstract methods. It
    keeps its episode in values that it replaces, or copies what it mutates in `_unshare`.
    """

    version: ClassVar[Version]
    """A task has one class with all its logic. A version's public name only sets this row."""
    env_id: ClassVar[str]
    __signature__: ClassVar[inspect.Signature | None]
    views: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}
    """The named observations of `observe`, each a function of the environment."""
    reward_tolerance = 0.0
    """By what share a replayed return may differ, where the reward measures time."""
    reward_margin = 0.0
    """The same as an amount. Either is enough."""
    passes: tuple[str, ...] = ()
    """The passes in the spaces, where the environment has the option `passes`."""
    sealed = False
    """Whether an agent is being scored, so that whatever gives the answer away is closed."""
    is_scored = False
    """Whether the score comes from this very environment, and not from a fork or another one."""
    turns = 0
    """How many resets and actions it has taken."""

    def __init_subclass__(cls) -> None:
        cls.__signature__ = None  # A subclass with a constructor of its own shows that one.
        if isinstance(vars(cls).get("version"), Version):
            cls.env_id, cls.__signature__ = cls.version.env_id, cls.version.signature()

    def __init__(
        self, settings: Mapping[str, Any], benchmark: object, render_mode: str | None
    ) -> None:
        """`settings` are the constructor's keywords that make the same environment again."""
        if render_mode is not None and render_mode not in self.metadata["render_modes"]:
            raise unknown("render mode", render_mode, self.metadata["render_modes"])
        self.settings = dict(settings)
        self.render_mode = render_mode
        self.benchmark: Benchmark | None = None if benchmark is None else get_benchmark(benchmark)
        self.episode_reward = 0.0
        self._episode_seed: int | None = None
        self._memory: tuple[str, ...] = ()  # what earlier episodes left that rewards depend on
        self._memory_at_start: tuple[str, ...] = ()
        self._actions: list[int] = []
        self._masked_actions = 0
        self._terminated = False

    @abc.abstractmethod
    def _start(self, seed: int) -> Info:
        """Begin an episode on `self.benchmark`. All its randomness comes from `seed`."""

    @abc.abstractmethod
    def _advance(self, action: int) -> tuple[float, bool, Info]:
        """Take an allowed action. Returns the reward, whether the episode is over, and info."""

    @abc.abstractmethod
    def _observation(self) -> Observation:
        """The observation, in arrays that the caller may keep."""

    @abc.abstractmethod
    def _mask(self) -> Mask:
        """The allowed actions: never none, even when the episode is over. Must be cheap."""

    def _scene(self) -> Scene:
        """The step in words. By default, only the allowed actions."""
        options = (Option(action, str(name)) for action, name in self.action_meanings().items())
        return Scene("Earn the highest return.", self._uri, "What next?", tuple(options))

    def _unshare(self) -> None:
        """On a new fork: copy what the episode mutates in place."""

    def _toolchain(self) -> str:
        """The version of whatever pays the reward."""
        return ""

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        benchmark: object = None,
    ) -> tuple[Observation, Info]:
        """Start an episode. A benchmark, given either way, stays until another is given.

        A seed also clears what rewards remember of earlier episodes.
        """
        options = options or {}
        for name in options:
            if name not in _RESET_OPTIONS:
                raise unknown("reset option", name, _RESET_OPTIONS)
        if benchmark is not None or "benchmark" in options:
            chosen = options["benchmark"] if benchmark is None else benchmark
            self.benchmark = None if chosen is None else get_benchmark(chosen)
        super().reset(seed=seed)
        self.turns += 1
        episode_seed = options.get("episode_seed", int(self.np_random.integers(1 << 31)))
        self._memory = tuple(options.get("memory", self._memory if seed is None else ()))
        self._memory_at_start = self._memory
        self._actions, self._masked_actions, self._terminated = [], 0, False
        self.episode_reward = 0.0
        self._episode_seed = None  # If the start fails, the old episode must not go on.
        info = self._start(episode_seed)
        self._episode_seed = episode_seed
        return self._observation(), {"benchmark": self._uri, **info}

    def step(self, action: int) -> Step:
        """Take one action. A masked-out one costs `MASKED_ACTION_PENALTY` and never raises."""
        reward, info = self._act(action)
        return self._observation(), reward, self._terminated, self._truncated, info

    def multistep(self, actions: Iterable[int]) -> Step:
        """Take actions until they or the episode end. Rewards are summed and infos merged."""
        self._require_episode()
        total, infos = 0.0, {}
        for action in actions:
            reward, info = self._act(action)
            total += reward
            infos.update(info)
            if self._terminated or self._truncated:
                break
        return self._observation(), total, self._terminated, self._truncated, infos

    def action_masks(self) -> Mask:
        """Which actions are allowed now. At least one always is."""
        self._require_episode()
        return self._mask().copy()

    def action_meanings(self) -> dict[int, Any]:
        """What each allowed action stands for: by default, its entry in `action_names`."""
        mask = self.action_masks()
        names = getattr(self, "action_names", range(len(mask)))
        return {action: names[action] for action in np.flatnonzero(mask).tolist()}

    def scene(self) -> Scene:
        """The goal, the program and the allowed actions, in words."""
        self._require_episode()
        scene, over = self._scene(), self._terminated or self._truncated
        return scene._replace(options=() if over else distinct(scene.options))

    def observe(self, name: str) -> Any:
        """A named observation, computed on demand. `views` lists the names."""
        self._require_episode()
        return look_up("observation", name, self.views)(self)

    def __getstate__(self) -> dict[str, Any]:
        """No copy is the one that is scored, whether `fork`, `copy` or `pickle` makes it."""
        return vars(self) | {"is_scored": False}

    def fork(self) -> Self:
        """An independent copy at the same step, with the same reward and random state."""
        twin = copy.copy(self)
        twin._actions = self._actions.copy()
        if self._np_random is not None:
            twin._np_random = copy_generator(self._np_random)
        twin.action_space = copy.copy(self.action_space)
        if self.action_space._np_random is not None:
            twin.action_space._np_random = copy_generator(self.action_space._np_random)
        if self._episode_seed is not None:
            twin._unshare()
        return twin

    @property
    def state(self) -> EnvState:
        """A small record from which `apply` replays the episode so far."""
        return EnvState(
            env_id=self.env_id,
            benchmark=self._uri,
            settings=self.settings,
            seed=self._require_episode(),
            memory=self._memory_at_start,
            actions=tuple(self._actions),
            reward=self.episode_reward,
            toolchain=self._toolchain(),
        )

    @property
    def memory(self) -> tuple[str, ...]:
        """What the rewards keep for the next episode. `reset` takes it as an option."""
        return self._memory

    @property
    def calls_left(self) -> int | None:
        """The calls of TVM that this episode and its forks may still make, if there is a limit."""
        return calls_left()

    def apply(self, state: EnvState) -> Step:
        """Replay `state` from a reset. It must come from an environment with these settings."""
        state.check_fits(self.env_id, self.settings)
        benchmark = self.benchmark if state.benchmark == self._uri else state.benchmark or None
        self.reset(
            options={"benchmark": benchmark, "episode_seed": state.seed, "memory": state.memory}
        )
        return self.multistep(state.actions)

    @property
    def _uri(self) -> str:
        return "" if self.benchmark is None else self.benchmark.uri

    @property
    def _truncated(self) -> bool:
        return self._masked_actions >= MAX_MASKED_ACTIONS

    def _rendered(self, text: str) -> Any:
        """A text as `render` returns it in this mode."""
        if self.render_mode != "rgb_array":
            return text
        from relay_gym.graph.picture import text_to_rgb  # It loads Matplotlib.

        return text_to_rgb(text)

    def _require_episode(self) -> int:
        if self._episode_seed is None:
            raise ResetNeeded("call reset() first")
        return self._episode_seed

    def _act(self, action: int) -> tuple[float, Info]:
        self._require_episode()
        try:
            index = operator.index(action if type(action) is int else np.asarray(action).item())
        except (TypeError, ValueError):
            raise UsageError(f"an action is one whole number, not {action!r}") from None
        if self._terminated or self._truncated:
            return 0.0, {"episode_over": True}
        self.turns += 1
        mask = self._mask()
        if 0 <= index < len(mask) and mask[index]:
            reward, self._terminated, info = self._advance(index)
        else:
            self._masked_actions += 1
            reward, info = MASKED_ACTION_PENALTY, {"masked_action": True}
        self._actions.append(index)
        self.episode_reward += reward
        if self._terminated or self._truncated:
            info["benchmark"] = self._uri
        return reward, info


@contextlib.contextmanager
def all_sealed() -> Iterator[None]:
    """Seal every environment of this process, so that an agent cannot ask one of its own."""
    before, MaskedEnv.sealed = MaskedEnv.sealed, True
    try:
        yield
    finally:
        MaskedEnv.sealed = before


def copy_generator(rng: np.random.Generator) -> np.random.Generator:
    """A generator in the same state as `rng`, several times faster than `copy.deepcopy`."""
    bits = type(rng.bit_generator)(rng.bit_generator.seed_seq)  # type: ignore[arg-type]
    bits.state = rng.bit_generator.state
    return np.random.Generator(bits)
