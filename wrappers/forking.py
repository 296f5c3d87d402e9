"""Copying a whole stack of wrappers at any step."""

from __future__ import annotations

import copy
import functools
import threading
import types
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium
import numpy as np

from relay_gym.core.errors import UsageError
from relay_gym.envs.base import copy_generator

Env = gymnasium.Env[Any, Any]
E = TypeVar("E", bound=Env)
Memo = dict[int, Any]

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, str, bytes, np.int64, np.float32, np.float64, types.ModuleType}
)

# Attributes that describe an environment, or that are only ever replaced.
_SHARED = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata", "_previous_data"}
    | {"observation_space", "_observation_space"}
)

# The files and windows of other libraries' classes stay with the parent: a fork starts without.
_LEFT_BEHIND: dict[tuple[str, str], dict[str, Any]] = {
    ("stable_baselines3", "Monitor"): {"results_writer": None},
    ("gymnasium", "HumanRendering"): {"window": None, "clock": None},
    ("gymnasium", "RecordVideo"): {
        "recording": False,
        "recorded_frames": [],
        "episode_trigger": None,
        "step_trigger": None,
    },
}


def fork(env: E) -> E:
    """An independent copy of `env` and all its wrappers, at the same step.

    The same actions give the same results on both, and closing one leaves the other working.
    The innermost environment is copied by its own `fork()` if it has one. Every other layer's
    attributes are deep-copied, except those for which its `fork_attributes()` gives a value.
    """
    stack = layers(env)
    memo: Memo = {}
    if hasattr(stack[-1], "fork"):
        innermost = stack.pop()
        memo[id(innermost)] = innermost.fork()  # type: ignore[attr-defined]
    for layer in stack:
        memo[id(layer)] = object.__new__(type(layer))
    for layer in stack:
        memo[id(layer)].__dict__.update(_attributes(layer, memo))
    twin: E = memo[id(env)]
    return twin


def layers(env: Env) -> list[Env]:
    """The wrappers from the outside in, and then the environment itself."""
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"expected one Gymnasium environment, not a {type(env).__name__}")
    stack = [env]
    while isinstance(env, gymnasium.Wrapper):
        env = env.env
        stack.append(env)
    return stack


def hand_over(env: Env, heir: Env) -> None:
    """Move to a fork that replaces `env` what forks do not get: files and the benchmark order."""
    for old, new in zip(layers(env), layers(heir), strict=True):
        kind: type = type(old)
        for name in (*_left_behind(kind), *getattr(kind, "_not_forked", ())):
            vars(old)[name], vars(new)[name] = vars(new)[name], vars(old).get(name)


def _attributes(layer: Env, memo: Memo) -> dict[str, Any]:
    kind: type = type(layer)
    attributes = {**vars(layer), **_left_behind(kind)}
    chosen: dict[str, Any] = getattr(layer, "fork_attributes", dict)()
    for name, value in attributes.items():
        if type(value) in _IMMUTABLE or name in _SHARED or name in chosen:
            continue
        try:
            if id(value) not in memo:
                memo[id(value)] = _COPIERS.get(type(value), copy.deepcopy)(value, memo)
        except (TypeError, ValueError, RuntimeError, copy.Error) as error:
            raise UsageError(
                f"cannot fork {type(layer).__name__}: its {name!r} cannot be copied ({error})."
                f" Give the class a fork_attributes() that returns {{{name!r}: the fork's value}}"
            ) from error
        attributes[name] = memo[id(value)]
    return attributes | chosen


@functools.cache
def _left_behind(kind: type) -> dict[str, Any]:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_LEFT_BEHIND[name] for name in names if name in _LEFT_BEHIND), {})


def _copy_sequence(items: list[Any] | deque[Any], memo: Memo) -> Any:
    return items.copy() if _IMMUTABLE.issuperset(map(type, items)) else copy.deepcopy(items, memo)


def _copy_discrete(space: gymnasium.spaces.Discrete[Any], memo: Memo) -> Any:
    twin = object.__new__(type(space))
    vars(twin).update(vars(space))
    if space._np_random is not None:
        twin._np_random = copy_generator(space._np_random)
    return twin


def _copy_function(function: types.FunctionType, memo: Memo) -> Any:
    """A closure over a layer of the stack gets the fork's layer. Other functions are shared."""
    cells = tuple(_rebind(cell, memo) for cell in function.__closure__ or ())
    if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    twin = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _rebind(cell: types.CellType, memo: Memo) -> types.CellType:
    try:
        content = cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return cell
    owner = content.__self__ if isinstance(content, types.MethodType) else content
    if isinstance(owner, gymnasium.Env) and id(owner) in memo:
        return types.CellType(copy.deepcopy(content, memo))
    return cell


# Where `copy.deepcopy` is slow, wrong or fails.
_COPIERS: dict[type, Callable[[Any, Memo], Any]] = {
    list: _copy_sequence,
    deque: _copy_sequence,
    gymnasium.spaces.Discrete: _copy_discrete,
    types.FunctionType: _copy_function,
    np.random.Generator: lambda rng, memo: copy_generator(rng),
    type(threading.Lock()): lambda lock, memo: threading.Lock(),
    type(threading.RLock()): lambda lock, memo: threading.RLock(),
}
