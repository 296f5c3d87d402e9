"""From the names in a pipeline to the steps that a worker, or a standalone script, takes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from relay_gym.compilers.backends.relax.passes import (
    BUILD,
    FLATTENING,
    HELPERS,
    LOWERING,
    PASSES,
    SWITCHES,
    Pass,
)
from relay_gym.compilers.runtime.worker.protocol import Unsupported

_ONCE = (*BUILD, *FLATTENING)


class Step(NamedTuple):
    name: str
    """Without its variant."""
    how: Pass | None
    """With its `function` filled in. None for a user's pass."""
    asked: str = ""
    """Its name in the pipeline, or "" if it only serves another pass."""


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    disabled: tuple[str, ...]
    """TVM's names of the passes that the default build must skip afterwards."""


def step(name: str) -> Step:
    """A built-in pass or a helper, on its own."""
    how, bare = HELPERS.get(name) or PASSES[name], name.partition(":")[0]
    return Step(bare, how._replace(function=how.function or f"relax.transform.{bare}"))


def phase(name: str) -> int:
    """A valid pipeline never goes down in this."""
    bare = name.partition(":")[0]
    if name in SWITCHES or not (bare in LOWERING or bare.startswith("tir.")):
        return 0
    return _ONCE.index(bare) if bare in _ONCE else len(_ONCE)


def recipe(passes: Sequence[str], users: Collection[str] = ()) -> Recipe:
    """Each pass with those that it needs. What lowers the program runs only once."""
    switches = [name for name in passes if name in SWITCHES and name not in users]
    skipped = [name.removesuffix(":off") for name in switches]
    steps, last = [], ""
    for name in passes:
        if name in users:
            steps.append(Step(name, None, name))
        elif name not in switches:
            if phase(name) < phase(last) or 0 < phase(name) == phase(last) < len(_ONCE):
                raise Unsupported(f"{name} cannot follow {last}, which lowers the program past it")
            how, last = PASSES[name], name
            before = [other for other in how.before if not phase(name) or other not in skipped]
            steps += [*map(step, before), step(name)._replace(asked=name), *map(step, how.after)]
            skipped += [*before, name.partition(":")[0]] if phase(name) else []
    disabled = [name for name in skipped if name in BUILD]
    for name in switches:
        if (bare := name.removesuffix(":off")).startswith("tir."):
            disabled += [bare.replace("tir", package, 1) for package in ("tirx", "s_tir")]
    return Recipe(tuple(steps), tuple(dict.fromkeys(disabled)))
