"""Checking that a recorded episode earns its reward again."""

from __future__ import annotations

import math
from typing import NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from relay_gym.core.errors import UsageError, unknown
from relay_gym.envs.base import MaskedEnv
from relay_gym.envs.state import EnvState

_ROUNDING = 1e-9  # Spreadsheets keep fewer digits than a float has.


class Replay(NamedTuple):
    """Whether a state reproduced. `message` says why not, or what differs all the same."""

    reproduced: bool
    reward: float
    message: str


def replay(state: EnvState, tolerance: float | None = None) -> Replay:
    """Make the state's environment, apply the state and compare the rewards.

    `tolerance` is relative. By default the rewards must be equal, unless the environment measures
    time and so has a `reward_tolerance` (relative) or a `reward_margin` (absolute).
    """
    with _make(state) as env:
        env.apply(state)
        again = env.state
        relative, margin = env.reward_tolerance, env.reward_margin
    if tolerance is not None:
        relative, margin = tolerance, 0.0
    close = math.isclose(
        again.reward, state.reward, rel_tol=max(relative, _ROUNDING), abs_tol=max(margin, _ROUNDING)
    )
    notes = []
    if not close:
        notes.append(f"the reward is {again.reward:.10g}, and was {state.reward:.10g}")
    if again.actions != state.actions:
        notes.append(
            f"the episode ended after {len(again.actions)} of {len(state.actions)} actions"
        )
    reproduced = not notes
    if again.toolchain != state.toolchain:
        notes.append(f"the toolchain is {again.toolchain!r}, and was {state.toolchain!r}")
    return Replay(reproduced, again.reward, "; ".join(notes))


def _make(state: EnvState) -> MaskedEnv:
    """Only a registered environment of our kind: a file must not choose what is imported."""
    for setting, name in state.python_objects.items():
        raise UsageError(
            f"its {setting} was the Python object {name}, and a file never runs code:"
            " make the environment in Python and call env.apply(state)"
        )
    spec = gymnasium.registry.get(state.env_id)
    ours = [name for name in gymnasium.registry if name.startswith("relay_gym/")]
    if spec is None:
        raise unknown("environment", state.env_id, ours)
    kind: object = spec.entry_point
    kind = load_env_creator(kind) if isinstance(kind, str) else kind
    if not (isinstance(kind, type) and issubclass(kind, MaskedEnv)):
        raise unknown("environment", state.env_id, ours)
    try:
        env: MaskedEnv = kind(**state.settings)
    except TypeError as error:
        raise UsageError(f"its settings do not fit {state.env_id}: {error}") from None
    return env
