"""Well-typed graphs, steered towards what a run has not produced yet."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from relay_gym.graph.choices import Choice
from relay_gym.graph.construction import Construction, Vocabulary
from relay_gym.graph.diversity import configuration
from relay_gym.graph.generators.base import Generator, Sample
from relay_gym.graph.ir import Shape, Value

LEAST_SHARE = 0.25
"""Every operator gets at least this fraction of an even share of a run."""

_MEMORY = 0.97  # of the running rate at which an operator's configurations are new


class ConstrainedGenerator(Generator):
    """Each operation is the first of these that there is:

    1. an operator that has fallen below its least share;
    2. an operator and a value that make a new producer-consumer pair;
    3. an operator drawn by its expected gain in vertex diversity.

    It starts from the value whose shape it has met least often. The other choices are random.
    """

    def __init__(self, vocabulary: Vocabulary, max_ops: int, seed: int) -> None:
        super().__init__(vocabulary, max_ops, seed)
        count = len(vocabulary.operators)
        self._uses = [0] * count
        self._configurations: list[set[object]] = [set() for _ in range(count)]
        self._shapes: list[Counter[Shape]] = [Counter() for _ in range(count)]
        self._novelty = [1.0] * count
        self._gains = [self._gain(index) for index in range(count)]
        self._unpaired = [(1 << count) - 1] * count  # for each producer, a bit for each consumer

    def __next__(self) -> Sample:
        construction = Construction(self.vocabulary, self.max_ops)
        producers: dict[int, int] = {}
        starved = self._starved()
        while construction.choice is not None:
            index, mains = self._plan(construction, producers, starved)
            starved &= ~(1 << index)
            node = construction.take(self.vocabulary.operators[index])
            while node is None:
                node = construction.take(self._answer(construction.choice, index, mains))
            assert construction.main is not None
            for value in (construction.main, *node.inputs):
                if value.id in producers:
                    self._unpaired[producers[value.id]] &= ~(1 << index)
            producers.update((value.id, index) for value in node.outputs)
            self._record(index, construction.main, configuration(node))
        return Sample(construction.graph())

    def _plan(
        self, construction: Construction, producers: dict[int, int], starved: int
    ) -> tuple[int, Sequence[Value]]:
        """The next operator, and the values that it should start from if not just any."""
        possible = construction.possible
        if starved & possible:
            return self._pick_bit(starved & possible), ()
        pairs = [
            (value, wanted)
            for value, takers in construction.anchors
            if value.id in producers and (wanted := takers & self._unpaired[producers[value.id]])
        ]
        if pairs:
            consumers = functools.reduce(operator.or_, (wanted for _, wanted in pairs))
            candidates = [self._pick_bit(consumers) for _ in range(2)]
            index = min(candidates, key=self._uses.__getitem__)
            return index, [value for value, wanted in pairs if wanted >> index & 1]
        if not any(self._uses):
            return self._pick_bit(possible), ()
        weights = (gain * (possible >> index & 1) for index, gain in enumerate(self._gains))
        totals = list(itertools.accumulate(weights))
        return bisect.bisect(totals, self.random() * totals[-1]), ()

    def _answer(self, choice: Choice | None, index: int, mains: Sequence[Value]) -> Any:
        assert choice is not None
        if choice.name == "main":
            met = self._shapes[index].get
            values = mains or choice.options
            counts = [met(value.shape, 0) for value in values]
            least = min(counts)
            return self.pick([v for v, count in zip(values, counts, strict=True) if count == least])
        if choice.name == "rank":  # Higher ranks have far more shapes.
            return max(self.pick(choice.options), self.pick(choice.options))
        return self.pick(choice.options)

    def _record(self, index: int, main: Value, key: object) -> None:
        self._uses[index] += 1
        self._shapes[index][main.shape] += 1
        is_new = key not in self._configurations[index]
        self._configurations[index].add(key)
        self._novelty[index] = _MEMORY * self._novelty[index] + (1 - _MEMORY) * is_new
        self._gains[index] = self._gain(index)

    def _gain(self, index: int) -> float:
        """The power makes the draw nearly greedy. No gain is 0, so any operator can be drawn."""
        size = self.vocabulary.operators[index].configurations
        full = len(self._configurations[index]) >= size
        return (0 if full else self._novelty[index] / max(size, 1024)) ** 4 + 1e-20

    def _starved(self) -> int:
        least = LEAST_SHARE * sum(self._uses) / len(self._uses)
        return sum(1 << index for index, uses in enumerate(self._uses) if uses < least)

    def _pick_bit(self, bits: int) -> int:
        count = len(self._uses)
        while not bits >> (index := int(self.random() * count)) & 1:
            pass
        return index
