"""Tilings with which several sizes of a program need only one copy of each weight.

A kernel takes a weight in panels, whose form follows from the first decisions of its tiling. A
library stores equal constants once, so the sizes have to agree on those decisions.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

from relay_gym.agents.tuning.advisors import Advisor
from relay_gym.compilers.kernels.panels import constant_panels
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.decisions import KEEP, Values
from relay_gym.compilers.tuning.state import Guide, State
from relay_gym.compilers.tuning.tiled.space import Job, TiledSpace

_PACKING = Tiling._fields.index("vectors") + 1
_SMALLEST_SHARED = 4096
"""Elements. A smaller weight takes less room than its kernel, and restricts nothing."""


def packings(finished: State) -> dict[Hashable, Values]:
    """The decisions that have packed each weight."""
    tilings = dict(finished.plan.schedules)
    return {weight: tilings.get(key, Tiling())[:_PACKING] for key, weight in _weights(finished)}


class Sharing(Advisor):
    """Keeps to `known` packings, for plans that have the same kernels as a `finished` one.

    A weight that has none yet gets an algorithm that every size offers.
    """

    def __init__(self, finished: State, known: Mapping[Hashable, Values], advisor: Advisor) -> None:
        self._advisor = advisor
        self._starts: dict[str, Values] = {}
        for key, weight in _weights(finished):
            self._starts[key] = self._starts.get(key) or known.get(weight, ())

    def guide(self, guide: Guide) -> Guide:
        def restricted(state: State) -> Sequence[float]:
            logits = guide(state)
            if state.phase != "kernels" or len(state.values) >= _PACKING:
                return logits
            allowed = [
                action != KEEP and self._allows(state.kernel, (*state.values, action.value))
                for action in state.options
            ]
            pairs = zip(logits, allowed, strict=True)
            return [logit if ok else -math.inf for logit, ok in pairs] if any(allowed) else logits

        return restricted

    def scores(self, kernel: Job, best: Tiling) -> dict[Tiling, float]:
        scores = self._advisor.scores(kernel, best).items()
        return {tiling: score for tiling, score in scores if self._allows(kernel, tiling)}

    def learn(self, kernel: Job, times: Mapping[Tiling, float]) -> None:
        self._advisor.learn(kernel, times)

    def _allows(self, kernel: Job, values: Values) -> bool:
        if start := self._starts.get(kernel.key):
            return values[:_PACKING] == start[: len(values)]
        return start is None or values[0] != "transposed"


def _weights(state: State) -> Iterator[tuple[str, Hashable]]:
    """A kernel's key with each weight that it can pack, which is known by a sample of its data."""
    assert isinstance(state.space, TiledSpace)
    for call in state.space.calls(state.plan).values():
        for position in constant_panels(call.kernel, Tiling()):
            data = call.arguments[position - 1].data
            if data is not None and data.size >= _SMALLEST_SHARED:
                yield call.kernel.key, (data.size, data.flat[:: data.size // 61].tobytes())
