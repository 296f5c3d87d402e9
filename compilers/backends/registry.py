"""The table of back ends."""

from __future__ import annotations

from relay_gym.compilers.backends.interface import Backend
from relay_gym.compilers.backends.relax.backend import BACKEND as RELAX
from relay_gym.compilers.backends.relay.backend import BACKEND as RELAY
from relay_gym.core.registry import Registry

BACKENDS: Registry[Backend] = Registry(__name__, "back end", {"relax": RELAX, "relay": RELAY})


def get_backend(name: str) -> Backend:
    return BACKENDS.look_up(name)


def register_backend(backend: Backend) -> None:
    """Add a back end under its name."""
    BACKENDS.register(backend.name, backend)
