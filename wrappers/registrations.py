"""Carrying what a user has registered into another process."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

from relay_gym.benchmarks.registry import registered_datasets
from relay_gym.compilers.backends import BACKENDS
from relay_gym.compilers.relax_backend import BACKEND as RELAX
from relay_gym.envs.build.rewards import REWARDS
from relay_gym.graph.operators import BUILT_IN, OPERATORS, Operator


class Registrations:
    """Unpickling one registers the pickling process's operators, rewards, datasets and so on."""

    def __reduce__(self) -> tuple[Callable[..., Registrations], tuple[Any, ...]]:
        # An operator itself pickles as its name.
        operators = [vars(op) for name, op in OPERATORS.items() if name not in BUILT_IN]
        tables = operators, REWARDS, BACKENDS, RELAX.user_lowerings, RELAX.user_passes
        return _register, (cloudpickle.dumps(tables), registered_datasets())


def _register(tables: bytes, datasets: object) -> Registrations:
    """The datasets have registered themselves, as they were unpickled."""
    operators, rewards, backends, lowerings, passes = pickle.loads(tables)
    OPERATORS.update((fields["name"], Operator(**fields)) for fields in operators)
    REWARDS.update(rewards)
    BACKENDS.update(backends)
    RELAX.user_lowerings.update(lowerings)
    RELAX.user_passes.update(passes)
    return Registrations()
