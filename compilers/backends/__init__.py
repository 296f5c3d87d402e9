"""The back ends: what one is and can do, the table of them, and pipelines."""

from relay_gym.compilers.backends.builds import use_python
from relay_gym.compilers.backends.interface import (
    Backend,
    Checker,
    EffectReporter,
    KernelScheduler,
    PassProber,
    PlanRunner,
    RewriteReporter,
    ScriptWriter,
)
from relay_gym.compilers.backends.pipeline import Pipeline, target_config
from relay_gym.compilers.backends.registry import BACKENDS, get_backend, register_backend

__all__ = [
    "BACKENDS",
    "Backend",
    "Checker",
    "EffectReporter",
    "KernelScheduler",
    "PassProber",
    "Pipeline",
    "PlanRunner",
    "RewriteReporter",
    "ScriptWriter",
    "get_backend",
    "register_backend",
    "target_config",
    "use_python",
]
