"""The passes that an environment offers and shows."""

from __future__ import annotations

from collections.abc import Iterable

from relay_gym.compilers.backends import Pipeline, get_backend
from relay_gym.compilers.backends.relax import RelaxBackend
from relay_gym.core.errors import UsageError


def listed_passes(backend: str, passes: str | Iterable[str]) -> tuple[str, ...]:
    """The option `passes`, as names of the back end's passes. Text has commas between them."""
    if not isinstance(passes, Iterable):
        raise UsageError(f"passes must be a list of names, not {passes!r}")
    names = map(str.strip, passes.split(",")) if isinstance(passes, str) else passes
    return tuple(dict.fromkeys(Pipeline(backend, tuple(names)).passes))


def without_registered(backend: str, passes: Iterable[str]) -> tuple[str, ...]:
    """Those that do not depend on what `register_pass` has been given."""
    chosen = get_backend(backend)
    registered = chosen.user_passes if isinstance(chosen, RelaxBackend) else {}
    return tuple(
        name for name in passes if name not in registered or name in chosen.rewarded_passes
    )
