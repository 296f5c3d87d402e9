"""Adapters to and from CompilerGym. Importing this module does not import it."""

from __future__ import annotations

import ast
import copy
import dataclasses
import importlib
import importlib.util
import sys
import types
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from relay_gym.benchmarks import Benchmark
from relay_gym.core.errors import UsageError, unknown
from relay_gym.envs.base import Info, ResetNeeded
from relay_gym.envs.state import EnvState
from relay_gym.wrappers.base import Step, Wrapper
from relay_gym.wrappers.forking import Env, fork

INSTALL_COMMAND = (
    "pip install --no-deps compiler_gym==0.2.5 gym==0.26.2 && pip install absl-py deprecated"
    " docker fasteners grpcio humanize protobuf pydantic requests tabulate"
)

_MESSAGES = "compiler_gym.service.proto.compiler_gym_service_pb2"


def import_compiler_gym() -> Any:
    """Import and return `compiler_gym`, which a plain import cannot on today's NumPy and protobuf.

    It puts back `np.NINF`, `np.PINF` and `np.bool8`. After it, a plain import works too.
    """
    for name, value in ("NINF", -np.inf), ("PINF", np.inf), ("bool8", np.bool_):
        vars(np).setdefault(name, value)
    try:
        package = importlib.util.find_spec("compiler_gym")
        if package and package.origin and _MESSAGES not in sys.modules:
            source = Path(package.origin).parent / "service/proto/compiler_gym_service_pb2.py"
            sys.modules[_MESSAGES] = _rebuilt_messages(source)
        return importlib.import_module("compiler_gym")
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}. Install CompilerGym with: {INSTALL_COMMAND}") from None


def _rebuilt_messages(source: Path) -> types.ModuleType:
    """Protobuf 4 refuses CompilerGym's generated code, but reads the description inside it."""
    importlib.import_module("google.protobuf.any_pb2")
    pool = importlib.import_module("google.protobuf.descriptor_pool").Default()
    builder = importlib.import_module("google.protobuf.internal.builder")
    description = next(
        ast.literal_eval(node.value)
        for node in ast.walk(ast.parse(source.read_bytes()))
        if isinstance(node, ast.keyword) and node.arg == "serialized_pb"
    )
    module = types.ModuleType(_MESSAGES)
    vars(module)["DESCRIPTOR"] = descriptor = pool.AddSerializedFile(description)
    builder.BuildTopDescriptorsAndMessages(descriptor, _MESSAGES, vars(module))
    return module


class FromCompilerGym(gymnasium.Env[Any, Any]):
    """A CompilerGym environment as a Gymnasium one.

    It must have a reward space and a numeric observation space. A failure of its service
    truncates the episode. `compiler_env` is the original, for all that only it has.
    """

    def __init__(self, env: Any) -> None:
        if not hasattr(env, "observation_space_spec"):
            raise UsageError(f"expected a CompilerGym environment, not a {type(env).__name__}")
        if env.observation_space is None or env.reward_space is None:
            raise UsageError("make the environment with an observation_space and a reward_space")
        self.compiler_env = env
        self.action_space = _convert_space(env.action_space)
        self.observation_space = _convert_space(env.observation_space)
        self.action_names = tuple(getattr(env.action_space, "names", ()))
        self.views = dict(env.observation.spaces)
        self._datasets = env.datasets  # CompilerGym's fork can lose them.

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        benchmark: object = None,
    ) -> tuple[Any, Info]:
        """Start an episode. The options are the keywords of CompilerGym's `reset`."""
        super().reset(seed=seed)
        keywords = dict(options or {})
        benchmark = benchmark or keywords.get("benchmark")
        if isinstance(benchmark, str):
            try:
                benchmark = self._datasets.benchmark(benchmark)
            except (LookupError, ValueError) as error:
                raise UsageError(f"CompilerGym has no benchmark {benchmark}: {error}") from None
        observation = self.compiler_env.reset(**keywords | {"benchmark": benchmark})
        return _convert(observation, self.observation_space), {"benchmark": str(self.benchmark)}

    def step(self, action: Any) -> Step:
        if not self.compiler_env.in_episode:
            raise ResetNeeded("call reset() first")
        if isinstance(self.action_space, spaces.Discrete):
            action = np.asarray(action).item()  # CompilerGym reads any array as several actions.
        observation, reward, done, info = self.compiler_env.step(action)
        cut = bool(info.get("TimeLimit.truncated")) or "error_type" in info
        if done:
            info["benchmark"] = str(self.benchmark)
        observation = _convert(observation, self.observation_space)
        return observation, float(reward), bool(done) and not cut, cut, info

    def action_masks(self) -> Any:
        """CompilerGym allows every action at every step."""
        return np.ones(spaces.flatdim(self.action_space), dtype=bool)

    def observe(self, name: str) -> Any:
        """Any of CompilerGym's observations."""
        if name not in self.views:
            raise unknown("observation", name, self.views)
        return self.compiler_env.observation[name]

    def validate(self) -> object:
        """The first error that the benchmark's own validators find, or None."""
        env = self.compiler_env
        return next(iter(env.benchmark.ivalidate(env)), None) if env.in_episode else None

    @property
    def benchmark(self) -> Any:
        return self.compiler_env.benchmark

    @property
    def episode_reward(self) -> float:
        return float(self.compiler_env.episode_reward or 0)

    def fork(self) -> Self:
        """A copy through CompilerGym's own `fork`, at its cost. Dropping it closes it."""
        twin = copy.copy(self)
        twin.compiler_env = self.compiler_env.fork()
        weakref.finalize(twin, twin.compiler_env.close)  # It may own a process.
        twin.action_space, twin._np_random = copy.deepcopy((self.action_space, self._np_random))
        return twin

    def close(self) -> None:
        self.compiler_env.close()


class ToCompilerGym:
    """One of our environments with CompilerGym's interface, for its wrappers to drive.

    `reset` returns the observation alone and `step` four values. The spaces stay Gymnasium's.
    Whatever else is asked for, such as `action_masks`, comes from the environment.
    """

    reward_range = (-np.inf, np.inf)

    def __init__(self, env: Env) -> None:
        self.env = Wrapper(env)
        self._next_benchmark: object = None

    def reset(self, benchmark: object = None, seed: int | None = None) -> Any:
        if benchmark is None or benchmark is _NO_BENCHMARK:
            benchmark = self._next_benchmark
        self._next_benchmark = None
        return self.env.reset(seed=seed, benchmark=benchmark)[0]

    def step(self, action: int, **spaces: Any) -> tuple[Any, float, bool, Info]:
        return self.multistep([action], **spaces)

    def multistep(
        self,
        actions: Iterable[int],
        observation_spaces: Iterable[str] | None = None,
        reward_spaces: None = None,
        observations: Iterable[str] | None = None,
        rewards: None = None,
        timeout: float | None = None,
    ) -> tuple[Any, float, bool, Info]:
        """With `observation_spaces`, the observation is the list of those named observations.

        `observations` and `rewards` are the older names. The environment's own time limit holds.
        """
        observation_spaces = observation_spaces if observations is None else observations
        if reward_spaces is not None or rewards is not None:
            raise UsageError("an environment has one reward, which is chosen when it is made")
        observation, reward, terminated, truncated, info = self.env.multistep(actions)
        if observation_spaces is not None:
            observation = [self.env.observe(name) for name in observation_spaces]
        if truncated and not terminated:
            info["TimeLimit.truncated"] = True
        return observation, float(reward), terminated or truncated, info

    def apply(self, state: EnvState) -> None:
        self.env.apply(state)

    def validate(self, state: EnvState | None = None) -> object:
        """What the environment finds wrong now, or at the end of `state`; or None."""
        env = self.env
        if state is not None:
            (env := fork(env)).apply(state)
        return env.get_wrapper_attr("validate")() if env.has_wrapper_attr("validate") else None

    def render(self, mode: str | None = None) -> Any:
        """In the environment's own mode, or else in this one. "human" prints the text."""
        if mode == "human":
            return print(self.render("ansi"))
        inner = self.env.unwrapped
        if mode is not None and mode not in inner.metadata["render_modes"]:
            raise unknown("render mode", mode, ["human", *inner.metadata["render_modes"]])
        usual, inner.render_mode = inner.render_mode, mode or inner.render_mode
        try:
            return inner.render()
        finally:
            inner.render_mode = usual

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.env = fork(self.env)
        return twin

    @property
    def benchmark(self) -> Any:
        """That of the episode. One that is assigned takes effect at the next `reset`."""
        return _NO_BENCHMARK if self.env.benchmark is None else self.env.benchmark

    @benchmark.setter
    def benchmark(self, benchmark: object) -> None:
        self._next_benchmark = benchmark or None

    @property
    def episode_reward(self) -> float:
        return float(self.env.episode_reward)

    @episode_reward.setter
    def episode_reward(self, total: float) -> None:
        self.env.set_wrapper_attr("episode_reward", total)

    @property
    def in_episode(self) -> bool:
        try:
            return self.env.state is not None
        except ResetNeeded:
            return False

    @property
    def observation(self) -> _Observations:
        """`observation[name]` is `observe(name)`."""
        return _Observations(self.env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def actions(self) -> list[int]:
        return list(self.env.state.actions)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name)


@dataclasses.dataclass
class _Observations:
    env: Wrapper

    def __getitem__(self, name: str) -> Any:
        return self.env.observe(name)


class _NoBenchmark(str):
    """Empty, and yet something that CompilerGym's validating wrapper can ask."""

    uri = ""
    ivalidate = Benchmark.ivalidate


_NO_BENCHMARK = _NoBenchmark()


def _convert_space(space: Any) -> spaces.Space[Any]:
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds:
        return spaces.Discrete(space.n)
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Dict" in kinds:
        return spaces.Dict({name: _convert_space(part) for name, part in space.spaces.items()})
    if "Tuple" in kinds:
        return spaces.Tuple(map(_convert_space, space.spaces))
    if "Scalar" in kinds:
        return _box(space, 1, space.dtype)
    if "Sequence" in kinds and len(set(space.size_range)) == 1 and space.dtype not in (str, bytes):
        return _box(space.scalar_range, space.size_range[0], space.dtype)
    raise UsageError(
        f"the space {space} has no fixed numeric shape: choose another, and get this one from"
        " observe(name)"
    )


def _box(bounds: Any, length: int, dtype: Any) -> spaces.Box:
    """`bounds` has a `min` and a `max`; any of the three may be None."""
    low, high = getattr(bounds, "min", None), getattr(bounds, "max", None)
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    return spaces.Box(low, high, (length,), np.dtype(dtype).type)


def _convert(value: Any, space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _convert(value[name], part) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_convert, value, space))
    if isinstance(space, spaces.Box):
        # After a failure, CompilerGym gives the space's default, which may be empty.
        array = np.array(0 if value is None or np.size(value) == 0 else value, dtype=space.dtype)
        return array.reshape(space.shape) if array.ndim else np.full(space.shape, array)
    return value
