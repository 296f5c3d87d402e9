"""A program together with its history, and the greedy descent on which every search rests."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterable
from typing import Any, Self

from relay_gym.graph.rules.patterns import Move
from relay_gym.graph.rules.program import Program


class Trail:
    """A program with the moves that led to it, in a search that may keep `steps` moves.

    The `deadline` is a time of `time.monotonic`. A copy shares the history so far.
    """

    def __init__(
        self, program: Program, steps: float = math.inf, deadline: float = math.inf
    ) -> None:
        self.program, self.steps, self.deadline = program, steps, deadline
        self.length = 0
        self._history: tuple[Any, ...] = ()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.program = self.program.copy()
        return twin

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def beats(self, other: Trail) -> bool:
        return self.program.cost < other.program.cost and self.length <= self.steps

    def take(self, move: Move) -> list[int]:
        """As `Program.apply`."""
        self.length, self._history = self.length + 1, (move, self._history)
        return self.program.apply(move)

    def moves(self) -> list[Move]:
        found, history = [], self._history
        while history:
            move, history = history
            found.append(move)
        return found[::-1]

    def descend(self, nodes: Iterable[int], avoid: int = 0) -> list[int]:
        """Take the move that gains most, at these nodes and at all that change, until none gains.

        A move that leads to the cost `avoid` is left out, since it would undo an earlier one.
        Returns the nodes that were looked at.
        """
        program, seen = self.program, list(dict.fromkeys(nodes))
        best: dict[int, tuple[int, Move]] = {}
        pending = seen.copy()
        while self.length < self.steps and not self.is_late:
            for id_ in pending:
                best.pop(id_, None)
                for move in program.moves(id_):
                    gain = program.gain(move)
                    if gain > (best[id_][0] if id_ in best else 0) and program.cost - gain != avoid:
                        best[id_] = gain, move
            if not best:
                break
            gain, move = max(best.values(), key=lambda pair: pair[0])
            pending = self.take(move) if program.gain(move) == gain else [move.node]
            seen += pending
        return seen
