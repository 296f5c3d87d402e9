"""The default back end: Relax, in the official apache-tvm. Users extend it here."""

from relay_gym.compilers.backends.relax.backend import (
    BACKEND,
    RelaxBackend,
    register_lowering,
    register_pass,
)
from relay_gym.compilers.backends.relax.passes import PASSES

__all__ = ["BACKEND", "PASSES", "RelaxBackend", "register_lowering", "register_pass"]
