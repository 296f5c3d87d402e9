"""Well-typed graphs with the waste that passes look for: repeated work and dead code."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from relay_gym.graph.choices import Choice, New
from relay_gym.graph.construction import Construction, Vocabulary
from relay_gym.graph.generators.base import Sample
from relay_gym.graph.generators.constrained import ConstrainedGenerator
from relay_gym.graph.ir import Value

REPEATED_SHARE = 0.1
"""The chance that an operation repeats the one before it."""
DEAD_SHARE = 0.1
"""The chance that a result which nothing uses is no output either."""


class _Repetition(NamedTuple):
    options: dict[str, list[Any]]
    """What is left to take of the options of the earlier operation, by the name of the choice."""
    operands: Sequence[Value]
    """Those of the earlier operation that are used again."""


class UntidyGenerator(ConstrainedGenerator):
    """`constrained`, but some operations come twice, and some results are dropped.

    A repetition takes the same options. Half are common subexpressions. The others get new
    weights where the first did, and so are parallel branches from one operand.
    """

    def __init__(self, vocabulary: Vocabulary, max_ops: int, seed: int) -> None:
        super().__init__(vocabulary, max_ops, seed)
        self._taken: dict[str, list[Any]] = {}
        self._repetition = _Repetition({}, ())

    def __next__(self) -> Sample:
        graph = super().__next__().graph
        *others, last = graph.outputs
        kept = [value for value in others if self.random() >= DEAD_SHARE]
        return Sample(dataclasses.replace(graph, outputs=(*kept, last)))

    def _plan(
        self, construction: Construction, producers: dict[int, int], starved: int
    ) -> tuple[int, Sequence[Value]]:
        taken, self._taken, self._repetition = self._taken, {}, _Repetition({}, ())
        mains = [value for value, _ in construction.anchors if value is construction.main]
        if not mains or self.random() >= REPEATED_SHARE:
            return super()._plan(construction, producers, starved)
        node = construction.builder.nodes[-1]
        self._repetition = _Repetition(taken, self.pick([node.inputs, ()]))
        return self.vocabulary.index[node.op], mains

    def _answer(self, choice: Choice | None, index: int, mains: Sequence[Value]) -> Any:
        assert choice is not None
        wanted = [option for option in self._as_before(choice.name) if option in choice.options]
        option = wanted[0] if wanted else super()._answer(choice, index, mains)
        self._taken.setdefault(choice.name, []).append(option)
        return option

    def _as_before(self, name: str) -> list[Any]:
        """The options by which the pending operation would follow the one that it repeats."""
        options, operands = self._repetition
        if not options.get(name):
            return []
        earlier = options[name].pop(0)
        if not isinstance(earlier, New):
            return [earlier]
        used = {value.id for value in self._taken.get(name, []) if isinstance(value, Value)}
        return [*(v for v in operands if v.kind == earlier.value and v.id not in used), earlier]
