"""The fixed layout of GraphBuild's actions, and the mapping between them and a choice's options."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from relay_gym.envs.base import Mask
from relay_gym.graph.choices import MAX_OPTIONS, Choice, New
from relay_gym.graph.construction import FINISH, WINDOW, Construction
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators import Operator

NAMED_CHOICES = ("operator", "main", "operand", "pass")
"""The choices whose options have actions of their own. All others use the option slots."""

Taken = tuple[Choice, Any, Node | None]
"""A choice, its option, and the operation that this completed, if any."""


class Actions:
    """In order: finish, the operators, the value slots, new weights, the option slots, the passes.

    A value stays in the slot `id % WINDOW`. Option slot i is the pending choice's option i.
    """

    def __init__(self, operators: Sequence[Operator], passes: Sequence[str]) -> None:
        self.first_value = 1 + len(operators)
        self.first_option = self.first_value + WINDOW + len(New)
        self.names = (
            FINISH,
            *(operator.name for operator in operators),
            *(f"value {slot}" for slot in range(WINDOW)),
            *(f"new {kind.value}" for kind in New),
            *(f"option {slot}" for slot in range(MAX_OPTIONS)),
            *passes,
        )
        self._index: dict[Any, int] = {name: action for action, name in enumerate(self.names)}
        self._index |= {operator: self._index[operator.name] for operator in operators}
        self._index |= {kind: self._index[f"new {kind.value}"] for kind in New}
        self._operators: dict[Choice, tuple[Sequence[int], Mask]] = {}

    def action(self, choice: Choice, option: Any) -> int:
        if choice.name not in NAMED_CHOICES:
            return self.first_option + choice.options.index(option)
        return (
            self.first_value + option.id % WINDOW if type(option) is Value else self._index[option]
        )

    def option(self, choice: Choice, action: int) -> Any:
        return choice.options[self.offer(choice)[0].index(action)]

    def replay(self, construction: Construction, actions: Iterable[int]) -> list[Taken]:
        taken = []
        for action in actions:
            choice = construction.choice
            assert choice is not None
            taken.append((choice, option := self.option(choice, action), construction.take(option)))
        return taken

    def offer(self, choice: Choice | None) -> tuple[Sequence[int], Mask]:
        """The action of each option, and the mask. With no choice, only finish is allowed."""
        if choice is None or choice.name != "operator":
            return self._offer(choice)
        if choice not in self._operators:  # The list is long, and few different ones occur.
            self._operators[choice] = self._offer(choice)
        return self._operators[choice]

    def _offer(self, choice: Choice | None) -> tuple[Sequence[int], Mask]:
        mask = np.zeros(len(self.names), bool)
        if choice is None:
            mask[0] = True
            return (0,), mask
        if choice.name not in NAMED_CHOICES:
            slots = range(self.first_option, self.first_option + len(choice.options))
            mask[slots.start : slots.stop] = True
            return slots, mask
        actions = [
            self.first_value + option.id % WINDOW if type(option) is Value else self._index[option]
            for option in choice.options
        ]
        mask[actions] = True
        return actions, mask
