"""How a kernel runs, as a sequence of small decisions.

Each decision is one field of a record. Its options depend on the kernel, the CPU and the fields
before it, and every option can be completed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from relay_gym.compilers.backends.plans import CHANNELS_LAST

R = TypeVar("R", bound=tuple[Any, ...])
Values = tuple[Any, ...]
"""The first fields of a record."""


class Action(NamedTuple):
    decision: str
    value: Any = None

    def __str__(self) -> str:
        value = "last" if self == ("channels", CHANNELS_LAST) else self.value
        return self.decision if self == KEEP else f"{self.decision}:{value}"


KEEP = Action("keep")
"""Change no more: end the passes, keep a layout, or leave a kernel at its plainest."""


class Decision(NamedTuple):
    values: Sequence[Any]
    """All that it can ever take: each is an action."""
    options: Callable[[Any, Any, Any], Iterable[Any]]
    """From the kernel, the record so far and the CPU."""


class Decisions(Generic[R]):
    """A decision for each field of a record, in the order of the fields."""

    def __init__(self, record: Callable[..., R], **table: Decision) -> None:
        self.record, self.table, self.names = record, table, tuple(table)

    def options(self, kernel: Any, values: Sequence[Any], cpu: Any) -> list[Any]:
        """Those of the decision that follows `values`."""
        return list(self.table[self.names[len(values)]].options(kernel, self.record(*values), cpu))

    def completed(
        self,
        kernel: Any,
        values: Sequence[Any],
        cpu: Any,
        choose: Callable[[Values, list[Any]], Any] = lambda values, options: options[0],
    ) -> R:
        """`choose` takes the fields so far and the options, where there are several."""
        values = tuple(values)
        while len(values) < len(self.names):
            offered = self.options(kernel, values, cpu)
            values += (choose(values, offered) if len(offered) > 1 else offered[0],)
        return self.record(*values)

    def at_random(self, kernel: Any, cpu: Any, rng: np.random.Generator) -> R:
        return self.completed(kernel, (), cpu, lambda _, some: some[rng.integers(len(some))])

    def allows(self, kernel: Any, record: R, cpu: Any) -> bool:
        return all(value in self.options(kernel, record[:i], cpu) for i, value in enumerate(record))

    def neighbours(self, kernel: Any, record: R, cpu: Any) -> list[R]:
        """All that differ in one decision. Later ones stay as near as they can."""

        def nearest(values: Values, offered: list[Any]) -> Any:
            old = record[len(values)]
            if isinstance(old, int) and None not in offered:
                return min(offered, key=lambda value: abs(value - old))
            return old if old in offered else offered[-1]

        return [
            self.completed(kernel, (*record[:i], value), cpu, nearest)
            for i, old in enumerate(record)
            for value in self.options(kernel, record[:i], cpu)
            if value != old
        ]
