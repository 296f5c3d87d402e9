"""Widen a campaign's list of passes to all that a back end offers."""

from __future__ import annotations

import random
from collections.abc import Sequence

from relay_gym.compilers.backends import Backend


def widened(backend: Backend, passes: Sequence[str], rng: random.Random) -> list[str]:
    """Some passes in a variant, a few others among them, and perhaps steps of the build after.

    Only a few are added, since one refusal or fault hides what all the others would do.
    """
    offered = backend.all_passes
    switches = [name for name in offered if name.endswith(":off")]
    late = [name for name in offered if backend.phase(name)]
    early = [name for name in offered if name not in {*switches, *late}]

    def variant(name: str) -> str:
        return rng.choice([other for other in early if other.partition(":")[0] == name] or [name])

    chosen = [variant(name) for name in passes]
    new = [name for name in early if name not in backend.passes]
    for name in rng.sample(new, min(len(new), rng.choice((0, 1, 1, 2, 3)))):
        chosen.insert(rng.randint(0, len(chosen)), name)
    if late and rng.random() < 0.4:
        chosen += _in_order(backend, rng.sample(late, min(len(late), rng.randint(1, 4))))
    if switches and rng.random() < 0.2:
        chosen.append(rng.choice(switches))
    return chosen


def _in_order(backend: Backend, passes: Sequence[str]) -> list[str]:
    """Sorted by phase. Only the last phase of all can hold more than one pass."""
    last = max(map(backend.phase, backend.all_passes))
    once = {backend.phase(name): name for name in passes if backend.phase(name) < last}
    return [once[phase] for phase in sorted(once)] + [p for p in passes if backend.phase(p) == last]
